"""The CUDA backend: our own kernels, compiled by NVRTC and run through CuPy."""
