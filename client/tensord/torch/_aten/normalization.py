"""Layer, RMS, group, batch and weight normalization, and their backward passes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tensord as td
from tensord.spec import dtypes
from tensord.spec.ops import layers
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output, lowers

aten = torch.ops.aten


def _wanted(grads: Sequence[Tensor], output_mask: Sequence[bool]) -> list[Tensor | None]:
    return [grad if is_wanted else None for grad, is_wanted in zip(grads, output_mask, strict=False)]


def _last_axes(x: Tensor, shape: Sequence[int]) -> dict[str, Any]:
    first = x.ndim - len(shape)
    return {"axis": tuple(range(first, x.ndim)), "shared_axis": tuple(range(first))}


@lowers("native_layer_norm")
def _layer_norm(out: Output, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    result, mean, variance = layers.normalize(x, weight, bias, axis=_last_axes(x, shape)["axis"], eps=eps)
    return [result, td.zeros_like(mean) if 0 in shape else mean, td.rsqrt(variance + eps)]


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    out: Output, grad: Tensor, x: Tensor, shape: Any, mean: Tensor, rstd: Tensor, weight: Any, bias: Any, mask: Any
) -> list[Tensor | None]:
    return _wanted(layers.normalize_backward(grad, x, mean, rstd, weight, **_last_axes(x, shape)), mask)


@lowers("_fused_rms_norm")
def _rms_norm(out: Output, x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> list[Tensor]:
    eps = float(td.finfo(dtypes.compute_dtype(x.dtype)).eps) if eps is None else eps
    result, _, squares = layers.normalize(x, weight, axis=_last_axes(x, shape)["axis"], eps=eps, centered=False)
    return [result, td.rsqrt(squares + eps)]


@lowers("_fused_rms_norm_backward")
def _rms_norm_backward(
    out: Output, grad: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Any, mask: Any
) -> list[Tensor | None]:
    return _wanted(layers.normalize_backward(grad, x, None, rstd, weight, **_last_axes(x, shape)), mask)


def _by_group(parameter: Tensor | None, groups: int) -> Tensor | None:
    return None if parameter is None else parameter.reshape(groups, parameter.size // groups, 1)


@lowers("native_group_norm")
def _group_norm(
    out: Output, x: Tensor, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: float
) -> list[Tensor]:
    operands = x.reshape(batch, groups, channels // groups, size), _by_group(weight, groups), _by_group(bias, groups)
    result, mean, variance = layers.normalize(*operands, axis=(2, 3), eps=eps)
    return [result.reshape(x.shape), mean.reshape(batch, groups), td.rsqrt(variance + eps).reshape(batch, groups)]


@lowers("native_group_norm_backward")
def _group_norm_backward(
    out: Output, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *sizes_and_mask: Any
) -> list[Tensor | None]:
    batch, channels, size, groups, mask = sizes_and_mask
    shape = batch, groups, channels // groups, size
    statistics = mean.reshape(batch, groups, 1, 1), rstd.reshape(batch, groups, 1, 1)
    grads = layers.normalize_backward(
        grad.reshape(shape), x.reshape(shape), *statistics, _by_group(weight, groups), axis=(2, 3), shared_axis=(0, 3)
    )
    return _wanted([grads.x.reshape(x.shape), grads.weight.reshape(channels), grads.bias.reshape(channels)], mask)


def _by_channel(parameter: Any, x: Tensor) -> Any:
    return None if parameter is None else parameter[:, *[None] * (x.ndim - 2)]


def _batch_axes(x: Tensor) -> tuple[int, ...]:
    return 0, *range(2, x.ndim)


def _batch_statistics(x: Tensor, weight: Any, bias: Any, eps: float) -> list[Tensor]:
    """Return `x` normalized by the statistics of the batch, and each channel's mean, `rstd` and variance."""
    result, *moments = layers.normalize(x, _by_channel(weight, x), _by_channel(bias, x), axis=_batch_axes(x), eps=eps)
    mean, variance = (moment.reshape(x.shape[1]) for moment in moments)
    return [result, mean, td.rsqrt(variance + eps), variance]


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_without_running_statistics(
    out: Output, x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Tensor]:
    return _batch_statistics(x, weight, bias, eps)[:3]


