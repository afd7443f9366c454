"""Kernels that backends share.

`array_api/` implements every primitive against the Array API standard. `overrides/` replaces those that NumPy and
CuPy can do faster or in less memory, with strides, ufuncs and writes in place.
"""
