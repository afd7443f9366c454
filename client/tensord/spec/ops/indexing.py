"""Ops that read and write elements by index, with NumPy's rules. An index that is out of range is an error."""

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import DTypeError, InvalidArgumentError, OutOfRangeError, TooLargeError, show
from tensord.spec.ops import creation, views
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite, primitive
from tensord.spec.ops.parameters import Key
from tensord.spec.promotion import check_cast, check_scalar, is_same_kind_or_lower
from tensord.spec.sizes import (
    MAX_RANK,
    Shape,
    Size,
    broadcast,
    check_kernel_rank,
    check_limits,
    require,
    require_broadcasts_to,
    slice_span,
    statically_equal,
    wrap_axis,
)
from tensord.spec.tensor import DependsOnData, Operand, Tensor, TensorType

__all__ = ["getitem", "scatter_add", "setitem", "take", "take_along_axis"]


def _dims_consumed(entry: object) -> int:
    """Return how many dims of the tensor an entry of a key indexes."""
    if isinstance(entry, Tensor):
        if dtypes.is_inexact(entry.dtype):
            raise OutOfRangeError(f"an index is made of integers or bools, not {NAMES[entry.dtype]}")
        return entry.ndim if entry.dtype == dtypes.bool_ else 1
    return 0 if entry is None or entry is Ellipsis else 1


