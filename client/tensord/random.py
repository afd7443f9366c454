"""Seeded random tensors."""

from tensord.spec.ops.random import integers, normal, permutation, uniform

__all__ = ["integers", "normal", "permutation", "uniform"]
