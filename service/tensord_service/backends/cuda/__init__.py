"""The CUDA backend. Scans and fused pointwise ops have kernels here, which NVRTC compiles; CuPy runs the other ops."""
