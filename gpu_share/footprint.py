"""What a model needs, worked out from its config and its safetensors headers alone."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gpu_share.sizes import GIB, MIB, format_bytes

CUDA_CONTEXT_BYTES = GIB
"""The least allowance for the driver's context and kernels, which lie outside the allocator."""

CUDA_SLACK_BYTES = 128 * MIB
"""Kept free beside the largest step, because the allocator's memory fragments."""

CPU_RUNTIME_BYTES = 512 * MIB
"""Python, torch and the compiled kernels, as resident in an engine."""

_TOKENIZER_BYTES = 1024  # for each entry of the vocabulary

FUSED_FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
LOGIT_ROWS = 32
"""A step computes at most this many rows of logits, or one per sequence if that is more."""

SHORTEST_CONTEXT = 256
"""A context is lowered to fit the share, but not below this."""

_BLOCK = 32  # the largest cache block of any backend
_DEFAULT_CONTEXT, _DEFAULT_CACHE_TOKENS = 32768, 16384
_HEADROOM = 256 * MIB  # in a computed share, for an engine that finds it needs more than estimated
_IMAGE_BYTES = 640 * MIB  # an image being decoded, the pixels of two more, and one tile's encoding
# In float32: the logits, a copy for logprobs, and a grammar's masks. On CUDA, also the head's own
# result, once in the graphs' pool and once outside it.
_LOGIT_COPIES = {False: 3, True: 4}
_CUBLAS_BYTES = 64 * MIB  # its workspaces, for eager steps and for graphs
_NOT_PACKED = re.compile("embed|wte|wpe|expert")

Kind = Literal["generate", "embed", "rerank"]
Tensors = Mapping[str, tuple[str, Sequence[int]]]
"""Each tensor's safetensors type and shape, by name."""


class DoesNotFit(Exception):
    """A share is too small for its model, or a device for its shares. Says what would help."""


@dataclass(frozen=True)
class Needs:
    """The settings that decide a model's size."""

    kind: Kind
    cuda: bool
    dtype: str
    int8: bool
    own_code: bool
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int


@dataclass(frozen=True)
class Footprint:
    weights: int
    runtime: int
    step: int  # activations and logits
    bytes_per_token: int  # of KV cache
    context: int  # what was asked for, or else the model's own
    context_is_fixed: bool
    max_num_seqs: int

    @property
    def overhead(self) -> int:
        return self.runtime + self.step

    def default_share(self) -> int:
        """Room for one full context, and for ordinary traffic beside it."""
        context = self.context if self.context_is_fixed else min(self.context, _DEFAULT_CONTEXT)
        tokens = max(context, min(context * self.max_num_seqs, _DEFAULT_CACHE_TOKENS))
        return self.share_for(tokens) + _HEADROOM

    def fit(self, budget: int) -> tuple[int, int]:
        """The cache's capacity and the context, in tokens. Raises `DoesNotFit`."""
        room = (budget - self.weights - self.overhead) // self.bytes_per_token // _BLOCK * _BLOCK
        least = self.context if self.context_is_fixed else min(self.context, SHORTEST_CONTEXT)
        if room < least:
            needed = self.share_for(least)
            advice = f"Set memory: {math.ceil(needed / MIB)}MiB or more"
            if self.context_is_fixed and room >= SHORTEST_CONTEXT:
                advice += f", or max_model_len: {room} or less"
            raise DoesNotFit(
                f"its share is {format_bytes(budget)} but it needs {format_bytes(needed)}: "
                f"weights {format_bytes(self.weights)}, runtime {format_bytes(self.overhead)}, "
                f"KV cache for {least} tokens {format_bytes(least * self.bytes_per_token)}. "
                f"{advice}."
            )
        # Past this, more cache would only cost bookkeeping.
        useful = _round_up(self.context, _BLOCK) * max(self.max_num_seqs, 32)
        return min(room, useful), min(room, self.context)

    def share_for(self, tokens: int) -> int:
        return self.weights + self.overhead + _round_up(tokens, _BLOCK) * self.bytes_per_token


def max_text_bytes(context: int, spare: int = 0) -> int:
    """Returns how much text an engine may be sent at once, if `spare` bytes of its share are free.

    Decoding a request briefly takes up to 8 times its size. The runtime's allowance covers 4 MiB.
    """
    return max(4 * MIB, 16 * context) + max(0, spare) // 8


