"""The CPU backend: NumPy arrays, and Numba kernels on our own threads."""
