"""The shapes that depend on data, in terms of counts that nobody knows before the op has run."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from tensord.spec import dtypes
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.indexing import getitem, indexed_dims, selected_shape
from tensord.spec.ops.joining import repeat
from tensord.spec.ops.sorting import nonzero
from tensord.spec.sizes import Shape, Size, with_size
from tensord.spec.tensor import DependsOnData, Tensor, TensorType

# Takes a tensor, what is counted in it, and the most that the count can be. The same two give the same count.
Counter: TypeAlias = Callable[[Any, Hashable, Size], Size]

MAX_REPEATED = 2**53 - 1


def resolve_shapes(op: Op, arguments: Arguments, types: Sequence[TensorType], count: Counter) -> list[TensorType]:
    """What the op's rule gave, with a shape for each result that had none."""
    x = arguments["x"]
    if op.function is getitem:
        shape = masked_shape(x.shape, arguments["key"], lambda mask: (count(mask, "nonzero", mask.size),))
    elif op.function is repeat:
        axis = arguments["axis"]
        whole, dim = ((x.size,), 0) if axis is None else (x.shape, axis % x.ndim)
        shape = with_size(whole, dim, count(arguments["repeats"], ("repeats", str(whole[dim])), MAX_REPEATED))
    else:
        shape = (count(x, "nonzero" if op.function is nonzero else "distinct", x.size),)
    return [TensorType(shape, kind.dtype) if type(kind) is DependsOnData else kind for kind in types]


def masked_shape(shape: Shape, key: Sequence[Any], positions: Callable[[Tensor], Shape]) -> Shape:
    """What a key selects, where a mask stands for integers of the shape `positions(mask)` along each of its dims.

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
    found = selected_shape((*sizes, *shape[rest.start :]), tuple(entries))
    assert found is not None
    return found
