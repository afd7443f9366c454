"""Kernels of NumPy-style indexing, built from the little that the standard has: slices within bounds, and `take`.

The dims that tensors index are merged into one, so that any key becomes a single `take`. A write is a `take` too, from
the old and the new elements concatenated.
"""

import math
from collections.abc import Sequence
from typing import Any

from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError, OutOfRangeError
from tensord.spec.ops.data_dependent import masked_shape
from tensord.spec.ops.indexing import check_index, indexed_dims, selected_shape
from tensord.spec.sizes import Shape, broadcast, check_limits, require_broadcasts_to, with_size
from tensord.spec.tensor import TensorType
from tensord_service.kernels.array_api.scan_rules import sums
from tensord_service.kernels.namespace import Function, Namespace, Native, is_array


def checked_indices(ns: Namespace, positions: Native, dim: int, size: int) -> Native:
    """Check that the indices are in range, and return them as int64 with the negative ones wrapped around."""
    xp, signed = ns.xp, ns.cast(positions, dtypes.int64)
    if 0 in positions.shape:
        return signed
    least, greatest = int(xp.min(signed)), int(xp.max(signed))
    check_index(least % 2**64 if ns.dtype_of(positions) == dtypes.uint64 else least, dim, size)
    check_index(greatest, dim, size)
    return xp.where(signed < 0, signed + size, signed) if least < 0 else signed


