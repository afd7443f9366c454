"""Rules for the five scans, with `reverse`, segments and carries.

The rules for sums and products see a plain case: a forward scan along dim 0, with no carry. `_accumulating` brings
every scan to that. A carry's accumulator becomes one more element in front, and its cotangent joins the last element's.
"""

import math
from collections.abc import Callable
from typing import Any

from tensord.spec import dtypes
from tensord.spec.ops import creation, indexing, joining, views
from tensord.spec.ops import elementwise as e
from tensord.spec.ops.scans import CARRY_SIZE, carry_dtype, cumprod, cumsum, logcumsumexp
from tensord.spec.symbolic.guards import decide
from tensord.spec.symbolic.values import is_symbolic
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules.common import Like, Rules, zeros
from tensord_service.autograd.rules.manipulation import gathered_back

# Takes the cotangent, the operand, and where a segment starts (None if only at the front). It scans again, in double
# precision, since the op's own result may have been rounded to nothing, or past the differences that count here.
Plain = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _ends(starts: Tensor | None) -> Tensor | None:
    return None if starts is None else joining.roll(starts, -1, axis=0)


def _unless(cut: Tensor | None, instead: float, x: Tensor) -> Tensor:
    return x if cut is None else e.where(cut, instead, x)


def _solved(a: Tensor, b: Tensor, ends: Tensor | None) -> Tensor:
    """The `s` with `s[i] = b[i] + a[i] * s[i + 1]`; at the end of a segment, or of all, `s[i] = b[i]`.

    Neighbours are joined in pairs, which halves the problem. So the work is linear, in a logarithmic number of ops. It
    divides by nothing, so it is exact at zeros, to every order.
    """
    n = b.shape[0]
    if is_symbolic(n):
        return _in_outline(a, b)
    if n < 2:
        return b
    if n % 2:
        rest = _solved(a[1:], b[1:], None if ends is None else ends[1:])
        return joining.concat((b[:1] + _unless(None if ends is None else ends[:1], 0, a[:1] * rest[:1]), rest))
    even, odd = (None, None) if ends is None else (ends[::2], ends[1::2])
    evens = _solved(a[::2] * a[1::2], b[::2] + _unless(even, 0, a[::2] * b[1::2]), None if even is None else even | odd)
    odds = b[1:-1:2] + _unless(None if odd is None else odd[:-1], 0, a[1:-1:2] * evens[1:])
    return joining.stack((evens, joining.concat((odds, b[-1:]))), axis=1).reshape(b.shape)


def _in_outline(a: Tensor, b: Tensor) -> Tensor:
    """For a symbolic length, which cannot be halved to its end, and has no values: as much memory, and the shape."""
    levels = joining.stack((a, b, b))
    return (levels * levels).sum(0)


def _cumprod(g: Tensor, x: Tensor, starts: Tensor | None) -> Tensor:
    before = _unless(starts, 1, joining.concat((creation.ones_like(x[:1]), cumprod(x, 0, reset=starts)[:-1])))
    after = _solved(joining.roll(x, -1, axis=0), g, _ends(starts))
    return before * e.where((before != 0) | e.isfinite(after), after, 0)  # past a zero, an overflow counts for nothing


def _logcumsumexp(g: Tensor, x: Tensor, starts: Tensor | None) -> Tensor:
    out = logcumsumexp(x, 0, reset=starts)
    total, ends = e.where(out == -math.inf, 0, out), _ends(starts)  # a sum of nothing passes no gradient on
    decay = joining.concat((e.where(total[1:] == math.inf, -math.inf, out[:-1] - total[1:]), zeros(out[:1])))
    return e.exp(x - total) * _solved(e.exp(_unless(ends, 0, decay)), g, ends)


