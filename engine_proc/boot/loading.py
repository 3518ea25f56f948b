"""Builds an engine within its share, and proves that it works."""

from typing import Any

import torch

from bulkhead_kernels.backends import kernels_for
from engine_proc.boot.generating import load_generating
from engine_proc.boot.pooling import load_pooling
from engine_proc.checkpoint import Checkpoint
from engine_proc.loop import Admitting, Stepping
from engine_proc.protocol import Load, Ready
from engine_proc.text.vocabulary import Vocabulary
from gpu_share.cap import apply_cap, settled_memory
from gpu_share.footprint import DoesNotFit
from gpu_share.sizes import format_bytes


@torch.inference_mode()
def load(order: Load) -> tuple[Stepping[Any], Admitting[Any], Ready]:
    """Raises `Unsupported` or `DoesNotFit` if no further try could succeed."""
    spec = order.spec
    kernels = kernels_for(apply_cap(spec.device, spec.budget), getattr(torch, spec.dtype))
    kernels.set_threads(order.tune.threads)
    checkpoint = Checkpoint(spec)
    build = load_generating if spec.kind == "generate" else load_pooling
    try:
        built = build(order, checkpoint, Vocabulary(checkpoint.load_tokenizer()), kernels)
    except torch.OutOfMemoryError as error:
        raise DoesNotFit(
            f"its weights and one step need more than its share of {format_bytes(spec.budget)}. "
            "Raise the share, or lower max_num_batched_tokens or max_num_seqs."
        ) from error
    if (used := settled_memory(kernels.device)) > spec.budget:
        raise DoesNotFit(
            f"it uses {format_bytes(used)} once loaded, and its share is "
            f"{format_bytes(spec.budget)}. Raise memory or memory_fraction."
        )
    return built
