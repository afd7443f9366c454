"""The derivative of `linear_recurrence`, which is the same recurrence in the other direction."""

from tensord.spec.ops import joining
from tensord.spec.ops.elementwise import where
from tensord.spec.ops.groups import positions
from tensord.spec.ops.recurrences import linear_recurrence
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules.common import Rules


def _starts(x: Tensor, dim: int, reverse: bool, reset: Tensor | None) -> Tensor:
    """Return where a segment starts, including the first one."""
    is_first = positions(x, dim) == (x.shape[dim] - 1 if reverse else 0)
    return is_first if reset is None else is_first | reset


def _by_term(g: Tensor, a: Tensor, dim: int, reverse: bool, reset: Tensor | None) -> Tensor:
    dim, back = dim % g.ndim, 1 if reverse else -1
    ends = None if reset is None else joining.roll(_starts(g, dim, reverse, reset), back, axis=dim)
    factors = joining.roll(a, back, axis=dim)
    return linear_recurrence(factors, g.astype(a.dtype), dim, reverse=not reverse, reset=ends)


def _by_factor(g: Tensor, out: Tensor, a: Tensor, dim: int, reverse: bool, reset: Tensor | None) -> Tensor:
    starts = _starts(g, dim % g.ndim, reverse, reset)
    previous = where(starts, 0, joining.roll(out, -1 if reverse else 1, axis=dim))
    return where(starts, 0, _by_term(g, a, dim, reverse, reset)) * previous


RULES: Rules = {"linear_recurrence": {"a": _by_factor, "b": _by_term}}
