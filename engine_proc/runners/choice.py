"""Picks the fastest runner that gives a checkpoint's right answers."""

from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from bulkhead_kernels.reference import Kernels
from engine_proc.media.image_encoder import (
    CROSS_ATTENDING_FAMILIES,
    SPLICING_FAMILIES,
    CrossAttendingImageEncoder,
    ImageEncoder,
    SplicingImageEncoder,
)
from engine_proc.runners.base import Runner
from engine_proc.runners.fused import FusedRunner, can_fuse
from engine_proc.runners.paged import NotPageable, PagedRunner
from engine_proc.runners.serial import SerialRunner
from engine_proc.weights.checkpoint import Checkpoint, Unsupported
from engine_proc.weights.hf_loader import load_model


def load_runner(checkpoint: Checkpoint, kernels: Kernels) -> tuple[Runner, ImageEncoder | None]:
    """Returns the runner, and an image encoder for vision models. Raises `Unsupported`."""
    if can_fuse(checkpoint):
        return FusedRunner(checkpoint, kernels), None
    config, family = checkpoint.config, checkpoint.config.model_type
    # GPT-NeoX and others carry `is_decoder: false` too, but only BERT's kind obeys it.
    masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True)
    if config.is_encoder_decoder or masked:
        raise Unsupported(f"a {family} checkpoint is not a decoder-only language model")
    takes_images = family in (*SPLICING_FAMILIES, *CROSS_ATTENDING_FAMILIES)
    auto_class = AutoModelForImageTextToText if takes_images else AutoModelForCausalLM
    model, weight_bytes = load_model(auto_class, checkpoint, kernels)
    runner: Runner
    try:
        runner = PagedRunner(model, kernels)
    except NotPageable as reason:
        if family in SPLICING_FAMILIES:
            raise Unsupported(f"its language model cannot be batched: {reason}") from reason
        runner = SerialRunner(model, kernels)
        runner.notes.append(f"runs one sequence at a time, because {reason}")
    runner.weight_bytes = weight_bytes
    if not takes_images:
        if hasattr(config, "vision_config"):
            runner.notes.append(f"serves text only: images are not supported for {family}")
        return runner, None
    return runner, (SplicingImageEncoder if runner.paged else CrossAttendingImageEncoder)(
        checkpoint, model
    )
