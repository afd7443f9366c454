"""The backend of `torch.compile(model, backend="tensord")`.

PyTorch finds it by its entry point. No other part of tensord imports PyTorch.
"""

from tensord.torch._compile import fallbacks as _fallbacks
from tensord.torch._compile.backend import backend

_fallbacks.report_for(backend)

__all__ = ["backend"]
