"""The losses that PyTorch does not decompose, or whose decomposition skips a check that its kernel makes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

import tensord as td
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import in_range
from tensord.torch._aten.table import Output, lowers

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)  # the values of `reduction`


def _classes(out: Output, x: Tensor, target: Tensor, weight: Any, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target's class, whether it counts, and its weight. The class dim of `x` has size 1 in each."""
    axis = min(x.ndim - 1, 1)
    if target.dtype not in (td.int64, td.uint8):
        raise InvalidArgumentError(f"the target is {target.dtype}, but must hold class indices as int64")
    target = td.expand_dims(target.astype(td.int64, copy=False), axis) if axis else target.reshape(1)
    counts = target != ignore_index
    target = in_range(td.where(counts, target, 0), x.shape[axis])
    return target, counts, out.widened.cast(counts if weight is None else td.where(counts, weight[target], 0))


@lowers("nll_loss_forward nll_loss2d_forward")
def _nll_loss(out: Output, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> list[Tensor]:
    """Return the loss and the sum of the weights."""
    classes, counts, weights = _classes(out, x, target, weight, ignore_index)
    losses = td.where(counts, -td.take_along_axis(x, classes, axis=min(x.ndim - 1, 1)) * weights, 0)
    total_weight = td.sum(weights)
    if reduction == _NONE and x.ndim > 1:
        return [losses[:, 0], td.zeros_like(total_weight)]
    return [td.sum(losses) / total_weight if reduction == _MEAN else td.sum(losses), total_weight]


@lowers("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    out: Output, grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    classes, counts, weights = _classes(out, x, target, weight, ignore_index)
    grad = grad.reshape(classes.shape if reduction == _NONE else ())
    terms = td.where(counts, -weights * (out.widened.cast(grad) / total if reduction == _MEAN else grad), 0)
    zeros = td.zeros(x.shape, dtype=out.dtype, device=out.device)
    return td.scatter_add(zeros, min(x.ndim - 1, 1), classes, out.cast(terms))


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(1, x.size)


def _per_row(out: Output, grad: Tensor, rows: Tensor, reduction: int) -> Tensor:
    """Return the gradient of each term of a margin loss, which takes the mean over the classes."""
    grad = out.widened.cast(grad).reshape(grad.size, 1) / rows.shape[1]
    return grad / rows.shape[0] if reduction == _MEAN else grad


@lowers("multi_margin_loss_backward")
def _multi_margin_loss_backward(
    out: Output,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    p: Any,
    margin: Any,
    weight: Any = None,
    reduction: int = _MEAN,
) -> Tensor:
    rows = out.widened.cast(_as_rows(x))
    target = in_range(target, rows.shape[1]).reshape(rows.shape[0], 1)
    is_target = td.arange(rows.shape[1], device=out.device) == target
    excess = margin - td.take_along_axis(rows, target) + rows

    slopes = td.where((excess > 0) & ~is_target, 2 * excess if p == 2 else td.ones_like(excess), 0)
    slopes = td.where(is_target, -td.sum(slopes, axis=1, keepdims=True), slopes)
    slopes = slopes if weight is None else slopes * weight[target]
    return (slopes * _per_row(out, grad, rows, reduction)).reshape(x.shape)


@lowers("multilabel_margin_loss_backward")
def _multilabel_margin_loss_backward(
    out: Output, grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    """The labels of a row end at the first negative one. A label that is listed twice counts twice."""
    rows, target = out.widened.cast(_as_rows(x)), _as_rows(target)
    is_listed = td.cumsum(target < 0, 1) == 0
    labels = in_range(td.where(is_listed, target, 0), rows.shape[1])

    excess = 1 - td.take_along_axis(rows, labels)[:, :, None] + rows[:, None]
    violations = out.widened.cast((excess > 0) & is_listed[:, :, None] & (_as_rows(is_target) == 0)[:, None])
    slopes = td.scatter_add(td.sum(violations, axis=1), 1, labels, -td.sum(violations, axis=2))
    return (slopes * _per_row(out, grad, rows, reduction)).reshape(x.shape)


def _binary_cross_entropy(x: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    for name, probabilities in (("input", x), ("target", target)):
        is_valid = ((probabilities >= 0) & (probabilities <= 1)).all()
        aten._assert_async.msg(is_valid, f"all elements of {name} should be between 0 and 1")
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *args, **kwargs)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.binary_cross_entropy.default: _binary_cross_entropy}
