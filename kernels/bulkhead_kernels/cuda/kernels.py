"""The Triton kernels behind the common interface: grids and tile sizes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from bulkhead_kernels.cuda import attention, linear, rowwise, sampling
from bulkhead_kernels.operands import Attention, Cache, Matrix, Norm, Paging
from bulkhead_kernels.reference import Kernels

_MAX_SPLITS = 32
_BUSY_PROGRAMS = 512  # enough to occupy the largest devices


class CudaKernels(Kernels):
    records = True

    def record(self, steps: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
        """As CUDA graphs that share one pool of memory, so only one may run at a time."""
        pool = torch.cuda.graph_pool_handle()
        replays: list[Callable[[], None]] = []
        for step in steps:
            step()  # compiles its kernels, which cannot happen inside a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                step()
            replays.append(graph.replay)
        return replays

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        if matrix.scales is None:
            return super().linear(x, matrix, add_to)
        out = x.new_empty(len(x), matrix.outputs) if add_to is None else add_to
        rows, columns, depth = (16, 32, 128) if len(x) <= 32 else (64, 128, 32)
        linear.linear_int8[cdiv(len(x), rows), cdiv(matrix.outputs, columns)](
            *(x, matrix.data, matrix.scales, matrix.bias, out, len(x), x.stride(0), out.stride(0)),
            OUTPUTS=matrix.outputs,
            INPUTS=matrix.inputs,
            ACCUMULATE=add_to is not None,
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=depth,
        )
        return out

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out, width = x.new_empty(x.shape), x.shape[1]
        rowwise.rms_norm[(len(x),)](
            x, norm.weight, out, x.stride(0), norm.eps, WIDTH=width, PADDED=next_power_of_2(width)
        )
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), width)
        rowwise.silu_mul[len(out), cdiv(width, 1024)](
            gate_up, out, gate_up.stride(0), WIDTH=width, TILE=1024
        )
        return out

    def rotary_write(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        qk_norms: tuple[Norm, Norm] | None,
        shape: Attention,
        cache: Cache,
        paging: Paging,
    ) -> None:
        weights = (None, None) if qk_norms is None else (qk_norms[0].weight, qk_norms[1].weight)
        rowwise.rotary_write[len(qkv), shape.heads + shape.kv_heads](
            *(qkv, cos_sin, *weights, cache.keys, cache.values, paging.slots, qkv.stride(0)),
            0.0 if qk_norms is None else qk_norms[0].eps,
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=shape.head_dim,
            PADDED_HALF=next_power_of_2(shape.head_dim // 2),
            BLOCK=self.block_size,
            num_warps=1,
        )

    def attention(self, qkv: Tensor, shape: Attention, cache: Cache, paging: Paging) -> Tensor:
        sequences, dim = len(paging.context_lens), shape.head_dim
        padded_dim = max(16, next_power_of_2(dim))
        wide = padded_dim * qkv.element_size() > 256  # smaller tiles, to fit in shared memory
        out = qkv.new_empty(len(qkv), shape.heads * dim)
        rows, splits, parts, log_totals = 32 if wide else 64, 1, out, None
        if paging.longest_query == 1:
            rows, splits = 16, min(_MAX_SPLITS, cdiv(_BUSY_PROGRAMS, sequences * shape.kv_heads))
            log_totals = qkv.new_empty(len(qkv) * shape.heads, splits, dtype=torch.float32)
            parts = log_totals.new_empty(*log_totals.shape, dim)
        tiles = cdiv(paging.longest_query * shape.heads // shape.kv_heads, rows)
        attention.attend[tiles * splits, sequences, shape.kv_heads](
            *(qkv, cache.keys, cache.values, parts, log_totals),
            *(paging.query_starts, paging.context_lens, paging.block_tables),
            *(qkv.stride(0), paging.block_tables.stride(0), splits, shape.scale),
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=dim,
            PADDED_DIM=padded_dim,
            WINDOW=shape.window,
            SOFTCAP=shape.softcap,
            BLOCK=self.block_size,
            ROWS=rows,
            COLUMNS=32 if wide else 64,
            num_stages=2,
        )
        if log_totals is not None:
            attention.merge[(len(log_totals),)](
                *(parts, log_totals, out, splits),
                DIM=dim,
                PADDED_DIM=padded_dim,
                MAX_SPLITS=_MAX_SPLITS,
            )
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = logits.new_empty(len(logits), dtype=torch.int64)
        sampling.sample[(len(logits),)](
            *(logits, settings.contiguous(), logits.new_empty(logits.shape), out, logits.stride(0)),
            COUNT=logits.shape[1],
            TILE=4096,
            num_warps=8,
        )
        return out