def detect_kind(config: Mapping[str, Any], files: Collection[str]) -> Kind:
    architecture = str((config.get("architectures") or [""])[0])
    if architecture.endswith("ForSequenceClassification"):
        return "rerank"
    bare = architecture.endswith("Model") and "LMHead" not in architecture
    has_head = "AutoModelForCausalLM" in config.get("auto_map", ())
    return "embed" if "modules.json" in files or (bare and not has_head) else "generate"


def resolve_dtype(requested: str, tensors: Tensors) -> str:
    """`auto` is the type in which most of the weights are stored."""
    if requested != "auto":
        return requested
    counts = dict.fromkeys(("F32", "BF16", "F16"), 0)
    for stored, shape in tensors.values():
        if stored in counts:
            counts[stored] += math.prod(shape)
    most = max(counts, key=counts.__getitem__)
    return {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}[most]


def estimate(config: Mapping[str, Any], tensors: Tensors, needs: Needs) -> Footprint:
    """`needs.dtype` must be resolved. An engine corrects the estimate with what it finds."""
    text = {**config, **config.get("text_config", {})}

    def size(*names: str, default: int) -> int:
        return next((text[name] for name in names if isinstance(text.get(name), int)), default)

    width = size("hidden_size", "n_embd", "d_model", default=4096)
    heads = size("num_attention_heads", "n_head", "n_heads", default=32)
    head_dim = size("head_dim", default=width // heads)
    value_dim = head_dim if needs.cuda else _round_up(head_dim, _BLOCK)  # stored in whole panels
    kv_width = size("num_key_value_heads", default=heads) * (head_dim + value_dim)
    layers = size("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=32)
    vocabulary = size("vocab_size", default=_longest_side(tensors))
    item = 4 if needs.dtype == "float32" else 2
    fused = config.get("model_type") in FUSED_FAMILIES and not needs.own_code
    fused &= needs.kind == "generate"

    def weight_bytes(name: str, stored: str, shape: Sequence[int]) -> int:
        if len(shape) == 4 and name.endswith("attn.bias"):  # a stored causal mask, never loaded
            return 0
        packed = len(shape) == 2 and (fused or not _NOT_PACKED.search(name))
        if packed and needs.int8:
            return math.prod(shape) + 4 * shape[0]
        if needs.cuda:
            return math.prod(shape) * item
        return math.prod(shape) * (2 if packed and (item == 2 or "16" in stored) else 4)

    weights = sum(weight_bytes(name, *tensor) for name, tensor in tensors.items())
    tied = needs.kind == "generate" and not any("lm_head" in name for name in tensors)
    if tied and not fused:  # the head is packed as a copy of the embeddings
        stored = next(iter(tensors.values()))[0]
        weights += weight_bytes("lm_head", stored, (vocabulary, width))

    row = 6 * width + 3 * size("intermediate_size", "n_inner", default=4 * width)
    # On the CPU activations are always float32, and a transformers model keeps more of them.
    row_bytes = row * (2 * item if needs.cuda else 4 if fused else 12)
    activations = needs.max_num_batched_tokens * row_bytes
    logits = max(needs.max_num_seqs, LOGIT_ROWS) * vocabulary * _LOGIT_COPIES[needs.cuda]
    runtime = (
        CUDA_CONTEXT_BYTES if needs.cuda else CPU_RUNTIME_BYTES + vocabulary * _TOKENIZER_BYTES
    )
    own_context = size("max_position_embeddings", "n_positions", "max_seq_len", default=2048)
    step = activations + 4 * logits + _IMAGE_BYTES * ("vision_config" in config)
    per_token, sequences = layers * kv_width * item, needs.max_num_seqs
    if needs.kind != "generate":  # no cache, but a text is never split over steps
        step, per_token, sequences = activations, 4 * 3 * row, 1
    if needs.cuda:  # the allocator rounds each tensor up, and packs small ones into segments
        step += CUDA_SLACK_BYTES + _CUBLAS_BYTES + weights // 50
    return Footprint(
        weights=weights,
        runtime=runtime,
        step=step,
        bytes_per_token=per_token,
        context=needs.max_model_len or own_context,
        context_is_fixed=needs.max_model_len is not None,
        max_num_seqs=sequences,
    )


def _longest_side(tensors: Tensors) -> int:
    return max(max(shape, default=1) for _, shape in tensors.values())


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
