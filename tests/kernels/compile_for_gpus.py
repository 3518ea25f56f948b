"""Compiles each Triton launch that the backend makes, for GPUs that need not be present.

A program of its own, because the tests' process has the interpreter switched on.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from bulkhead_kernels.cuda.kernels import CudaKernels
from bulkhead_kernels.operands import Attention, Norm, Paging, Span

SHARED_MEMORY = 99 * 1024  # the least among sm_80 and later


def compile_launch(kernel, *arguments, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    given = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = keywords | {name: None for name, value in given.items() if value is None}
    signature = {
        name: "constexpr" if name in constants else mangle_type(given[name])
        for name in kernel.arg_names
    }
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target, options)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY
    print(kernel.__name__)


JITFunction.run = compile_launch
kernels = CudaKernels(torch.device("cpu"), torch.bfloat16)
shape = Attention(32, 8, 128, 0.1, window=100, softcap=30.0)
cache = kernels.new_cache(4, shape)
norm = Norm(kernels.place(torch.ones(128)), 1e-5)
for tokens in (1, 40):
    paging = Paging.of([Span(0, tokens, [0, 1, 2])], kernels.block_size, kernels.device)
    qkv = kernels.place(torch.ones(tokens, 48 * 128))
    kernels.rotary_write(qkv, torch.ones(tokens, 128), (norm, norm), shape, cache, paging)
    kernels.attention(qkv, shape, cache, paging)
    kernels.linear(qkv, kernels.pack(torch.ones(64, 48 * 128), torch.ones(64), int8=True))
kernels.rms_norm(qkv[:, :128], norm)
kernels.silu_mul(qkv)
kernels.sample(torch.ones(2, 128256), torch.ones(2, 5))
