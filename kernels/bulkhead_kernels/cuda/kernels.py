"""The CUDA backend, which chooses grids and tile sizes and launches the Triton kernels."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from bulkhead_kernels.cuda import attention, linear, rowwise, sampling
from bulkhead_kernels.cuda.graphs import capture
from bulkhead_kernels.operands import Attention, Cache, Matrix, Norm, Paging
from bulkhead_kernels.reference import Capture, Kernels

_MAX_SPLITS = 32
_BUSY_PROGRAMS = 512  # enough to occupy the largest devices
_TILE_BYTES = 16 << 10  # of the keys that attention reads at once
_CANDIDATES = 16384  # for each row, the tokens that sampling can set aside for top-k and top-p


class CudaKernels(Kernels):
    asynchronous = True

    def __init__(self, device: torch.device, dtype: torch.dtype, generation: int = 8) -> None:
        """`generation` is the major part of the card's compute capability."""
        super().__init__(device, dtype)
        # Without tensor cores, a large tile spills from the registers. That is slow, and the
        # driver sets aside spill space for every thread of the card, outside the allocator's cap.
        self._has_tensor_cores = generation >= 8 and dtype != torch.float32

    def graph_pool(self) -> Capture:
        return partial(capture, pool=torch.cuda.graph_pool_handle())

    def new_caches(self, blocks: int, shapes: Sequence[Attention]) -> list[Cache]:
        """Makes one allocation, because the allocator would round each of many up by megabytes."""
        sizes = [(2, blocks, shape.kv_heads, self.block_size, shape.head_dim) for shape in shapes]
        counts = [math.prod(size) for size in sizes]
        parts = torch.zeros(sum(counts), dtype=self.cache_dtype, device=self.device).split(counts)
        return [Cache(*part.view(size)) for part, size in zip(parts, sizes, strict=False)]

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        if matrix.scales is None:
            return super().linear(x, matrix, add_to)
        out = x.new_empty(len(x), matrix.outputs) if add_to is None else add_to
        rows, columns, depth = (16, 32, 128) if len(x) <= 32 else (64, 128, 32)
        if not self._has_tensor_cores:
            rows, columns, depth = (16, 32, 32) if len(x) <= 32 else (32, 64, 16)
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
        decoding, prefilling = paging.most_counts
        dim, group = shape.head_dim, shape.heads // shape.kv_heads
        padded_dim = max(16, next_power_of_2(dim))
        # Wider heads get smaller tiles, to fit in the 99 KiB of shared memory of consumer cards.
        tile = min(64, max(16, _TILE_BYTES // (padded_dim * qkv.element_size())))
        tile = tile if self._has_tensor_cores else 16
        sizes = {"HEADS": shape.heads, "DIM": dim, "PADDED_DIM": padded_dim}
        out = qkv.new_empty(len(qkv), shape.heads * dim)

        def attend(grid: tuple[int, ...], rows: int, into: Tensor, totals: Tensor | None) -> None:
            attention.attend[grid](
                *(qkv, cache.keys, cache.values, into, totals),
                *(paging.query_starts, paging.context_lens, paging.block_tables, paging.counts),
                *(qkv.stride(0), paging.block_tables.stride(0), shape.scale),
                **sizes,
                KV_HEADS=shape.kv_heads,
                WINDOW=shape.window,
                SOFTCAP=shape.softcap,
                BLOCK=self.block_size,
                ROWS=rows,
                COLUMNS=tile,
                MAX_SPLITS=_MAX_SPLITS,
                num_warps=4 if self._has_tensor_cores or padded_dim < 256 else 8,
                num_stages=2 if padded_dim * qkv.element_size() * tile <= _TILE_BYTES else 1,
            )

        if decoding:
            busy = min(decoding * _MAX_SPLITS, cdiv(_BUSY_PROGRAMS, shape.kv_heads))
            programs = max(decoding, busy)
            log_totals = qkv.new_empty(programs, shape.heads, dtype=torch.float32)
            parts = log_totals.new_empty(programs, shape.heads, dim)
            attend((programs, shape.kv_heads, cdiv(group, 16)), 16, parts, log_totals)
            attention.merge[decoding, shape.heads](
                parts, log_totals, out, paging.counts, programs, **sizes, MAX_SPLITS=_MAX_SPLITS
            )
        if prefilling:
            attend((len(qkv) * group // tile + prefilling, shape.kv_heads), tile, out, None)
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = logits.new_empty(len(logits), dtype=torch.int64)
        candidates = logits.new_empty(len(logits), _CANDIDATES)
        sampling.sample[(len(logits),)](
            *(logits, settings.contiguous(), candidates, out, logits.stride(0)),
            COUNT=logits.shape[1],
            CAPACITY=_CANDIDATES,
            TILE=4096,
            num_warps=8,
        )
        return out
