"""Runs Llama-shaped models entirely on our kernels, without transformers' model code."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from bulkhead_kernels.operands import Attention, Layer, Matrix, Norm, Site
from bulkhead_kernels.reference import Allocate
from engine_proc.cache.layout import PoolSizes
from engine_proc.families.base import family_of
from engine_proc.layers.state import LayerStates, PagedKV
from engine_proc.layers.step import Step
from engine_proc.runners.batching import BatchingRunner
from engine_proc.weights.adapter import Linear
from engine_proc.weights.checkpoint import Checkpoint
from engine_proc.weights.errors import Unsupported
from engine_proc.weights.gguf.rope import DIVIDED_ROPE
from engine_proc.weights.lazy import LazyWeight, is_quantized, lazy
from engine_proc.weights.packing import Packer


def can_fuse(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return (
        family_of(config).fused_windows() is not None
        and not checkpoint.spec.trust_remote_code
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"]
        in ("default", "linear", "llama3", "yarn", DIVIDED_ROPE)
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and all(name.endswith("ForCausalLM") for name in config.architectures or ())
        and getattr(config, "is_causal", True)
        and "model.embed_tokens.weight" in checkpoint.headers
        and checkpoint.adapter is None
    )


class FusedRunner(BatchingRunner):
    name = "fused"

    def __init__(self, checkpoint: Checkpoint, packer: Packer) -> None:
        config, kernels, context = checkpoint.config, packer.kernels, checkpoint.context_length()
        super().__init__(LayerStates(kernels, context), config.vocab_size, context)
        self._max_tokens = checkpoint.spec.max_num_batched_tokens
        reader = _Reader(checkpoint, packer)
        table = (config.vocab_size, config.hidden_size)
        self._embedding = self._head = reader.open("model.embed_tokens").table(table)
        if _has_own_head(checkpoint):
            self._head = reader.open("lm_head").table(table)
        windows = enumerate(family_of(config).fused_windows() or ())
        self._layers = [_layer(reader, config, index, window) for index, window in windows]
        self.linears = reader.linears
        self._norm = reader.open("model.norm").norm("", config.hidden_size)
        rotary = LlamaRotaryEmbedding(config)
        self._frequencies = rotary.inv_freq.to(kernels.device, torch.float32)
        self._rotary_scale: float = rotary.attention_scaling
        self._states = [PagedKV(layer.attention) for layer in self._layers]
        for state in self._states:
            self.states.add(state)

    def allocate(self, sizes: PoolSizes, memory: Allocate | None = None) -> None:
        vars(self).pop("_decoder", None)  # it holds the old caches
        super().allocate(sizes, memory)
        caches = [state.cache for state in self._states]
        self._decoder = self.kernels.decoder(self._layers, caches, self._max_tokens)

    def logits(self, ids: Tensor, rows: Tensor | None, step: Step) -> Tensor:
        angles = step.paging.positions[:, None] * self._frequencies
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1) * self._rotary_scale
        hidden = self._decoder(self.kernels.lookup(self._embedding, ids), cos_sin, step.paging)
        if rows is not None:
            if not len(rows):
                return hidden.new_empty(0, self.vocab_size)
            hidden = hidden[rows]
        return self.kernels.linear(self.kernels.rms_norm(hidden, self._norm), self._head)


def _has_own_head(checkpoint: Checkpoint) -> bool:
    """transformers keeps a stored head that differs, even if the config says that it is tied."""
    head, table = (
        checkpoint.tensors(name).get("weight") for name in ("lm_head.", "model.embed_tokens.")
    )
    if not checkpoint.config.tie_word_embeddings or is_quantized(head):
        return True
    return head is not None and table is not None and not torch.equal(head, table)


def _share_an_encoding(weights: list[Tensor]) -> bool:
    whole = torch.cat(weights) if all(map(is_quantized, weights)) else None
    return isinstance(whole, LazyWeight) and whole.quantized() is not None


class _Reader:
    """Packs one module's tensors at a time, and checks their shapes for the kernels."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer) -> None:
        self._checkpoint = checkpoint
        self._packer = packer
        self.linears: list[Linear] = []

    def open(self, module: str) -> "_Reader":
        self._module = module
        self._tensors = self._checkpoint.tensors(f"{module}.")
        return self

    def table(self, shape: tuple[int, int]) -> Matrix:
        """Packs the open module's own weight, for the embedding or the LM head."""
        weight, bias = self._tensor("weight", shape), self._bias({"": shape})
        return self._packer.pack(weight, bias, is_vocabulary=True)

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        weight, bias = self._tensor(f"{name}weight", shape), self._bias({name: shape})
        return self._packer.pack(weight, bias)

    def joined(self, parts: dict[str, tuple[int, int]]) -> list[Matrix]:
        """Packs the linear layers in `parts` as one matrix, unless their encodings differ."""
        weights = [self._tensor(f"{name}weight", shape) for name, shape in parts.items()]
        if not any(map(is_quantized, weights)) or _share_an_encoding(weights):
            return [self._packer.pack(torch.cat([*map(lazy, weights)]), self._bias(parts))]
        return [self.matrix(name, shape) for name, shape in parts.items()]

    def site(self, parts: dict[str, tuple[int, int]]) -> Site:
        """Registers the linear layers in `parts` as the next sites that adapters can change."""
        site = Site(len(self.linears), tuple(outputs for outputs, _ in parts.values()))
        for name, (outputs, inputs) in parts.items():
            self.linears.append(Linear(f"{self._module}.{name}".rstrip("."), inputs, outputs))
        return site

    def _bias(self, parts: dict[str, tuple[int, int]]) -> Tensor | None:
        if not any(f"{name}bias" in self._tensors for name in parts):
            return None
        return torch.cat([self._tensor(f"{name}bias", shape[:1]) for name, shape in parts.items()])

    def norm(self, name: str, width: int) -> Norm:
        weight = self._packer.place(self._tensor(f"{name}weight", (width,)))
        return Norm(weight, self._checkpoint.config.rms_norm_eps)

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has the shape {tuple(tensor.shape)}"
            raise Unsupported(f"{self._module}.{name} {found}; config.json implies {shape}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise Unsupported(f"{self._module}.{name} is stored as {tensor.dtype}")
        return tensor


def _layer(reader: _Reader, config: Any, index: int, window: int) -> Layer:
    width, inner = config.hidden_size, config.intermediate_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    dim = getattr(config, "head_dim", None) or width // heads
    if heads % kv_heads or dim % 2:
        raise Unsupported(f"{heads} heads of size {dim} cannot share {kv_heads} key heads")
    reader.open(f"model.layers.{index}")
    qk_norms = None
    if config.model_type == "qwen3":
        qk_norms = (reader.norm("self_attn.q_norm.", dim), reader.norm("self_attn.k_norm.", dim))
    projections = {"q": heads, "k": kv_heads, "v": kv_heads}
    qkv = {f"self_attn.{k}_proj.": (n * dim, width) for k, n in projections.items()}
    out, down = ("self_attn.o_proj.", (width, heads * dim)), ("mlp.down_proj.", (width, inner))
    gate_up = {"mlp.gate_proj.": (inner, width), "mlp.up_proj.": (inner, width)}
    return Layer(
        attention=Attention(heads, kv_heads, dim, dim**-0.5, window),
        attention_norm=reader.norm("input_layernorm.", width),
        qkv=reader.joined(qkv),
        qk_norms=qk_norms,
        out=reader.matrix(*out),
        mlp_norm=reader.norm("post_attention_layernorm.", width),
        gate_up=reader.joined(gate_up),
        down=reader.matrix(*down),
        sites=[*map(reader.site, (qkv, dict([out]), gate_up, dict([down])))],
    )
