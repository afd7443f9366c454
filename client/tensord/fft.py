"""The Array API's Fourier transforms."""

from tensord.spec.ops.fft import *  # noqa: F403
from tensord.spec.ops.fft import __all__ as __all__
