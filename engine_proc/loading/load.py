"""Builds an engine within its share, and proves that it works."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from bulkhead_kernels.backends import kernels_for
from engine_proc.core.loop import Heartbeat, RequestIntake, SteppingEngine
from engine_proc.loading.cuda import explaining_out_of_memory, open_gpu
from engine_proc.loading.generating import load_generating
from engine_proc.loading.pooling import load_pooling
from engine_proc.loading.self_check import SelfCheck
from engine_proc.protocol import Event, Load, Ready
from engine_proc.text.vocabulary import Vocabulary
from engine_proc.weights.opening import open_checkpoint
from engine_proc.weights.packing import Packer
from gpu_share.cap import apply_cap, settled_memory
from gpu_share.footprint import DoesNotFit
from gpu_share.sizes import format_bytes


@torch.inference_mode()
def load(
    command: Load, announce: Callable[[Event], None] = lambda _: None
) -> tuple[SteppingEngine[Any], RequestIntake[Any], Ready]:
    """Raises `Unsupported` or `DoesNotFit` if no further try could succeed."""
    spec, device, notes = command.spec, torch.device("cpu"), list[str]()
    with explaining_out_of_memory(spec.device, spec.budget):
        if spec.device.is_cuda:
            device, notes = open_gpu(spec.device, spec.budget)
        checkpoint = open_checkpoint(spec)
        kernels = kernels_for(device, checkpoint.dtype, exact=spec.dtype == "float32")
        kernels.set_threads(command.tune.threads)
        check = SelfCheck(kernels, command.fatal_parts, announce)
        vocabulary = Vocabulary(checkpoint.load_tokenizer())
        packer = Packer(kernels, spec)
        arguments = (command, checkpoint, vocabulary, packer, check)
        engine, intake, ready = (
            load_generating(*arguments, Heartbeat(announce))
            if spec.kind == "generate"
            else load_pooling(*arguments)
        )
    if spec.device.is_cuda:
        apply_cap(spec.budget)  # again, because kernels and graphs have made the context grow
    if (used := settled_memory(device)) > spec.budget:
        raise DoesNotFit(
            f"it uses {format_bytes(used)} once loaded, and its share is "
            f"{format_bytes(spec.budget)}. Raise memory or memory_fraction."
        )
    return (
        engine,
        intake,
        replace(ready, notes=[*notes, *ready.notes, *packer.notes, *check.warnings]),
    )
