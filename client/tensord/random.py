"""Seeded random tensors."""

from tensord.spec.ops.random import *  # noqa: F403
from tensord.spec.ops.random import __all__ as __all__