def indexed_dims(shape: Shape, key: Key) -> list[range]:
    """Return the range of dims that each entry of a key indexes, followed by the range of the remaining dims."""
    counts = [_dims_consumed(entry) for entry in key]
    ellipses = [position for position, entry in enumerate(key) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise OutOfRangeError("an index can hold only one ...")
    if sum(counts) > len(shape):
        raise OutOfRangeError(f"{sum(counts)} indices are too many for shape {shape}")
    rank = len(shape) + counts.count(0) - len(ellipses)
    if rank >= MAX_RANK and (rank > MAX_RANK or any(isinstance(entry, Tensor) for entry in key)):  # NumPy's limits
        raise TooLargeError(
            f"with those that the index adds, x has {rank} dims; use at most {MAX_RANK}, or one less with a tensor"
        )
    if ellipses:
        counts[ellipses[0]] = len(shape) - sum(counts)
    ranges, start = [], 0
    for count in counts:
        ranges.append(range(start, start := start + count))
    return [*ranges, range(start, len(shape))]


def check_index(position: int, dim: int, size: Size) -> None:
    require(
        (-size <= position) & (position < size),
        lambda: f"index {show(position)} is out of range for dim {dim}, which has size {size}",
        OutOfRangeError,
    )


def selected_shape(shape: Shape, key: Key) -> Shape | None:
    """Return the shape of `x[key]` for an `x` of this shape, or None if it depends on the values of a bool mask."""
    sizes: list[Size] = []
    index_shapes: list[Shape] = []  # the shapes of the integer tensors
    advanced: list[tuple[int, int]] = []  # the position of each advanced index in the key and in `sizes`
    has_mask = False
    for position, (entry, dims) in enumerate(zip((*key, ...), indexed_dims(shape, key), strict=True)):
        if isinstance(entry, slice):
            sizes.append(slice_span(entry, shape[dims.start])[1])
        elif entry is None or entry is Ellipsis:
            sizes += (1,) if entry is None else shape[dims.start : dims.stop]
        else:
            advanced.append((position, len(sizes)))
            if not isinstance(entry, Tensor):
                check_index(entry, dims.start, shape[dims.start])
            elif entry.dtype == dtypes.bool_:
                has_mask = True
                _check_mask(entry.shape, shape[dims.start : dims.stop])
            else:
                index_shapes.append(entry.shape)
    if index_shapes and not has_mask:
        # As in NumPy, the new dims replace the advanced indices if those are adjacent, and otherwise come first.
        insert_at = advanced[0][1] if advanced[-1][0] - advanced[0][0] == len(advanced) - 1 else 0
        sizes[insert_at:insert_at] = broadcast(*index_shapes, error=OutOfRangeError)
        check_limits(tuple(sizes))
    return None if has_mask else tuple(sizes)


def _check_mask(mask: Shape, indexed: Shape) -> None:
    fits = True
    for index_size, size in zip(mask, indexed, strict=True):
        fits &= (index_size == size) | statically_equal(index_size, 0)
    require(fits, lambda: f"a mask of shape {mask} does not fit dims of shape {indexed}", OutOfRangeError)


def _getitem(x: Tensor, key: Key) -> tuple[TensorType]:
    shape = selected_shape(x.shape, key)
    return (DependsOnData(x.dtype) if shape is None else TensorType(shape, x.dtype),)


@primitive(_getitem, Tag.VIEW, Tag.DATA_DEPENDENT_SHAPE, x=MATRIX, key=[-1, {"slice": [None, None, 2]}])
def getitem(x: Tensor, key: Key, /) -> Tensor:
    """Return `x[key]`. The result is a view unless the key contains a tensor."""


def _setitem(x: Tensor, key: Key, value: Operand) -> tuple[TensorType]:
    shape = selected_shape(x.shape, key)
    if not isinstance(value, Tensor):
        check_scalar("value", value, x.dtype)
    else:
        check_cast("value", value.dtype, x.dtype)
        if shape is not None:  # NumPy lets a value have more leading dims of size 1
            require_broadcasts_to("value", value.shape, (1,) * (value.ndim - len(shape)) + shape)
    return (TensorType(x.shape, x.dtype),)


@primitive(_setitem, x=MATRIX, key=["...", 0], value=0)
def setitem(x: Tensor, key: Key, value: Operand, /) -> Tensor:
    """Return a copy of `x` with `value`, cast to the dtype of `x`, written at `key`. `x` itself is not changed."""


def _require_integers(name: str, indices: Tensor) -> None:
    if indices.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{name} must be integers, not {NAMES[indices.dtype]}")


@composite(x=VECTOR, indices=[2, 0, -1])
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """Return the elements of `x` at `indices` along `axis`. Without an axis, `x` is flattened first."""
    _require_integers("indices", indices)
    return x.ravel()[indices] if axis is None else x[views.axis_key(wrap_axis(axis, x.ndim), indices)]


@composite(x=MATRIX, indices=[[2], [0]])
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """Return the elements of `x` at `indices` along `axis`, like `torch.take_along_dim`.

    `indices` has as many dims as `x`, and the two are broadcast in every dim except `axis`.
    """
    _require_integers("indices", indices)
    axis = wrap_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InvalidArgumentError(f"indices has shape {indices.shape}, but needs the {x.ndim} dims of x")
    key = [
        indices if d == axis else creation.arange(size, device=x.device).reshape(size, *[1] * (x.ndim - 1 - d))
        for d, size in enumerate(x.shape)
    ]
    return x[tuple(key)]


def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Operand) -> tuple[TensorType]:
    _require_integers("index", index)
    axis = wrap_axis(dim, len(check_kernel_rank(x.shape)))
    fits = index.ndim == x.ndim
    for d, (index_size, size) in enumerate(zip(index.shape, x.shape, strict=False)):
        fits &= (d == axis) | (index_size <= size)
    require(fits, lambda: f"index has shape {index.shape}, but must fit {x.shape} in every dim but {axis}")
    if x.dtype == dtypes.bool_:
        raise DTypeError("x is bool, which cannot be summed; use an integer dtype")
    if isinstance(src, Tensor):
        require_broadcasts_to("src", src.shape, index.shape)
        if not is_same_kind_or_lower(src.dtype, x.dtype):
            raise DTypeError(f"src is {NAMES[src.dtype]}, which x, of {NAMES[x.dtype]}, cannot hold")
    elif isinstance(src, float) and x.dtype in dtypes.INTEGERS:
        raise DTypeError(f"src is a float, which x, of {NAMES[x.dtype]}, cannot hold")
    else:
        check_scalar("src", src, x.dtype)
    return (TensorType(x.shape, x.dtype),)


@primitive(_scatter_add, x=[0.0, 0.0], dim=0, index=[1, 0, 1, 1], src=VECTOR)
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """Return a copy of `x` with each element of `src` added at the position along `dim` that `index` gives for it.

    `src` is broadcast to the shape of `index`. If an index occurs several times, all its elements are added.
    """
