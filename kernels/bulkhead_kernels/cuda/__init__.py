"""CUDA kernels in Triton. 16-bit and float32 matrix products are left to cuBLAS."""
