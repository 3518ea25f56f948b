"""The kernels in plain torch. They define the interface and the right answers."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from bulkhead_kernels.operands import Attention, Cache, Layer, Matrix, Norm, Paging

if TYPE_CHECKING:
    from bulkhead_kernels.cpu.tracing import Trace

Decoder = Callable[[Tensor, Tensor, Paging], Tensor]
"""Runs all layers: (hidden [tokens, width], cos_sin [tokens, head_dim], paging) to hidden."""


class Kernels:
    """Activations are [tokens, width] in `activation_dtype`, and their rows may be strided."""

    block_size = 16
    records = False
    """Whether a step that has been through `record` runs faster."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.cache_dtype = dtype
        self.activation_dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, int8: bool = False) -> Matrix:
        """Copies `weight` [outputs, inputs] into the layout that `linear` reads."""
        data, scales = quantize(weight.to(self.device)) if int8 else (self.place(weight), None)
        return Matrix(data, None if bias is None else self.place(bias), scales, *weight.shape)

    def place(self, tensor: Tensor) -> Tensor:
        """A copy of `tensor` on the device, in the type of the activations."""
        return tensor.to(self.device, self.activation_dtype, copy=True).contiguous()

    def new_cache(self, blocks: int, shape: Attention) -> Cache:
        size = (blocks, shape.kv_heads, self.block_size, shape.head_dim)
        keys = torch.zeros(size, dtype=self.cache_dtype, device=self.device)
        return Cache(keys, torch.zeros_like(keys))

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        """Rows of the weight, so that tied embeddings are stored once."""
        rows = matrix.data[ids]
        if matrix.scales is not None:
            rows = rows * matrix.scales[ids, None]
        return rows.to(self.activation_dtype)

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, added in place to `add_to` if that is given."""
        weight = matrix.data
        if matrix.scales is not None:
            weight = (weight * matrix.scales[:, None]).to(x.dtype)
        if add_to is None:
            return F.linear(x, weight, matrix.bias)
        add_to.addmm_(x, weight.T)
        return add_to if matrix.bias is None else add_to.add_(matrix.bias)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotary_write(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        qk_norms: tuple[Norm, Norm] | None,
        shape: Attention,
        cache: Cache,
        paging: Paging,
    ) -> None:
        """Norms and rotates queries and keys in place, and writes keys and values to the cache.

        `cos_sin` is float32 [tokens, head_dim]: each row's cosines, then its sines.
        """
        query, key, value = qkv.unflatten(1, (-1, shape.head_dim)).split(
            [shape.heads, shape.kv_heads, shape.kv_heads], dim=1
        )
        for index, heads in enumerate((query, key)):
            if qk_norms is not None:
                heads.copy_(self.rms_norm(heads, qk_norms[index]))
            if cos_sin is not None:
                cos, sin = cos_sin[:, None].chunk(2, dim=-1)
                low, high = heads.chunk(2, dim=-1)
                heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        real = paging.slots >= 0
        blocks = paging.slots[real] // self.block_size
        offsets = paging.slots[real] % self.block_size
        cache.keys[blocks, :, offsets] = key[real].to(self.cache_dtype)
        cache.values[blocks, :, offsets] = value[real].to(self.cache_dtype)

    def attention(self, qkv: Tensor, shape: Attention, cache: Cache, paging: Paging) -> Tensor:
        """Causal attention of the queries that lead each row of `qkv` over the cache."""
        queries = qkv[:, : shape.heads * shape.head_dim].unflatten(1, (shape.heads, -1))
        out = torch.zeros_like(queries)
        starts = paging.query_starts.tolist()
        for index, length in enumerate(paging.context_lens.tolist()):
            rows = slice(starts[index], starts[index + 1])
            keys, values = (  # [heads, length, head_dim]
                pages[paging.block_tables[index]]
                .transpose(0, 1)
                .flatten(1, 2)[:, :length]
                .repeat_interleave(shape.heads // shape.kv_heads, dim=0)
                .float()
                for pages in (cache.keys, cache.values)
            )
            scores = torch.einsum("qhd,hkd->hqk", queries[rows].float(), keys) * shape.scale
            if shape.softcap:
                scores = torch.tanh(scores / shape.softcap) * shape.softcap
            distance = paging.positions[rows, None] - torch.arange(length, device=self.device)
            hidden = (distance < 0) | (distance >= (shape.window or length))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[rows] = torch.einsum("hqk,hkd->qhd", weights, values).to(out.dtype)
        return out.flatten(1)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One token id per row of float32 `logits`; -1 where a row has NaN or no finite peak.

        A row of `settings` is float32 (temperature, top_k, top_p, min_p, noise). Temperature 0
        is greedy, top_k 0 is off, and noise in [0, 1) picks a point of the cumulative weights.
        """
        temperature, top_k, top_p, min_p, noise = settings.T[..., None]
        peak, best = logits.max(dim=-1, keepdim=True)
        weights = ((logits - peak) / temperature.clamp(min=1e-6)).exp().double()
        ranked = weights.sort(dim=-1, descending=True).values
        last = logits.shape[1] - 1
        k_floor = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
        mass = (ranked * (ranked >= k_floor)).cumsum(-1)
        p_floor = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True))
        total = (weights * (weights >= p_floor.maximum(min_p))).cumsum(-1)
        drawn = (total <= noise * total[:, -1:]).sum(-1, keepdim=True)
        return torch.where(peak.isfinite(), torch.where(temperature > 0, drawn, best), -1)[:, 0]

    def layer(
        self, hidden: Tensor, cos_sin: Tensor, layer: Layer, cache: Cache, paging: Paging
    ) -> None:
        """Applies one decoder layer to `hidden` in place."""
        qkv = self.linear(self.rms_norm(hidden, layer.attention_norm), layer.qkv)
        self.rotary_write(qkv, cos_sin, layer.qk_norms, layer.attention, cache, paging)
        self.linear(self.attention(qkv, layer.attention, cache, paging), layer.out, add_to=hidden)
        gate_up = self.linear(self.rms_norm(hidden, layer.mlp_norm), layer.gate_up)
        self.linear(self.silu_mul(gate_up), layer.down, add_to=hidden)

    def decoder(self, layers: Sequence[Layer], caches: Sequence[Cache], max_tokens: int) -> Decoder:
        """The whole stack, for batches of up to `max_tokens`. A call overwrites the last result."""

        def run(hidden: Tensor, cos_sin: Tensor, paging: Paging) -> Tensor:
            for layer, cache in zip(layers, caches, strict=True):
                self.layer(hidden, cos_sin, layer, cache, paging)
            return hidden

        return run

    def record(self, steps: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
        """For each step, a function that does the same work on the same tensors."""
        return list(steps)

    def trace(self, tokens: int) -> "Trace | None":
        """A recorder of torch calls on batches of up to `tokens`, if this backend has one."""
        return None

    def set_threads(self, count: int) -> None:
        """Limits the host cores that a step uses."""
        torch.set_num_threads(count)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 values and one float32 scale per output."""
    scales = weight.abs().amax(dim=1).float().clamp(min=1e-30) / 127
    data = torch.empty_like(weight, dtype=torch.int8)
    for start in range(0, len(weight), 1024):  # in slices, so that no float32 copy is ever whole
        rows = slice(start, start + 1024)
        data[rows] = (weight[rows] / scales[rows, None]).round_()
    return data, scales
