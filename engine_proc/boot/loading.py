"""Builds an engine within its share, and proves that it works."""

import ctypes
import gc
import sys
from dataclasses import replace

import torch

from bulkhead_kernels.backends import kernels_for
from engine_proc.batching.blocks import BlockPool
from engine_proc.batching.scheduler import Scheduler
from engine_proc.batching.sequence import Batch, Chunk, Sequence
from engine_proc.checkpoint import Checkpoint, Unsupported
from engine_proc.engine import Engine
from engine_proc.intake import Intake
from engine_proc.protocol import EngineSpec, Generate, Load, Ready, Rejected, Sampling, Submit
from engine_proc.runners.base import Runner
from engine_proc.runners.choice import load_runner
from engine_proc.sampler import Sampler
from engine_proc.text.vocabulary import Vocabulary
from gpu_share.cap import apply_cap, memory_used
from gpu_share.footprint import LOGIT_ROWS, DoesNotFit, Footprint
from gpu_share.sizes import MIB, format_bytes

_CANARY = Sampling(temperature=1.0, max_tokens=2, ignore_eos=True)


@torch.inference_mode()
def load(order: Load) -> tuple[Engine, Intake, Ready]:
    """Raises `Unsupported` or `DoesNotFit` if no further try could succeed."""
    spec = order.spec
    kernels = kernels_for(apply_cap(spec.device, spec.budget), getattr(torch, spec.dtype))
    kernels.set_threads(order.tune.threads)
    checkpoint = Checkpoint(spec)
    vocabulary = Vocabulary(checkpoint.load_tokenizer())
    try:
        runner = load_runner(checkpoint, kernels)
        footprint = _measure(spec, checkpoint, runner, warm_up=order.kv_tokens is None)
    except torch.OutOfMemoryError as error:
        raise DoesNotFit(
            f"its weights and one step need more than its share of {format_bytes(spec.budget)}. "
            "Raise the share, or lower max_num_batched_tokens or max_num_seqs."
        ) from error
    kv_tokens = order.kv_tokens or footprint.fit(spec.budget)[0]
    context = min(footprint.context, kv_tokens)
    notes = list(runner.notes)
    if context < footprint.context:
        notes.append(f"context lowered from {footprint.context} to {context} to fit the share")

    blocks = kv_tokens // kernels.block_size
    runner.allocate(blocks)
    scheduler = Scheduler(
        BlockPool(blocks, kernels.block_size, reuse=runner.paged),
        max_sequences=spec.max_num_seqs if runner.paged else 1,
        max_tokens=spec.max_num_batched_tokens,
        max_logit_rows=max(spec.max_num_seqs, LOGIT_ROWS),
    )
    engine = Engine(scheduler, runner, Sampler(kernels, vocabulary))
    engine.tune(order.tune)
    intake = Intake(checkpoint, vocabulary, runner.vocab_size, context)
    _pass_canary(engine, intake, vocabulary.encode("Hello")[:1] or [0], context)
    _return_freed_memory()
    if (used := memory_used(kernels.device)) > spec.budget:
        raise DoesNotFit(
            f"it uses {format_bytes(used)} once loaded, and its share is "
            f"{format_bytes(spec.budget)}. Raise memory or memory_fraction."
        )
    return engine, intake, Ready(runner.name, context, kv_tokens, notes)


def _measure(spec: EngineSpec, checkpoint: Checkpoint, runner: Runner, warm_up: bool) -> Footprint:
    """The router's estimate, corrected by the loaded model. Never looks at free memory."""
    footprint = replace(
        spec.footprint,
        weights=runner.weight_bytes,
        bytes_per_token=runner.bytes_per_token() or spec.footprint.bytes_per_token,
        context=checkpoint.context_length(),
    )
    if spec.device.is_cuda and warm_up:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        cache = _largest_step(spec, runner, footprint.context) * footprint.bytes_per_token
        peak = torch.cuda.max_memory_reserved() - cache
        runner.allocate(1)
        torch.cuda.empty_cache()
        slack = 256 * MIB  # the allocator rounds each layer's cache up, and fragments
        return replace(footprint, step=peak - footprint.weights + slack)
    if not spec.device.is_cuda:
        _return_freed_memory()
        runtime = memory_used(runner.kernels.device) - footprint.weights
        if runtime > footprint.runtime:  # a larger build of torch, or the model's own code
            coarse = 128 * MIB  # so that every start comes to the same capacity
            return replace(footprint, runtime=-(-runtime // coarse) * coarse)
    return footprint


def _largest_step(spec: EngineSpec, runner: Runner, context: int) -> int:
    """Runs the most tokens and logits that a step can hold. Returns the cache's size in tokens."""
    length = min(context, spec.max_num_batched_tokens)
    blocks = -(-length // runner.kernels.block_size)
    runner.allocate(blocks)
    sequence = Sequence(0, 0, [0] * length, length, _CANARY, 0, 1, blocks=list(range(blocks)))
    copies = spec.max_num_batched_tokens // length if runner.paged else 1
    rows = min(length, -(-max(spec.max_num_seqs, LOGIT_ROWS) // copies))
    logits = runner.forward(Batch([Chunk(sequence, 0, length, length - rows)] * copies))
    logprobs = logits.log_softmax(-1)
    runner.kernels.sample(logprobs, logits.new_ones(len(logits), 5))
    return blocks * runner.kernels.block_size


def _pass_canary(engine: Engine, intake: Intake, word: list[int], context: int) -> None:
    """Prefills and decodes, which compiles the kernels. Logits that are not finite raise."""
    if context < 4:
        raise Unsupported(f"a context of {context} tokens is too short; raise max_model_len")
    canary = Submit(-1, Generate(word * 2, _CANARY), 0, None, [(0, [])], scored=False)
    engine.add(intake.admit(canary)[1])
    while engine.has_work:
        for event in engine.step():
            if isinstance(event, Rejected):
                raise DoesNotFit(event.message)


def _return_freed_memory() -> None:
    """Loading leaves freed heap behind, which would count against the share."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
