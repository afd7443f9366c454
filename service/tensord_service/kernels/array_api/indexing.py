"""NumPy's indexing, from the little that the standard has: slices within bounds, and `take`.

The dims that tensors index are merged into one, so that any key becomes one `take`. A write is a `take` too, from the
old elements and the new ones side by side.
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
from tensord_service.kernels.array_api.reductions import summable
from tensord_service.kernels.array_api.scan_rules import sums
from tensord_service.kernels.namespace import Function, Namespace, Native, is_array


def in_range(ns: Namespace, positions: Native, dim: int, size: int) -> Native:
    """Checked, and as int64 counted from the front."""
    xp, signed = ns.xp, ns.cast(positions, dtypes.int64)
    if 0 in positions.shape:
        return signed
    least, greatest = int(xp.min(signed)), int(xp.max(signed))
    check_index(least % 2**64 if ns.dtype_of(positions) == dtypes.uint64 else least, dim, size)
    check_index(greatest, dim, size)
    return xp.where(signed < 0, signed + size, signed) if least < 0 else signed


def unravelled(ns: Namespace, mask: Native) -> tuple[Native, ...]:
    """For each dim, the positions at which a mask is true."""
    flat, shape = ns.positions(ns.flat(mask)), [size or 1 for size in mask.shape]
    return (flat,) if len(shape) == 1 else tuple(flat // math.prod(shape[d + 1 :]) % n for d, n in enumerate(shape))


def _along(x: Native, dim: int, start: int, stop: int, step: int = 1) -> Native:
    part = slice(start, stop, step) if start < stop else slice(0, 0)
    return x[(*[slice(None)] * dim, part, ...)]


class _Selection:
    """A key, as a range for each dim of x, and then the positions `flat` in the dims `gathered`, merged into one."""

    def __init__(self, ns: Namespace, shape: Shape, key: tuple[Any, ...]) -> None:
        self._ns = ns
        types = [ns.type_of(entry) if is_array(entry) else entry for entry in key]
        self.ranges = [range(size) for size in shape]
        arrays: dict[int, Native] = {}
        shapes: list[Shape] = []  # of all that broadcasts together
        places: list[tuple[int, int]] = []  # of each entry that gathers: in the key, and among the dims
        fixed: list[int] = []
        for position, (entry, dims) in enumerate(zip(key, indexed_dims(shape, tuple(types)), strict=False)):
            if isinstance(entry, slice):
                self.ranges[dims.start] = range(shape[dims.start])[entry]
            if isinstance(entry, slice) or entry is None or entry is Ellipsis:
                continue
            places.append((position, dims.start))
            if not is_array(entry):
                self.ranges[dims.start] = range(entry % shape[dims.start], entry % shape[dims.start] + 1)
                fixed.append(dims.start)
            elif types[position].dtype != dtypes.bool_:
                arrays[dims.start] = in_range(ns, entry, dims.start, shape[dims.start])
                shapes.append(tuple(entry.shape))
            else:
                found = unravelled(ns, entry) if dims else ()
                arrays.update(zip(dims, found, strict=True))
                shapes.append((found[0].shape[0] if dims else int(bool(entry)),))
        self.gathered, self.flat = sorted([*arrays, *fixed]), None
        if not shapes:
            self.shape = selected_shape(shape, key) or ()
            return

        together = broadcast(*shapes, error=OutOfRangeError)
        are_neighbours = places[-1][0] - places[0][0] == len(places) - 1
        others = [dim for dim in range(len(shape)) if dim not in self.gathered]
        before = [dim for dim in others if are_neighbours and dim < places[0][1]]
        self._groups = before, self.gathered, others[len(before) :]
        self.shape = check_limits(masked_shape(shape, types, lambda mask: together))
        flat = ns.zeros(together, dtypes.int64)
        for dim in sorted(arrays):
            flat = flat * shape[dim] + arrays[dim]
        self.flat = ns.flat(flat)

    def sliced(self, x: Native) -> Native:
        for dim, taken in enumerate(self.ranges):
            x = _sliced(self._ns, x, dim, taken)
        return x

    def folded(self, x: Native) -> Native:
        """The sliced x as [before, gathered, after]."""
        sizes = tuple([math.prod([x.shape[dim] for dim in group]) for group in self._groups])
        return self._ns.xp.reshape(self._ns.xp.permute_dims(x, self._order()), sizes)

    def unfolded(self, x: Native) -> Native:
        xp, order = self._ns.xp, self._order()
        x = xp.reshape(x, tuple([len(self.ranges[dim]) for dim in order]))
        return xp.permute_dims(x, tuple([order.index(dim) for dim in range(len(order))]))

    def _order(self) -> tuple[int, ...]:
        return tuple([dim for group in self._groups for dim in group])


def _ascending(taken: range) -> range:
    return range(taken[0], taken[0] + 1) if len(taken) == 1 else taken[::-1] if taken.step < 0 else taken


def _sliced(ns: Namespace, x: Native, dim: int, taken: range) -> Native:
    if taken == range(x.shape[dim]):
        return x
    if not taken:
        return _along(x, dim, 0, 0)
    rising = _ascending(taken)
    x = _along(x, dim, rising[0], rising[-1] + 1, rising.step)
    return x if rising == taken else ns.xp.flip(x, axis=dim)  # not every library takes a negative step


def _getitem(ns: Namespace, result: TensorType, x: Native, key: tuple[Any, ...]) -> Native:
    selection = _Selection(ns, tuple(x.shape), key)
    if 0 in selection.shape:
        return ns.zeros(selection.shape, result.dtype)
    x = selection.sliced(x)
    if selection.flat is not None:
        x = ns.xp.take(selection.folded(x), selection.flat, axis=1)
    return ns.xp.reshape(x, selection.shape)


def _setitem(ns: Namespace, result: TensorType, x: Native, key: tuple[Any, ...], value: Any) -> Native:
    xp, value = ns.xp, ns.cast(value, result.dtype)
    if len(key) == 1 and is_array(key[0]) and not value.ndim:
        mask = ns.type_of(key[0])
        if (mask.dtype, mask.shape) == (dtypes.bool_, result.shape):
            return xp.where(key[0], value, x)
    selection = _Selection(ns, result.shape, key)
    shape, own = selection.shape, tuple(value.shape)
    require_broadcasts_to("value", own, (1,) * (len(own) - len(shape)) + shape)
    if 0 in shape:
        return x
    value = xp.broadcast_to(xp.reshape(value, own[max(len(own) - len(shape), 0) :]), shape)
    if selection.flat is None:
        return _written(ns, x, selection.ranges, xp.reshape(value, tuple(map(len, selection.ranges))))
    old = selection.folded(selection.sliced(x))
    before, size, after = old.shape
    order = xp.argsort(selection.flat, stable=True)
    is_hit, last = _last_of_each(ns, xp.take(selection.flat, order), size)
    both = xp.concat([old, xp.reshape(value, (before, order.shape[0], after))], axis=1)
    new = xp.take(both, xp.where(is_hit, xp.take(order, last) + size, ns.arange(size)), axis=1)
    return _written(ns, x, selection.ranges, selection.unfolded(new))


def _last_of_each(ns: Namespace, ordered: Native, size: int) -> tuple[Native, Native]:
    """For each number below `size`: whether a sorted vector has it, and if so, where for the last time."""
    xp, numbers = ns.xp, ns.arange(size)
    ends = ns.cast(xp.searchsorted(ordered, numbers, side="right"), dtypes.int64)
    last = xp.where(ends > 0, ends - 1, 0)
    return xp.take(ordered, last) == numbers, last


def _written(ns: Namespace, x: Native, ranges: Sequence[range], value: Native, dim: int = 0) -> Native:
    """x with `value` in these ranges, from `dim` on."""
    if dim == len(ranges):
        return value
    xp, taken, size = ns.xp, ranges[dim], x.shape[dim]
    inner = _written(ns, _sliced(ns, x, dim, taken), ranges, value, dim + 1)
    if taken == range(size):
        return inner
    rising = _ascending(taken)
    inner = inner if rising == taken else xp.flip(inner, axis=dim)
    if rising.step == 1:
        return xp.concat([_along(x, dim, 0, rising[0]), inner, _along(x, dim, rising[-1] + 1, size)], axis=dim)
    own = ns.arange(size)
    is_new = (own >= rising[0]) & (own <= rising[-1]) & ((own - rising[0]) % rising.step == 0)
    sources = xp.where(is_new, (own - rising[0]) // rising.step + size, own)
    return xp.take(xp.concat([x, inner], axis=dim), sources, axis=dim)


def _scatter_add(ns: Namespace, result: TensorType, x: Native, dim: int, index: Native, src: Any) -> Native:
    """The terms are sorted by where they go, and each run of them is summed."""
    xp, dim, shape = ns.xp, dim % x.ndim, tuple(index.shape)
    if 0 in shape:
        return x
    targets = in_range(ns, index, dim, x.shape[dim]) * math.prod(x.shape[dim + 1 :])
    for d, size in enumerate(shape):
        if d != dim:
            targets = targets + xp.reshape(
                ns.arange(size) * math.prod(x.shape[d + 1 :]), with_size((1,) * x.ndim, d, size)
            )
    order = xp.argsort(ns.flat(targets), stable=True)
    targets = xp.take(ns.flat(targets), order)
    terms = xp.take(ns.flat(xp.broadcast_to(summable(ns, src, dtypes.compute_dtype(result.dtype)), shape)), order)
    line, old = (1, order.shape[0], 1), ns.flat(summable(ns, x, result.dtype))
    totals = ns.flat(sums(ns, xp.reshape(terms, line), xp.reshape(targets != xp.roll(targets, 1), line)))
    is_hit, last = _last_of_each(ns, targets, result.size)
    return xp.reshape(xp.where(is_hit, xp.add(old, xp.take(totals, last)), old), result.shape)


def _repeat(ns: Namespace, result: TensorType, x: Native, repeats: Any, axis: int | None) -> Native:
    xp = ns.xp
    x, axis = (ns.flat(x), 0) if axis is None else (x, axis % x.ndim)
    if not is_array(repeats):
        return xp.repeat(x, repeats, axis=axis) if result.size else ns.zeros(result.shape, result.dtype)
    # Until the result is known to have elements, the counts are only reduced, since a copy could be far larger than x.
    counts = xp.broadcast_to(repeats, (x.shape[axis],))
    if x.shape[axis] and ns.dtype_of(counts) in dtypes.SIGNED and (least := int(xp.min(counts))) < 0:
        raise InvalidArgumentError(f"repeats holds {least}; use 0 or more")
    if (rough := float(xp.sum(counts, dtype=ns.dtype(dtypes.float32)))) >= 2**53:
        raise OutOfRangeError(f"repeats adds up to {rough:.3g}, and no tensor is that long")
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
