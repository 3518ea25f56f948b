"""The tensor operations of a decoder, on three backends.

`reference.Kernels` defines the interface in plain torch. `cpu` overrides it with Numba, and `cuda`
with Triton. `backends` picks one for a device, and `checking` compares it with the reference.
"""
