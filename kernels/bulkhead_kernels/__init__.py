"""Tensor functions for decoders, each as reference (torch), CPU (Numba) and CUDA (Triton)."""
