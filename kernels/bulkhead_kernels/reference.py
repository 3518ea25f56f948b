"""The kernels in plain torch. They define the interface and the right answers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from bulkhead_kernels.operands import Attention, Cache, Layer, Matrix, Norm, Paging

Decoder = Callable[[Tensor, Tensor, Paging], Tensor]
"""Runs all layers: (hidden [tokens, width], cos_sin [tokens, head_dim], paging) to hidden."""

Step = Callable[[], None]
Capture = Callable[[Step], Step]
"""Takes a step that has run before, and returns its replay: the same work on the same tensors.

Raises `NotCapturable`.
"""

_SLICE = 1 << 22
"""The most elements in a temporary. These kernels replace failed ones, in the same memory."""


class Trace(Protocol):
    """Records the torch calls of a model's layers once, and repeats them on later batches."""

    def recording(self) -> AbstractContextManager[None]:
        """Tensors computed inside hold no values until `run`. Raises `NotTraceable`."""

    def new_input(self, example: Tensor) -> Tensor:
        """Returns a buffer that the caller fills before each run."""

    def run(self, tokens: int, paging: Paging) -> None:
        """Repeats the recorded calls on the first `tokens` rows of the buffers."""


class Kernels:
    """Activations are [tokens, width] in `activation_dtype`, and their rows may be strided."""

    block_size = 16
    asynchronous = False
    """Whether a call only queues its work, so that the host can prepare more meanwhile."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.cache_dtype = dtype
        self.activation_dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, int8: bool = False) -> Matrix:
        """Copies `weight` [outputs, inputs] into the layout that `linear` reads."""
        data, scales = quantize(weight, self.device) if int8 else (self.place(weight), None)
        return Matrix(data, None if bias is None else self.place(bias), scales, *weight.shape)

    def place(self, tensor: Tensor) -> Tensor:
        """A copy of `tensor` on the device, in the type of the activations."""
        return tensor.to(self.device, self.activation_dtype, copy=True).contiguous()

    def new_cache(self, blocks: int, shape: Attention) -> Cache:
        size = (blocks, shape.kv_heads, self.block_size, shape.head_dim)
        keys = torch.zeros(size, dtype=self.cache_dtype, device=self.device)
        return Cache(keys, torch.zeros_like(keys))

    def new_caches(self, blocks: int, shapes: Sequence[Attention]) -> list[Cache]:
        return [self.new_cache(blocks, shape) for shape in shapes]

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        """Looks up embeddings in a packed matrix, so that tied weights are stored once."""
        rows = matrix.data[ids]
        if matrix.scales is not None:
            rows = rows * matrix.scales[ids, None]
        return rows.to(self.activation_dtype)

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, added in place to `add_to` if that is given."""
        if matrix.scales is None and add_to is None:
            return F.linear(x, matrix.data, matrix.bias)
        if add_to is None:
            add_to = x.new_zeros(len(x), matrix.outputs)
        if matrix.scales is None:
            add_to.addmm_(x, matrix.data.T)
        else:
            for rows in _slices(matrix.outputs, matrix.inputs):
                weight = (matrix.data[rows] * matrix.scales[rows, None]).to(x.dtype)
                add_to[:, rows].add_(F.linear(x, weight))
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
                heads.copy_(Kernels.rms_norm(self, heads, qk_norms[index]))  # an override needs 2-D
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
        queries = qkv[:, : shape.heads * shape.head_dim]
        queries = queries.unflatten(1, (shape.kv_heads, -1, shape.head_dim))
        out = qkv.new_zeros(queries.shape)  # [tokens, key heads, heads of each, head_dim]
        starts = paging.query_starts.tolist()
        for index, length in enumerate(paging.context_lens.tolist()):
            own = slice(starts[index], starts[index + 1])
            blocks = paging.block_tables[index, : -(-length // self.block_size)]
            for heads in _slices(shape.kv_heads, length * shape.head_dim):
                keys, values = (  # [key heads, length, head_dim]
                    pages[:, heads][blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
                    for pages in (cache.keys, cache.values)
                )
                for rows in _slices(own.stop - own.start, length * len(keys) * out.shape[2]):
                    positions = paging.positions[own][rows]
                    result = _attend(queries[own][rows, heads], keys, values, positions, shape)
                    out[own][rows, heads] = result
        return out.flatten(1)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One token id per row of float32 `logits`; -1 where a row has NaN or no finite peak.

        A row of `settings` is float32 (temperature, top_k, top_p, min_p, noise). Temperature 0
        is greedy, top_k 0 is off, and noise in [0, 1) picks a point of the cumulative weights.
        """
        return torch.cat([_draw(logits[rows], settings[rows]) for rows in _slices(*logits.shape)])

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
        """Returns a function that runs all layers. Each call overwrites the last result."""

        def run(hidden: Tensor, cos_sin: Tensor, paging: Paging) -> Tensor:
            for layer, cache in zip(layers, caches, strict=True):
                self.layer(hidden, cos_sin, layer, cache, paging)
            return hidden

        return run

    def graph_pool(self) -> Capture | None:
        """Returns a function that captures graphs in one memory pool, or None without graphs."""
        return None

    def trace(self, tokens: int) -> Trace | None:
        """Returns a tracer for batches of up to `tokens`, or None if this backend has none."""
        return None

    def set_threads(self, count: int) -> None:
        """Limits the host cores that a step uses."""
        torch.set_num_threads(count)


def quantize(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns contiguous symmetric int8 values, and a float32 scale for each row."""
    data = torch.empty(weight.shape, dtype=torch.int8, device=device)
    scales = torch.empty(len(weight), dtype=torch.float32, device=device)
    for rows in _slices(*weight.shape):
        part = weight[rows].to(device)
        scales[rows] = part.abs().amax(dim=1).float().clamp(min=1e-30) / 127
        data[rows] = (part / scales[rows, None]).round_()
    return data, scales


def _slices(count: int, width: int) -> list[slice]:
    """Cuts `count` rows of `width` elements into parts of at most `_SLICE` elements, or one row."""
    step = max(1, _SLICE // max(1, width))
    return [slice(start, start + step) for start in range(0, count, step)]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, shape: Attention
) -> Tensor:
    length = keys.shape[1]
    scores = torch.einsum("qhgd,hkd->hgqk", queries.float(), keys) * shape.scale
    if shape.softcap:
        scores = torch.tanh(scores / shape.softcap) * shape.softcap
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    hidden = (distance < 0) | (distance >= (shape.window or length))
    weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,hkd->qhgd", weights, values)


def _draw(logits: Tensor, settings: Tensor) -> Tensor:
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
