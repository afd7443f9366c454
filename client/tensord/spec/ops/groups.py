"""Groups of rows. An op that takes `by` sorts its rows by group, restarts at each group, and restores their order."""

from typing import NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import creation, elementwise, indexing, joining, masks, sorting, views
from tensord.spec.ops.definition import Tag, composite
from tensord.spec.sizes import Shape, are_equal, require, wrap_dim
from tensord.spec.tensor import Tensor

__all__: list[str] = []


class GroupOrder(NamedTuple):
    order: Tensor
    inverse: Tensor
    starts: Tensor


def require_keys(by: Tensor, shape: Shape, dim: int) -> None:
    """Check that `by` has one real key for each position along `dim`."""
    if by.dtype in dtypes.COMPLEXES:
        raise DTypeError(f"by is {NAMES[by.dtype]}, but keys must be integers, floats or bools")
    require(
        bool(shape) and are_equal(by.shape, shape[dim : dim + 1]),
        lambda: f"by has shape {by.shape}, but must be a vector with a key for each position in dim {dim} of {shape}",
    )


def series_dim(dim: int, shape: Shape) -> int:
    """Check the dim along which a window or a recurrence moves, and make it non-negative."""
    if not shape:
        raise InvalidArgumentError("a 0-d tensor has no dim to move along; reshape it to (1,)")
    return wrap_dim(dim, shape)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Reshape a vector so that it broadcasts along `dim` of a tensor with `rank` dims."""
    return vector.reshape(*[vector.shape[0] if d == dim else 1 for d in range(rank)])


def positions(x: Tensor, dim: int) -> Tensor:
    """Return each element's index along `dim`, in a shape that broadcasts to that of `x`."""
    return along(creation.arange(x.shape[dim], device=x.device), dim, x.ndim)


def union(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Return the union of two optional bool tensors."""
    if a is None or b is None:
        return b if a is None else a
    return a | b


def split_mask(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return a plain tensor with zeros in place of the missing values, and the mask if there is one."""
    return (masks.filled(x, False), masks.mask_of(x)) if x._is_masked else (x, None)


@composite(Tag.INTERNAL, keys=[7, 3, 7, 3])
def group_order(keys: Tensor, /, *, mask: Tensor | None = None) -> GroupOrder:
    """Sort a vector of keys into groups, as the ops that take `by` do.

    `order` has the indices that sort the keys stably, and `inverse` has those that undo this. `starts` is true at the
    first sorted key of each group. All NaNs form one group. The keys at which `mask` is true come last, as another.
    """
    if keys.ndim != 1:
        raise InvalidArgumentError(f"keys has shape {keys.shape}, but must be a vector")
    masks.require_flags("mask", mask, keys.shape)

    is_missing = None if mask is None else views.broadcast_to(mask, keys.shape)
    if is_missing is not None:
        keys = elementwise.where(is_missing, False, keys)
    order = sorting.argsort(keys)
    if is_missing is not None:
        order = order[sorting.argsort(is_missing[order])]

    starts = positions(keys, 0) == 0
    for column in (keys,) if is_missing is None else (keys, is_missing):
        in_order = column[order]
        previous = joining.roll(in_order, 1, axis=0)
        starts = starts | ((in_order != previous) & ~(elementwise.isnan(in_order) & elementwise.isnan(previous)))
    return GroupOrder(order, sorting.argsort(order), starts)


class GroupedRows:
    """The rows of a tensor along `dim`, sorted by the keys `by`. Without keys, they stay as they are."""

    def __init__(self, x: Tensor, dim: int, by: Tensor | None) -> None:
        self._dim, self._shape = dim, x.shape
        self._groups: GroupOrder | None = None
        self._missing_keys: Tensor | None = None
        if by is not None:
            require_keys(by, x.shape, dim)
            keys, self._missing_keys = split_mask(masks.mask_nans(by) if by.dtype in dtypes.FLOATS else by)
            self._groups = group_order(keys, mask=self._missing_keys)

    def sort(self, x: Tensor) -> Tensor:
        return x if self._groups is None else indexing.take(x, self._groups.order, axis=self._dim)

    def restarts(self, reset: Tensor | None, *, reverse: bool = False) -> Tensor | None:
        """Return where an op on the sorted rows must restart: at each group, and wherever `reset` is true."""
        masks.require_flags("reset", reset, self._shape)
        reset = None if reset is None else split_mask(reset)[0]
        if self._groups is None:
            return reset

        rank, starts = len(self._shape), self._groups.starts
        if reset is not None:
            sizes = [*(1,) * (rank - reset.ndim), *reset.shape]
            sizes[self._dim] = self._shape[self._dim]
            reset = self.sort(views.broadcast_to(reset, sizes))
        return union(along(joining.roll(starts, -1, axis=0) if reverse else starts, self._dim, rank), reset)

    def restore(self, result: Tensor, is_missing: Tensor | None = None) -> Tensor:
        """Put a result for the sorted rows into the original order. It is missing where it says, or where a key is."""
        if is_missing is not None:
            result = masks.with_mask(result, is_missing)
        if self._groups is not None:
            result = indexing.take(result, self._groups.inverse, axis=self._dim)
        if self._missing_keys is not None:
            result = masks.with_mask(result, along(self._missing_keys, self._dim, len(self._shape)))
        return result

    def restore_indices(self, indices: Tensor, is_missing: Tensor | None = None) -> Tensor:
        """Restore a result that holds indices of sorted rows, so that they point at the original ones."""
        return self.restore(indices if self._groups is None else self._groups.order[indices], is_missing)