def nonzero_indices(ns: Namespace, mask: Native) -> tuple[Native, ...]:
    """Return the indices at which a mask is true, as one array for each dim."""
    flat, shape = ns.flatnonzero(ns.flatten(mask)), [size or 1 for size in mask.shape]
    return (flat,) if len(shape) == 1 else tuple(flat // math.prod(shape[d + 1 :]) % n for d, n in enumerate(shape))


def _slice_dim(x: Native, dim: int, start: int, stop: int, step: int = 1) -> Native:
    part = slice(start, stop, step) if start < stop else slice(0, 0)
    return x[(*[slice(None)] * dim, part, ...)]


class _Selection:
    """An index key in a normal form.

    `ranges` has the range to take from each dim. If the key has tensors, `gathered` lists the dims that they index, and
    `flat` has their indices into those dims merged into one. `shape` is the shape of the selected elements.
    """

    def __init__(self, ns: Namespace, shape: Shape, key: tuple[Any, ...]) -> None:
        self._ns = ns
        types = [ns.type_of(entry) if is_array(entry) else entry for entry in key]
        self.ranges = [range(size) for size in shape]
        arrays: dict[int, Native] = {}
        shapes: list[Shape] = []  # The shapes of the index tensors, which broadcast together.
        gather_entries: list[tuple[int, int]] = []  # Each entry's position in the key, and its first dim.
        integer_dims: list[int] = []
        for position, (entry, dims) in enumerate(zip(key, indexed_dims(shape, tuple(types)), strict=False)):
            if isinstance(entry, slice):
                self.ranges[dims.start] = range(shape[dims.start])[entry]
            if isinstance(entry, slice) or entry is None or entry is Ellipsis:
                continue
            gather_entries.append((position, dims.start))
            if not is_array(entry):
                self.ranges[dims.start] = range(entry % shape[dims.start], entry % shape[dims.start] + 1)
                integer_dims.append(dims.start)
            elif types[position].dtype != dtypes.bool_:
                arrays[dims.start] = checked_indices(ns, entry, dims.start, shape[dims.start])
                shapes.append(tuple(entry.shape))
            else:
                indices = nonzero_indices(ns, entry) if dims else ()
                arrays.update(zip(dims, indices, strict=True))
                shapes.append((indices[0].shape[0] if dims else int(bool(entry)),))
        self.gathered, self.flat = sorted([*arrays, *integer_dims]), None
        if not shapes:
            self.shape = selected_shape(shape, key) or ()
            return

        index_shape = broadcast(*shapes, error=OutOfRangeError)
        are_adjacent = gather_entries[-1][0] - gather_entries[0][0] == len(gather_entries) - 1
        others = [dim for dim in range(len(shape)) if dim not in self.gathered]
        before = [dim for dim in others if are_adjacent and dim < gather_entries[0][1]]
        self._groups = before, self.gathered, others[len(before) :]
        self.shape = check_limits(masked_shape(shape, types, lambda mask: index_shape))
        flat = ns.zeros(index_shape, dtypes.int64)
        for dim in sorted(arrays):
            flat = flat * shape[dim] + arrays[dim]
        self.flat = ns.flatten(flat)

    def take_ranges(self, x: Native) -> Native:
        for dim, selected in enumerate(self.ranges):
            x = _take_range(self._ns, x, dim, selected)
        return x

    def fold(self, x: Native) -> Native:
        """Reshape the result of `take_ranges` to [before, gathered, after]."""
        sizes = tuple([math.prod([x.shape[dim] for dim in group]) for group in self._groups])
        return self._ns.xp.reshape(self._ns.xp.permute_dims(x, self._order()), sizes)

    def unfold(self, x: Native) -> Native:
        """Undo `fold`."""
        xp, order = self._ns.xp, self._order()
        x = xp.reshape(x, tuple([len(self.ranges[dim]) for dim in order]))
        return xp.permute_dims(x, tuple([order.index(dim) for dim in range(len(order))]))

    def _order(self) -> tuple[int, ...]:
        return tuple([dim for group in self._groups for dim in group])


def _ascending(selected: range) -> range:
    """Return the same indices in ascending order."""
    if len(selected) == 1:
        return range(selected[0], selected[0] + 1)
    return selected[::-1] if selected.step < 0 else selected


def _take_range(ns: Namespace, x: Native, dim: int, selected: range) -> Native:
    if selected == range(x.shape[dim]):
        return x
    if not selected:
        return _slice_dim(x, dim, 0, 0)
    ascending = _ascending(selected)
    x = _slice_dim(x, dim, ascending[0], ascending[-1] + 1, ascending.step)
    return x if ascending == selected else ns.xp.flip(x, axis=dim)  # Not every library takes a negative step.


def _getitem(ns: Namespace, result: TensorType, x: Native, key: tuple[Any, ...]) -> Native:
    selection = _Selection(ns, tuple(x.shape), key)
    if 0 in selection.shape:
        return ns.zeros(selection.shape, result.dtype)
    x = selection.take_ranges(x)
    if selection.flat is not None:
        x = ns.xp.take(selection.fold(x), selection.flat, axis=1)
    return ns.xp.reshape(x, selection.shape)


def _setitem(ns: Namespace, result: TensorType, x: Native, key: tuple[Any, ...], value: Any) -> Native:
    xp, value = ns.xp, ns.cast(value, result.dtype)
    if len(key) == 1 and is_array(key[0]) and not value.ndim:
        mask = ns.type_of(key[0])
        if (mask.dtype, mask.shape) == (dtypes.bool_, result.shape):
            return xp.where(key[0], value, x)
    selection = _Selection(ns, result.shape, key)
    shape, value_shape = selection.shape, tuple(value.shape)
    require_broadcasts_to("value", value_shape, (1,) * (len(value_shape) - len(shape)) + shape)
    if 0 in shape:
        return x
    value = xp.broadcast_to(xp.reshape(value, value_shape[max(len(value_shape) - len(shape), 0) :]), shape)
    if selection.flat is None:
        return _write_ranges(ns, x, selection.ranges, xp.reshape(value, tuple(map(len, selection.ranges))))
    old = selection.fold(selection.take_ranges(x))
    before, size, after = old.shape
    order = xp.argsort(selection.flat, stable=True)
    is_written, last = _last_occurrences(ns, xp.take(selection.flat, order), size)
    both = xp.concat([old, xp.reshape(value, (before, order.shape[0], after))], axis=1)
    new = xp.take(both, xp.where(is_written, xp.take(order, last) + size, ns.arange(size)), axis=1)
    return _write_ranges(ns, x, selection.ranges, selection.unfold(new))


def _last_occurrences(ns: Namespace, ordered: Native, size: int) -> tuple[Native, Native]:
    """For each number below `size`, return whether a sorted vector contains it, and its last position there."""
    xp, numbers = ns.xp, ns.arange(size)
    ends = ns.cast(xp.searchsorted(ordered, numbers, side="right"), dtypes.int64)
    last = xp.where(ends > 0, ends - 1, 0)
    return xp.take(ordered, last) == numbers, last


def _write_ranges(ns: Namespace, x: Native, ranges: Sequence[range], value: Native, dim: int = 0) -> Native:
    """Return a copy of `x` with `value` in these ranges, considering only the dims from `dim` on."""
    if dim == len(ranges):
        return value
    xp, selected, size = ns.xp, ranges[dim], x.shape[dim]
    inner = _write_ranges(ns, _take_range(ns, x, dim, selected), ranges, value, dim + 1)
    if selected == range(size):
        return inner
    ascending = _ascending(selected)
    inner = inner if ascending == selected else xp.flip(inner, axis=dim)
    if ascending.step == 1:
        before, after = _slice_dim(x, dim, 0, ascending[0]), _slice_dim(x, dim, ascending[-1] + 1, size)
        return xp.concat([before, inner, after], axis=dim)
    indices = ns.arange(size)
    is_new = (indices >= ascending[0]) & (indices <= ascending[-1]) & ((indices - ascending[0]) % ascending.step == 0)
    sources = xp.where(is_new, (indices - ascending[0]) // ascending.step + size, indices)
    return xp.take(xp.concat([x, inner], axis=dim), sources, axis=dim)


def _scatter_add(ns: Namespace, result: TensorType, x: Native, dim: int, index: Native, src: Any) -> Native:
    """Sort the terms by their target element, and sum each run of terms with the same target."""
    xp, dim, shape = ns.xp, dim % x.ndim, tuple(index.shape)
    if 0 in shape:
        return x
    targets = checked_indices(ns, index, dim, x.shape[dim]) * math.prod(x.shape[dim + 1 :])
    for d, size in enumerate(shape):
        if d != dim:
            offsets = ns.arange(size) * math.prod(x.shape[d + 1 :])
            targets = targets + xp.reshape(offsets, with_size((1,) * x.ndim, d, size))
    order = xp.argsort(ns.flatten(targets), stable=True)
    targets = xp.take(ns.flatten(targets), order)
    terms = xp.take(ns.flatten(xp.broadcast_to(ns.to_sum_dtype(src, dtypes.compute_dtype(result.dtype)), shape)), order)
    scan_shape, old = (1, order.shape[0], 1), ns.flatten(ns.to_sum_dtype(x, result.dtype))
    totals = ns.flatten(sums(ns, xp.reshape(terms, scan_shape), xp.reshape(targets != xp.roll(targets, 1), scan_shape)))
    is_written, last = _last_occurrences(ns, targets, result.size)
    return xp.reshape(xp.where(is_written, xp.add(old, xp.take(totals, last)), old), result.shape)


def _repeat(ns: Namespace, result: TensorType, x: Native, repeats: Any, axis: int | None) -> Native:
    xp = ns.xp
    x, axis = (ns.flatten(x), 0) if axis is None else (x, axis % x.ndim)
    if not is_array(repeats):
        return xp.repeat(x, repeats, axis=axis) if result.size else ns.zeros(result.shape, result.dtype)
    # Until the result is known to have elements, the counts are only reduced, since a copy could be far larger than x.
    counts = xp.broadcast_to(repeats, (x.shape[axis],))
    if x.shape[axis] and ns.dtype_of(counts) in dtypes.SIGNED and (least := int(xp.min(counts))) < 0:
        raise InvalidArgumentError(f"repeats holds {least}; use 0 or more")
    if (estimate := float(xp.sum(counts, dtype=ns.dtype(dtypes.float32)))) >= 2**53:
        raise OutOfRangeError(f"repeats adds up to {estimate:.3g}, and no tensor is that long")
    shape = check_limits(with_size(tuple(x.shape), axis, int(xp.sum(counts, dtype=ns.dtype(dtypes.int64)))))
    if 0 in shape:
        return ns.zeros(shape, result.dtype)
    ends = xp.cumulative_sum(ns.cast(counts, dtypes.int64))
    return xp.take(x, xp.searchsorted(ends, ns.arange(shape[axis]), side="right"), axis=axis)


FUNCTIONS: dict[str, Function] = {
    "getitem": _getitem,
    "setitem": _setitem,
    "scatter_add": _scatter_add,
    "repeat": _repeat,
}
