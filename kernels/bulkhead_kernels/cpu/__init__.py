"""CPU kernels: native vector code that Numba and LLVM generate for the machine at hand.

Weights stay in their stored type, packed in panels. Quantized weights are multiplied in integers,
and all other arithmetic is float32. Each kernel is an instruction, and a list of instructions runs
as one native call on a thread pool.
"""
