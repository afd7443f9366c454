"""Kernels that backends share: `array_api/` has one for each primitive, and `overrides/` what NumPy and CuPy do better."""
