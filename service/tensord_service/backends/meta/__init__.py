"""The Meta backend, whose tensors have a layout and a size in bytes but no data.

It is not a device that a caller can choose. Dry runs and `explain` use it.
"""
