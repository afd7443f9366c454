"""Kernels that the backends share.

`array_api/` has one kernel for each primitive, written against the Array API standard. `overrides/` runs those kernels
on NumPy and CuPy, and replaces the ones that strides, ufuncs or in-place writes make faster or smaller.
"""
