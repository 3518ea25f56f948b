"""Builds the engine of a model that generates text, with a KV cache sized from its share."""

from dataclasses import replace

import torch

from bulkhead_kernels.reference import Kernels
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
from engine_proc.vision.eyes import Eyes
from gpu_share.cap import settled_memory
from gpu_share.footprint import LOGIT_ROWS, DoesNotFit, Footprint
from gpu_share.sizes import MIB

_CANARY = Sampling(temperature=1.0, max_tokens=2, ignore_eos=True)


def load_generating(
    order: Load, checkpoint: Checkpoint, vocabulary: Vocabulary, kernels: Kernels
) -> tuple[Engine, Intake, Ready]:
    spec = order.spec
    runner, eyes = load_runner(checkpoint, kernels)
    footprint = replace(
        spec.footprint,
        weights=runner.weight_bytes,
        bytes_per_token=runner.bytes_per_token() or spec.footprint.bytes_per_token,
        context=checkpoint.context_length(),
    )
    kv_tokens = order.kv_tokens or _measure(spec, footprint, runner, eyes).fit(spec.budget)[0]
    context = min(footprint.context, kv_tokens)
    blocks = kv_tokens // kernels.block_size
    runner.allocate(blocks)
    notes = list(runner.notes)
    if context < footprint.context:
        notes.append(f"context lowered from {footprint.context} to {context} to fit the share")

    scheduler = Scheduler(
        BlockPool(blocks, kernels.block_size, reuse=runner.paged),
        max_sequences=spec.max_num_seqs if runner.paged else 1,
        max_tokens=spec.max_num_batched_tokens,
        max_logit_rows=max(spec.max_num_seqs, LOGIT_ROWS),
    )
    engine = Engine(scheduler, runner, Sampler(kernels, vocabulary))
    engine.tune(order.tune)
    intake = Intake(checkpoint, vocabulary, eyes, runner.vocab_size, context)
    _pass_canary(engine, intake, vocabulary.encode("Hello")[:1] or [0], context)
    return engine, intake, Ready(runner.name, context, kv_tokens, notes)


def _measure(spec: EngineSpec, planned: Footprint, runner: Runner, eyes: Eyes | None) -> Footprint:
    """The estimate, corrected by this engine's own use. Never looks at free memory."""
    if not spec.device.is_cuda:
        runtime = settled_memory(runner.kernels.device) - planned.weights
        if runtime <= planned.runtime:
            return planned
        # A larger build of torch, or the model's own code. Coarse, so that all starts agree.
        return replace(planned, runtime=-(-runtime // (128 * MIB)) * 128 * MIB)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    cache = _largest_step(spec, runner, planned.context) * planned.bytes_per_token
    if eyes:
        eyes.warm_up()
    peak = torch.cuda.max_memory_reserved() - cache
    slack = 256 * MIB  # the allocator rounds each layer's cache up, and fragments
    return replace(planned, step=peak - planned.weights + slack)


def _largest_step(spec: EngineSpec, runner: Runner, context: int) -> int:
    """Runs the most tokens and logits that a step can hold. Returns the cache's size in tokens."""
    length = min(context, spec.max_num_batched_tokens)
    blocks = -(-length // runner.kernels.block_size)
    runner.allocate(blocks)
    sequence = Sequence(0, 0, [0] * length, length, _CANARY, 0, None, blocks=list(range(blocks)))
    copies = spec.max_num_batched_tokens // length if runner.paged else 1
    rows = min(length, -(-max(spec.max_num_seqs, LOGIT_ROWS) // copies))
    logits = runner.forward(Batch([Chunk(sequence, 0, length, length - rows)] * copies))
    runner.kernels.sample(logits.log_softmax(-1), logits.new_ones(len(logits), 5))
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