@lowers("_native_batch_norm_legit_functional")
def _batch_norm_functional(
    out: Output, x: Tensor, weight: Any, bias: Any, old_mean: Tensor, old_variance: Tensor, training: bool, *rest: Any
) -> list[Tensor]:
    momentum, eps = rest
    if not training:
        wide = out.widened
        scale = td.rsqrt(wide.cast(old_variance) + eps)
        result = (x - _by_channel(wide.cast(old_mean), x)) * _by_channel(scale if weight is None else scale * weight, x)
        result = result if bias is None else result + _by_channel(bias, x)
        return [result, old_mean[:0], old_mean[:0], old_mean, old_variance]

    *results, variance = _batch_statistics(x, weight, bias, eps)
    count = td.full((), math.prod([x.shape[axis] for axis in _batch_axes(x)]), dtype=variance.dtype, device=out.device)
    pairs = (old_mean, results[1]), (old_variance, variance * count / (count - 1))
    return [*results, *[momentum * new + (1 - momentum) * old.astype(new.dtype) for old, new in pairs]]


@lowers("native_batch_norm_backward")
def _batch_norm_backward(
    out: Output, grad: Tensor, x: Tensor, weight: Any, running_mean: Any, running_variance: Any, *rest: Any
) -> list[Tensor | None]:
    mean, rstd, training, eps, mask = rest
    if not training:
        mean, rstd = running_mean, td.rsqrt(running_variance.astype(dtypes.compute_dtype(x.dtype)) + eps)
    mean, rstd, weight = (_by_channel(parameter, x) for parameter in (mean, rstd, weight))
    grads = layers.normalize_backward(grad, x, mean, rstd, weight, axis=_batch_axes(x), shared_axis=_batch_axes(x))
    if not training:  # The statistics do not depend on `x`.
        grads = grads._replace(x=grad * (rstd if weight is None else rstd * weight))
    return _wanted(grads, mask)


@lowers("_weight_norm_interface_backward")
def _weight_norm_backward(out: Output, grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> list[Tensor]:
    grad, v, g, norms = map(out.widened.cast, (grad, v, g, norms))
    g_grad = td.sum(grad * v, axis=tuple([axis for axis in range(v.ndim) if axis != dim]), keepdims=True) / norms
    return [g / norms * (grad - v * (g_grad / norms)), g_grad]


def _batch_norm_in_inference(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    """Compute a batch norm as one scale and one shift, which depend only on weights and so are computed once."""
    wide, shape = torch.promote_types(x.dtype, torch.float32), (-1, *[1] * (x.ndim - 2))
    scale = torch.rsqrt(variance.to(wide) + eps)
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return (x * scale.reshape(shape) + shift.reshape(shape)).to(x.dtype), mean.new_empty(0), mean.new_empty(0)


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    """Compute a batch norm, and in training update the running statistics in place."""
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if not training:
        return _batch_norm_in_inference(x, weight, bias, mean, variance, momentum, eps)

    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, True, momentum, eps
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


def _with_reserve(training: bool, x: Any, *operands_and_settings: Any) -> Any:
    """Compute the newer form of batch norm, which also returns a buffer that only cuDNN uses."""
    *operands, momentum, eps = operands_and_settings
    return *_batch_norm(x, *operands, training, momentum, eps), x.new_empty(0, dtype=torch.uint8)  # type: ignore[call-arg]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm_in_inference,
    aten._batch_norm_with_update.default: lambda *args: _with_reserve(True, *args),
    aten._batch_norm_no_update.default: lambda *args: _with_reserve(False, *args),
    aten.batch_norm_backward.default: lambda *args: aten.native_batch_norm_backward(*args[:-1]),
}
