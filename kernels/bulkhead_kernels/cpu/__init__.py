"""CPU kernels: native vector code that Numba and LLVM generate for the machine at hand.

Weights are packed in panels. Quantized and 16-bit weights are multiplied as integers, and all other
arithmetic is float32. Each kernel is an instruction, and a list of instructions runs as one native
call on a thread pool.
"""
