"""tensord for PyTorch: a device, and the backend of `torch.compile(model, backend="tensord")`.

PyTorch finds the backend by its entry point. No other part of tensord imports PyTorch.
"""

from tensord.torch._compile import fallbacks as _fallbacks
from tensord.torch._compile.backend import backend
from tensord.torch._device.fallback import local_fallback
from tensord.torch._device.registration import device
from tensord.torch._export.load import load
from tensord.torch._export.save import save

_fallbacks.report_for(backend)

__all__ = ["backend", "device", "load", "local_fallback", "save"]
