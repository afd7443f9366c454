"""Derivative rules for the five scans, with `reverse`, segments and carries.

The rules for sums and products handle only a basic case: a forward scan along dim 0, with no carry.
`_accumulating_rule` reduces every scan to that case. The incoming carry's accumulator becomes one more element at the
front, and the outgoing carry's gradient is added to that of the last element.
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
from tensord_service.autograd.rules.common import Rules, TensorInfo, zeros
from tensord_service.autograd.rules.manipulation import gather_backward

# Returns the basic case's gradient, given the result's gradient, the operand, and the segment starts, if there are any.
# It scans again in double precision, since the op's result may have underflowed or lost the digits that matter here.
BasicRule = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _segment_ends(starts: Tensor | None) -> Tensor | None:
    return None if starts is None else joining.roll(starts, -1, axis=0)


def _masked_fill(mask: Tensor | None, value: float, x: Tensor) -> Tensor:
    return x if mask is None else e.where(mask, value, x)


def _solve_recurrence(a: Tensor, b: Tensor, ends: Tensor | None) -> Tensor:
    """Solve `s[i] = b[i] + a[i] * s[i + 1]` for `s`, with `s[i] = b[i]` at the end of each segment.

    Neighbours are joined in pairs, which halves the problem. The work is therefore linear, and the number of ops is
    logarithmic. It uses no division, so derivatives of every order are exact at zeros.
    """
    n = b.shape[0]
    if is_symbolic(n):
        return _symbolic_recurrence(a, b)
    if n < 2:
        return b
    if n % 2:
        rest = _solve_recurrence(a[1:], b[1:], None if ends is None else ends[1:])
        first = b[:1] + _masked_fill(None if ends is None else ends[:1], 0, a[:1] * rest[:1])
        return joining.concat((first, rest))
    even, odd = (None, None) if ends is None else (ends[::2], ends[1::2])
    pair_ends = None if even is None else even | odd
    evens = _solve_recurrence(a[::2] * a[1::2], b[::2] + _masked_fill(even, 0, a[::2] * b[1::2]), pair_ends)
    odds = b[1:-1:2] + _masked_fill(None if odd is None else odd[:-1], 0, a[1:-1:2] * evens[1:])
    return joining.stack((evens, joining.concat((odds, b[-1:]))), axis=1).reshape(b.shape)


def _symbolic_recurrence(a: Tensor, b: Tensor) -> Tensor:
    """Return a meta tensor with the solution's shape, using about as much memory as solving would.

    A symbolic length cannot be halved down to 1, and a tensor that has one has no values to compute.
    """
    levels = joining.stack((a, b, b))
    return (levels * levels).sum(0)


def _cumprod(g: Tensor, x: Tensor, starts: Tensor | None) -> Tensor:
    before = _masked_fill(starts, 1, joining.concat((creation.ones_like(x[:1]), cumprod(x, 0, reset=starts)[:-1])))
    after = _solve_recurrence(joining.roll(x, -1, axis=0), g, _segment_ends(starts))
    return before * e.where((before != 0) | e.isfinite(after), after, 0)  # after a zero, an overflow is ignored


def _logcumsumexp(g: Tensor, x: Tensor, starts: Tensor | None) -> Tensor:
    out = logcumsumexp(x, 0, reset=starts)
    total, ends = e.where(out == -math.inf, 0, out), _segment_ends(starts)  # an empty sum has no gradient
    decay = joining.concat((e.where(total[1:] == math.inf, -math.inf, out[:-1] - total[1:]), zeros(out[:1])))
    return e.exp(x - total) * _solve_recurrence(e.exp(_masked_fill(ends, 0, decay)), g, ends)


def _accumulating_rule(basic_rule: BasicRule | None, argument: str) -> Callable[..., Tensor]:
    """Build the derivative of a sum or product scan with respect to `x` or `carry`.

    `basic_rule` is None for `cumsum`, whose gradient does not depend on the operand's values.
    """

    def general(gs: Any, x: Any, likes: dict[str, Any], reset: Any, carry: Any) -> Tensor:
        shape, dim, reverse = x.shape or (1,), likes["dim"], likes["reverse"]

        def to_basic_case(tensor: Tensor) -> Tensor:
            moved = views.moveaxis(tensor.reshape((1,) * (len(shape) - tensor.ndim) + tensor.shape), dim, 0)
            return moved[::-1] if reverse else moved

        g = to_basic_case(zeros(gs[1], shape) if gs[0] is None else gs[0])
        wide = carry_dtype(g.dtype)
        values = []
        if basic_rule:
            values = [to_basic_case(x if likes["dtype"] is None else x.astype(likes["dtype"])).astype(wide)]
        starts = None if reset is None else to_basic_case(reset)
        starts = starts if starts is None else views.broadcast_to(starts, (g.shape[0], *starts.shape[1:]))
        if is_resumed := isinstance(carry, Tensor):
            carry_rows = views.moveaxis(carry, dim, 0)
            is_fresh = (_is_first(g) & (carry_rows[2] == 0)) | (False if starts is None else starts)
            starts = joining.concat((creation.ones_like(carry_rows[:1], dtype=dtypes.bool_), is_fresh))
            values = [joining.concat((carry_rows[:1], tensor)) for tensor in values]
            g = joining.concat((zeros(carry_rows[:1]), g))
        if gs[1:] and gs[1] is not None and decide(g.shape[0] > 0):
            g = joining.concat((g[:-1], g[-1:] + views.moveaxis(gs[1], dim, 0)[:1]))

        if basic_rule is None:
            gradient = cumsum(g, 0, reverse=True, reset=_segment_ends(starts))
        else:
            gradient = basic_rule(g.astype(wide), values[0], starts)
        if argument == "carry":
            return views.moveaxis(_as_carry(gradient[:1], 0), 0, dim)
        gradient = gradient[1:] if is_resumed else gradient
        return views.moveaxis(gradient[::-1] if reverse else gradient, 0, dim).reshape(x.shape)

    if basic_rule is None:
        return lambda gs, likes, reset, carry: general(gs, likes["x"], likes, reset, carry)
    return general


def _is_first(x: Tensor) -> Tensor:
    count = x.shape[0]
    return (creation.arange(count, device=x.device) == 0).reshape(count, *[1] * (x.ndim - 1))


def _as_carry(accumulator: Tensor, dim: int) -> Tensor:
    """Pad an accumulator's gradient to a whole carry. The carry's index and offset are counts, and have no gradient."""
    return joining.concat((accumulator, *[zeros(accumulator)] * (CARRY_SIZE - 1)), axis=dim)


def _selecting_rule(argument: str) -> Callable[..., Tensor]:
    """Build the derivative of `cummin` or `cummax` with respect to `x` or `carry`.

    Each result is either an element of `x` or the carry's accumulator, which then receives that result's gradient.
    """

    def derivative(gs: Any, likes: dict[str, Any], out: list[Tensor], carry: Any) -> Tensor:
        x: TensorInfo = likes["x"]
        shape = x.shape or (1,)
        dim, indices = likes["dim"] % len(shape), out[1].reshape(shape)
        g = zeros(out[0], shape) if gs[0] is None else gs[0].reshape(shape)
        if carry is False:
            return gather_backward(g, TensorInfo.of(g), dim, indices).reshape(x.shape)

        n = shape[dim]
        if gs[2] is not None:
            g = joining.concat((g, _row(gs[2], dim, 0)), axis=dim)
            indices = joining.concat((indices, _row(out[2], dim, 1).astype(dtypes.int64)), axis=dim)
        if carry is not True and not likes["reverse"]:
            indices = indices - _row(carry, dim, 2).astype(dtypes.int64)
        is_from_x = (indices >= 0) & (indices < n)
        if argument == "carry":
            return _as_carry(e.where(is_from_x, 0, g).sum(dim, keepdims=True), dim)
        if decide(n == 0):
            return zeros(x)
        gradient = indexing.scatter_add(zeros(g, shape), dim, e.where(is_from_x, indices, 0), e.where(is_from_x, g, 0))
        return gradient.reshape(x.shape)

    return derivative


def _row(carry: Tensor, dim: int, row: int) -> Tensor:
    return carry[views.axis_key(dim, slice(row, row + 1))]


RULES: Rules = {
    **{name: {argument: _selecting_rule(argument) for argument in ("x", "carry")} for name in ("cummin", "cummax")},
    **{
        name: {argument: _accumulating_rule(basic_rule, argument) for argument in ("x", "carry")}
        for name, basic_rule in (("cumsum", None), ("cumprod", _cumprod), ("logcumsumexp", _logcumsumexp))
    },
}
