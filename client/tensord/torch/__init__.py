"""`torch.compile(model, backend="tensord")`. PyTorch finds it by its entry point; nothing else here imports PyTorch."""

from tensord.torch import _fallbacks
from tensord.torch._backend import backend

_fallbacks.report_for(backend)

__all__ = ["backend"]
