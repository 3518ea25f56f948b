"""One step: schedule, run, sample, record."""

import time
from collections.abc import Iterable

import torch
from torch import Tensor

from engine_proc.batching.pacer import Pacer
from engine_proc.batching.scheduler import Scheduler
from engine_proc.batching.sequence import Batch, Sequence
from engine_proc.protocol import (
    Delta,
    Event,
    Logprob,
    Pong,
    Rejected,
    RequestError,
    Scored,
    Stepped,
    Tune,
)
from engine_proc.runners.base import Runner
from engine_proc.sampler import Sampler
from engine_proc.shortage import Shortage, does_not_fit, noticing_shortage
from gpu_share.cap import memory_used


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, sampler: Sampler) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._sampler = sampler
        self._pacer = Pacer()

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._scheduler.waiting.extend(sequences)

    def abort(self, ticket: int) -> bool:
        return self._scheduler.abort(ticket)

    def tune(self, tune: Tune) -> None:
        self._runner.kernels.set_threads(tune.threads)
        self._pacer.max_sequences = tune.max_sequences
        self._pacer.watchdog_timeout = tune.watchdog_timeout

    def vitals(self) -> Pong:
        return Pong(memory_used(self._runner.kernels.device), self._scheduler.pool.used_part)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        """Running out of memory shrinks the next step. Any other exception is a fault."""
        if failure := self._encode_a_tile():
            return [failure]
        batch = self._next_batch()
        if not batch.chunks:  # all that run are waiting for a tile
            return [Stepped([])]
        started = time.perf_counter()
        try:
            with noticing_shortage():
                logits = self._runner.forward(batch)  # [logit rows, vocab]
                scores, drawn = self._sample(batch, logits)
        except Shortage:
            return self._after_shortage(batch)
        self._pacer.after_step(batch, time.perf_counter() - started)
        return self._record(batch, scores, drawn)

    def _encode_a_tile(self) -> Rejected | None:
        """One at most, so that streams go on between tiles and a large image is no hang."""
        blocked = (s for s in self._scheduler.running if s.tiles and not s.computable)
        if (sequence := next(blocked, None)) and (tile := sequence.next_tile):
            try:
                with noticing_shortage():
                    tile.features = tile.encode()
            except Shortage:
                self._scheduler.abort(sequence.ticket)
                return does_not_fit(sequence.ticket)
        return None

    def _next_batch(self) -> Batch:
        running = self._scheduler.running
        depths = [sequence.computed for sequence in running if sequence.uncomputed > 1]
        streams, depth = len(running) - len(depths), max(depths, default=0)
        return self._scheduler.next_batch(self._pacer.allowance(streams=streams, depth=depth))

    def _sample(
        self, batch: Batch, logits: Tensor
    ) -> tuple[dict[Sequence, list[Logprob]], dict[Sequence, tuple[int, Logprob | None]]]:
        """Scores for prompts that asked for them, and a token for each sequence that is due."""
        scores, rows, end = {}, {}, 0
        for chunk in batch.chunks:
            sequence, start, end = chunk.sequence, end, end + chunk.logit_rows
            targets = sequence.tokens[chunk.first_logit + 1 : chunk.stop + 1]
            if targets:
                own = logits[start : start + len(targets)]
                scores[sequence] = self._sampler.score(own, targets, sequence)
            if chunk.is_last:
                rows[sequence] = end - 1
        if not rows:
            if logits.is_cuda:  # or the step's time, and its faults, would fall to the next one
                torch.cuda.synchronize()
            return scores, {}
        last = logits if len(rows) == len(logits) else logits[list(rows.values())]
        return scores, dict(zip(rows, self._sampler.sample(last, list(rows)), strict=True))

    def _record(
        self,
        batch: Batch,
        scores: dict[Sequence, list[Logprob]],
        drawn: dict[Sequence, tuple[int, Logprob | None]],
    ) -> list[Event]:
        events: list[Event] = []
        deltas, failures = [], {}
        for chunk in batch.chunks:
            sequence = chunk.sequence
            self._scheduler.record(chunk)
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += scores.get(sequence, [])
                if chunk.is_last:
                    events.append(Scored(sequence.ticket, sequence.prompt_logprobs))
                    sequence.prompt_logprobs = None
            if sequence in drawn:
                try:
                    deltas.append(_extend(sequence, *drawn[sequence]))
                except RequestError as error:
                    failures[sequence.ticket] = Rejected.of(sequence.ticket, error)
                    continue
                if deltas[-1].finish_reason:
                    self._scheduler.finish(sequence)
        for ticket in failures:
            self._scheduler.abort(ticket)
        return [*events, Stepped(deltas), *failures.values()]

    def _after_shortage(self, batch: Batch) -> list[Event]:
        if not self._runner.paged:  # its own cache may be half written
            self._scheduler.preempt()
        if self._pacer.after_shortage(batch):
            return [Stepped([])]
        ticket = batch.chunks[0].sequence.ticket
        self._scheduler.abort(ticket)
        return [does_not_fit(ticket)]


def _extend(sequence: Sequence, token: int, logprob: Logprob | None) -> Delta:
    """Appends a token. Raises `RequestError` if the request cannot go on."""
    writer, index = sequence.writer, sequence.generated
    assert writer is not None
    place, cached = (sequence.ticket, sequence.choice, index), 0 if index else sequence.cached
    if not writer.max_tokens:
        return Delta(*place, None, "", "length", None, cached)
    sequence.tokens.append(token)
    reading, finish = writer.push(token)
    return Delta(
        *(*place, token, reading.text, finish, logprob, cached),
        reasoning=reading.reasoning,
        calls=tuple(reading.calls),
        stop_string=writer.stream.stop,
    )
