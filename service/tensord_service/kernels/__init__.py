"""Kernels that the backends share.

`array_api/` has kernels for the primitives, written against the Array API standard. `overrides/` runs those kernels on
NumPy and CuPy, and replaces the ones that strides, ufuncs or in-place writes make faster or smaller. It also has the
only kernels of `to_device`, `linspace` and the random ops.
"""
