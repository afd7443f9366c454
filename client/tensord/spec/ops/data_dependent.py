"""Express the shapes that depend on data in terms of symbolic counts, such as the number of nonzero elements."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from tensord.spec import dtypes
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.indexing import getitem, indexed_dims, selected_shape
from tensord.spec.ops.joining import repeat
from tensord.spec.ops.sorting import nonzero
from tensord.spec.ops.statistic_steps import MAX_BINS
from tensord.spec.ops.statistics import bincount
from tensord.spec.sizes import Shape, Size, with_size
from tensord.spec.tensor import DependsOnData, Tensor, TensorType

# Returns the size that stands for a count, given the tensor, a key for what is counted in it, and an upper bound.
# The same tensor and key must always give the same size.
CountProvider: TypeAlias = Callable[[Any, Hashable, Size], Size]

MAX_REPEATED = 2**53 - 1


def resolve_shapes(op: Op, arguments: Arguments, types: Sequence[TensorType], count: CountProvider) -> list[TensorType]:
    """Return the result `types` of an op, with a shape in terms of `count` for each `DependsOnData`."""
    x = arguments["x"]
    if op.function is getitem:
        shape = masked_shape(x.shape, arguments["key"], lambda mask: (count(mask, "nonzero", mask.size),))
    elif op.function is repeat:
        axis = arguments["axis"]
        input_shape, dim = ((x.size,), 0) if axis is None else (x.shape, axis % x.ndim)
        shape = with_size(
            input_shape, dim, count(arguments["repeats"], ("repeats", str(input_shape[dim])), MAX_REPEATED)
        )
    elif op.function is bincount:
        shape = (count(x, ("bins", str(arguments["minlength"])), MAX_BINS),)
    else:
        shape = (count(x, "nonzero" if op.function is nonzero else "distinct", x.size),)
    return [TensorType(shape, result.dtype) if type(result) is DependsOnData else result for result in types]


def masked_shape(shape: Shape, key: Sequence[Any], positions: Callable[[Tensor], Shape]) -> Shape:
    """Return the shape that a key selects, if each bool mask stands for integer indices of shape `positions(mask)`.

    A 0-d mask indexes a new dim of size 1.
    """
    entries: list[Any] = []
    sizes: list[Size] = []
    *indexed, rest = indexed_dims(shape, tuple(key))
    for entry, dims in zip(key, indexed, strict=True):
        if isinstance(entry, Tensor) and entry.dtype == dtypes.bool_:
            entries += [TensorType(positions(entry), dtypes.int64)] * (entry.ndim or 1)
            sizes += entry.shape or (1,)
        else:
            entries.append(entry)
            sizes += shape[dims.start : dims.stop]
    selected = selected_shape((*sizes, *shape[rest.start :]), tuple(entries))
    assert selected is not None
    return selected