def _accumulating(plain: Plain | None, which: str) -> Callable[..., Tensor]:
    """None is the rule of `cumsum`, which needs no values."""

    def general(gs: Any, x: Any, likes: dict[str, Any], reset: Any, carry: Any) -> Tensor:
        shape, dim, reverse = x.shape or (1,), likes["dim"], likes["reverse"]

        def along(tensor: Tensor) -> Tensor:
            lines = views.moveaxis(tensor.reshape((1,) * (len(shape) - tensor.ndim) + tensor.shape), dim, 0)
            return lines[::-1] if reverse else lines

        g = along(zeros(gs[1], shape) if gs[0] is None else gs[0])
        wide = carry_dtype(g.dtype)
        values = [along(x if likes["dtype"] is None else x.astype(likes["dtype"])).astype(wide)] if plain else []
        starts = None if reset is None else along(reset)
        starts = starts if starts is None else views.broadcast_to(starts, (g.shape[0], *starts.shape[1:]))
        if is_resumed := isinstance(carry, Tensor):
            earlier = views.moveaxis(carry, dim, 0)
            is_fresh = (_first(g) & (earlier[2] == 0)) | (False if starts is None else starts)
            starts = joining.concat((creation.ones_like(earlier[:1], dtype=dtypes.bool_), is_fresh))
            values = [joining.concat((earlier[:1], tensor)) for tensor in values]
            g = joining.concat((zeros(earlier[:1]), g))
        if gs[1:] and gs[1] is not None and decide(g.shape[0] > 0):
            g = joining.concat((g[:-1], g[-1:] + views.moveaxis(gs[1], dim, 0)[:1]))

        if plain is None:
            found = cumsum(g, 0, reverse=True, reset=_ends(starts))
        else:
            found = plain(g.astype(wide), values[0], starts)
        if which == "carry":
            return views.moveaxis(_as_carry(found[:1], 0), 0, dim)
        found = found[1:] if is_resumed else found
        return views.moveaxis(found[::-1] if reverse else found, 0, dim).reshape(x.shape)

    if plain is None:
        return lambda gs, likes, reset, carry: general(gs, likes["x"], likes, reset, carry)
    return general


def _first(lines: Tensor) -> Tensor:
    count = lines.shape[0]
    return (creation.arange(count, device=lines.device) == 0).reshape(count, *[1] * (lines.ndim - 1))


def _as_carry(accumulator: Tensor, dim: int) -> Tensor:
    """The index and the offset are counts, and have no gradient."""
    return joining.concat((accumulator, *[zeros(accumulator)] * (CARRY_SIZE - 1)), axis=dim)


def _choosing(which: str) -> Callable[..., Tensor]:
    """Each result is an element of `x`, or the accumulator of the carry, and its cotangent goes there."""

    def derivative(gs: Any, likes: dict[str, Any], out: list[Tensor], carry: Any) -> Tensor:
        x: Like = likes["x"]
        shape = x.shape or (1,)
        dim, indices = likes["dim"] % len(shape), out[1].reshape(shape)
        g = zeros(out[0], shape) if gs[0] is None else gs[0].reshape(shape)
        if carry is False:
            return gathered_back(g, Like.of(g), dim, indices).reshape(x.shape)

        n = shape[dim]
        if gs[2] is not None:
            g = joining.concat((g, _row(gs[2], dim, 0)), axis=dim)
            indices = joining.concat((indices, _row(out[2], dim, 1).astype(dtypes.int64)), axis=dim)
        if carry is not True and not likes["reverse"]:
            indices = indices - _row(carry, dim, 2).astype(dtypes.int64)
        is_own = (indices >= 0) & (indices < n)
        if which == "carry":
            return _as_carry(e.where(is_own, 0, g).sum(dim, keepdims=True), dim)
        if decide(n == 0):
            return zeros(x)
        own = indexing.scatter_add(zeros(g, shape), dim, e.where(is_own, indices, 0), e.where(is_own, g, 0))
        return own.reshape(x.shape)

    return derivative


def _row(carry: Tensor, dim: int, row: int) -> Tensor:
    return carry[views.axis_key(dim, slice(row, row + 1))]


RULES: Rules = {
    **{name: {which: _choosing(which) for which in ("x", "carry")} for name in ("cummin", "cummax")},
    **{
        name: {which: _accumulating(plain, which) for which in ("x", "carry")}
        for name, plain in (("cumsum", None), ("cumprod", _cumprod), ("logcumsumexp", _logcumsumexp))
    },
}
