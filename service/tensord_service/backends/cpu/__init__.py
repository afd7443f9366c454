"""The CPU backend, which uses NumPy arrays, and runs Numba kernels on a thread pool."""
