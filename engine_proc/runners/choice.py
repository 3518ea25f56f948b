"""Picks the fastest runner that gives a checkpoint's right answers."""

from transformers import AutoModelForCausalLM

from bulkhead_kernels.reference import Kernels
from engine_proc.checkpoint import Checkpoint, Unsupported
from engine_proc.runners.adoption import load_model
from engine_proc.runners.base import Runner
from engine_proc.runners.fused import FusedRunner, can_fuse
from engine_proc.runners.paged import NotPageable, PagedRunner
from engine_proc.runners.serial import SerialRunner


def load_runner(checkpoint: Checkpoint, kernels: Kernels) -> Runner:
    """Raises `Unsupported`."""
    if can_fuse(checkpoint):
        return FusedRunner(checkpoint, kernels)
    config = checkpoint.config
    if config.is_encoder_decoder or not getattr(config, "is_decoder", True):
        raise Unsupported(f"a {config.model_type} checkpoint is not a decoder-only language model")
    model, weight_bytes = load_model(AutoModelForCausalLM, checkpoint, kernels)
    runner: Runner
    try:
        runner = PagedRunner(model, kernels)
    except NotPageable as reason:
        runner = SerialRunner(model, kernels)
        runner.notes.append(f"runs one sequence at a time, because {reason}")
    runner.weight_bytes = weight_bytes
    return runner
