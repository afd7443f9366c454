"""`torch.autocast` for the device. It casts the operands of the same ops as on the CPU, to the same dtypes."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensord.torch._aten.table import find_overload
from tensord.torch._device.targets import DEVICE_TYPE, is_on_device

_KEY = "AutocastPrivateUse1"
_KEY_SET = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

# PyTorch tells which ops the CPU casts, but not to what. All that are not listed here run in float32.
_IN_LOWER_PRECISION = {
    "_addmm_activation", "_convolution", "_native_multi_head_attention", "addbmm", "addmm", "baddbmm", "bmm", "conv1d",
    "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linalg_vecdot",
    "linear", "matmul", "mkldnn_rnn_layer", "mm", "prelu", "scaled_dot_product_attention", "_thnn_fused_lstm_cell",
}  # fmt: skip
_IN_WIDEST_DTYPE = {"cat", "index_copy", "stack"}
_LSTM_CELL = "aten::_thnn_fused_lstm_cell"  # The device uses it where the CPU uses `mkldnn_rnn_layer`.


class _WeightCache(threading.local):
    """The casts of the outermost `autocast` block, each with its weight, which keeps the id in its key unique."""

    def __init__(self) -> None:
        self.casts: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}


_cache = _WeightCache()


def register(library: torch.library.Library, fallbacks: torch.library.Library) -> None:
    fallbacks.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in (*torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU"), _LSTM_CELL):
        if name.startswith("aten::"):
            op = find_overload(name)
            library.impl(op, functools.partial(_call_with_casts, op), _KEY)

    # PyTorch's own cache cannot be reached from Python, and nothing else tells when the outermost block ends.
    clear_builtin_cache = torch.clear_autocast_cache

    @functools.wraps(clear_builtin_cache)
    def clear_autocast_cache() -> None:
        _cache.casts.clear()
        clear_builtin_cache()

    torch.clear_autocast_cache = clear_autocast_cache


def _call_with_casts(op: Any, *args: Any, **kwargs: Any) -> Any:
    cast: Callable[[Any], Any] = functools.partial(_cast, torch.float32)
    if op._opname in _IN_LOWER_PRECISION:
        cast = functools.partial(_cast_with_cache, torch.get_autocast_dtype(DEVICE_TYPE))
    elif op._opname in _IN_WIDEST_DTYPE and not _has_float32(args):
        cast = functools.partial(_cast, torch.get_autocast_dtype(DEVICE_TYPE))
    with torch._C._ExcludeDispatchKeyGuard(_KEY_SET):
        return op(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


def _is_eligible(x: Any) -> bool:
    return is_on_device(x) and x.is_floating_point() and x.dtype != torch.float64


def _has_float32(args: Sequence[Any]) -> bool:
    return any(_has_float32(x) if type(x) is list else _is_eligible(x) and x.dtype == torch.float32 for x in args)


def _cast(dtype: torch.dtype, x: Any) -> Any:
    if type(x) is list:
        return [_cast(dtype, item) for item in x]
    return x.to(dtype) if _is_eligible(x) else x


def _cast_with_cache(dtype: torch.dtype, x: Any) -> Any:
    is_weight = _is_eligible(x) and x.dtype == torch.float32 and x.requires_grad and x.is_leaf and not x._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled() or x.is_inference():
        return _cast(dtype, x)
    key = id(x), dtype, torch.is_grad_enabled()
    if key not in _cache.casts:
        _cache.casts[key] = x, x.to(dtype)
    return _cache.casts[key][1]
