"""The step of a generating model: schedule a batch, run it, sample, and record the tokens.

On a GPU, calls only queue work. So a step launches its forward pass before it reads the tokens of
the step before, and the host prepares and records while the device computes:

    device   | forward n  | sample n | forward n+1                      | sample n+1 |
    host       launch forward n+1      read n, record, launch sample n+1, schedule n+2

The forward pass takes the unread tokens from the device's memory. Sampling is launched once they
have been read, so penalties and grammars always see a whole history.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from engine_proc.cache.manager import CacheManager
from engine_proc.cache.sequence import Batch, Sequence
from engine_proc.core.loop import Announce, ignore
from engine_proc.core.out_of_memory import OutOfMemory, catching_out_of_memory, does_not_fit
from engine_proc.core.pacer import Pacer
from engine_proc.core.sampler import Sampled, Sampler
from engine_proc.core.scheduler import Scheduler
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
from gpu_share.cap import memory_used

_FIRST_CHORE_SECONDS = 0.5


@dataclass(frozen=True)
class _Launched:
    """A step whose results have not been read."""

    batch: Batch
    sampled: Sampled
    started: float


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, sampler: Sampler) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._sampler = sampler
        self._pacer = Pacer()
        self._overlaps = runner.kernels.asynchronous and scheduler.cache.layout.batches
        self._launched: _Launched | None = None
        self._last_read = 0.0
        self._chores: Iterator[None] | None = None
        self._chore_due = 0.0
        self.chores_for_adapters: Iterator[None] | None = None  # deferred when the first one comes

    def replace_cache(self, cache: CacheManager) -> None:
        """Call this only while it has no work."""
        self._scheduler.cache = cache

    def defer(self, chores: Iterator[None]) -> None:
        """Does a piece of this work between steps, in at most half of the time while it is busy."""
        self._chores = chain(self._chores or (), chores)
        self._chore_due = time.perf_counter() + _FIRST_CHORE_SECONDS

    @property
    def has_work(self) -> bool:
        return self._has_sequences or self._chores is not None

    @property
    def _has_sequences(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._launched)

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._scheduler.add(sequences := list(sequences))
        if sequences and (adapter := sequences[0].adapter):
            adapter.upload()
            if self.chores_for_adapters:
                self.defer(self.chores_for_adapters)
                self.chores_for_adapters = None

    def abort(self, ticket: int) -> bool:
        if self._launched:  # if the step in flight faults, the request must still be a suspect
            self._launched.sampled.download.wait()
        return self._scheduler.abort(ticket)

    def tune(self, tune: Tune) -> None:
        self._runner.kernels.set_threads(tune.threads)
        self._pacer.max_sequences = tune.max_sequences
        self._pacer.watchdog_timeout = tune.watchdog_timeout

    def usage(self) -> Pong:
        return Pong(memory_used(self._runner.kernels.device), self._scheduler.cache.used_part)

    @torch.inference_mode()
    def step(self, announce: Announce = ignore) -> list[Event]:
        """Running out of memory shrinks the next step. Any other exception is a fault."""
        if self._chores:
            self._do_a_chore(self._chores)
        if failure := self._encode_a_tile():
            return [failure]
        batch, started = self._next_batch(), time.perf_counter()
        if news := self._scheduler.news():
            announce(news)
        if not batch.chunks:  # every running sequence waits for a tile or for its last token
            return self._read() or [Stepped([])]
        events: list[Event] = []
        try:
            with catching_out_of_memory():
                drawn = self._launched.sampled.tokens if self._launched else None
                logits = self._runner.forward(batch, drawn)  # [logit rows, vocab]
                events += self._read()
                self._sample(batch, logits, started)
        except OutOfMemory:
            events += self._read()
            events += self._after_out_of_memory(batch)
        if not self._overlaps:
            events += self._read()
        return events or [Stepped([])]

    def _do_a_chore(self, chores: Iterator[None]) -> None:
        if (began := time.perf_counter()) >= self._chore_due:
            if next(chores, False) is False:
                self._chores = None
            self._chore_due = 2 * time.perf_counter() - began if self._has_sequences else 0.0
        elif not self._has_sequences:
            time.sleep(0.01)  # the requests that it is to resume may still be on their way

    def _encode_a_tile(self) -> Rejected | None:
        """Encodes at most one image tile in a step, so that other streams keep moving."""
        blocked = (s for s in self._scheduler.running if s.tiles and not s.computable)
        if (sequence := next(blocked, None)) and (tile := sequence.next_tile):
            try:
                with catching_out_of_memory():
                    tile.features = tile.encode()
            except OutOfMemory:
                self._scheduler.abort(sequence.ticket)
                return does_not_fit(sequence.ticket)
        return None

    def _next_batch(self) -> Batch:
        running = self._scheduler.running
        depths = [each.computed for each in running if len(each.tokens) - each.computed > 1]
        streams, depth = len(running) - len(depths), max(depths, default=0)
        return self._scheduler.next_batch(self._pacer.allowance(streams=streams, depth=depth))

    def _sample(self, batch: Batch, logits: Tensor, started: float) -> None:
        """Launches the sampling, and leaves the scheduler ready to plan the next step."""
        sampled = self._sampler.sample(logits, batch)
        for chunk in batch.chunks:
            if not chunk.sequence.ended:
                self._scheduler.record(chunk)
        for sequence, row in sampled.draws.items():
            assert sequence.writer is not None
            if sequence.generated + 1 < sequence.writer.max_tokens:  # else this was its last token
                sequence.tokens.append(~row)
        self._launched = _Launched(batch, sampled, started)
        for index in self._scheduler.cache.indexes:
            with suppress(OutOfMemory), catching_out_of_memory():  # the step itself has fitted
                index.launch()

    def _read(self) -> list[Event]:
        """Waits for the step that is under way, if there is one, and records its results."""
        launched, self._launched = self._launched, None
        if launched is None:
            return []
        tokens, logprobs = self._sampler.results(launched.sampled)
        for index in self._scheduler.cache.indexes:
            index.enter()
        began, self._last_read = max(launched.started, self._last_read), time.perf_counter()
        self._pacer.after_step(launched.batch, self._last_read - began)
        return self._record(launched.sampled, tokens, logprobs)

    def _record(
        self, sampled: Sampled, tokens: list[int], logprobs: dict[int, Logprob]
    ) -> list[Event]:
        events: list[Event] = []
        for sequence, rows in sampled.prompt_rows.items():
            if sequence.prompt_scores and not sequence.ended:
                scores = sequence.prompt_scores.next_part([logprobs[row] for row in rows])
                events.append(Scored(sequence.ticket, scores, is_last=sequence in sampled.draws))
                if sequence in sampled.draws:
                    sequence.prompt_scores = None
        deltas, failures = [], {}
        for sequence, row in sampled.draws.items():
            if sequence.ended:
                continue
            try:
                deltas.append(_extend(sequence, tokens[row], logprobs.get(row)))
            except RequestError as error:
                failures[sequence.ticket] = Rejected.of(sequence.ticket, error)
                continue
            if deltas[-1].finish_reason:
                self._scheduler.finish(sequence)
        for ticket in failures:
            self._scheduler.abort(ticket)
        return [*events, Stepped(deltas), *failures.values()]

    def _after_out_of_memory(self, batch: Batch) -> list[Event]:
        if not self._scheduler.cache.layout.can_repeat_step:
            for chunk in reversed(batch.chunks):
                if chunk.sequence in self._scheduler.running:
                    self._scheduler.preempt(chunk.sequence)
        sequence = batch.chunks[0].sequence
        if self._pacer.after_out_of_memory(batch) or sequence.ended:
            return []
        self._scheduler.abort(sequence.ticket)
        return [does_not_fit(sequence.ticket)]


def _extend(sequence: Sequence, token: int, logprob: Logprob | None) -> Delta:
    """Appends a token. Raises `RequestError` if the request cannot go on."""
    writer, tokens = sequence.writer, sequence.tokens
    assert writer is not None
    if tokens[-1] < 0:
        tokens.pop()
    index = sequence.generated
    ticket, choice, cached = sequence.ticket, sequence.choice, 0 if index else sequence.cached
    if not writer.max_tokens:
        return Delta(ticket, choice, index, None, "", "length", None, cached)
    tokens.append(token)
    reading, finish = writer.push(token)
    logprob = logprob and writer.aligned(logprob)
    text, reasoning, calls = reading.text, reading.reasoning, tuple(reading.calls)
    return Delta(
        ticket, choice, index, token, text, finish, logprob, cached, reasoning, calls, writer.stop
    )
