"""Continuous batching, with chunked prefill and preemption by recompute."""

from collections import deque
from dataclasses import dataclass

from engine_proc.cache.manager import CacheManager
from engine_proc.cache.sequence import Batch, Chunk, Sequence


@dataclass(frozen=True, slots=True)
class Allowance:
    """Limits on one step, below the scheduler's own."""

    sequences: int
    prefill_tokens: int


class Scheduler:
    """Serves in order of arrival. The cache must hold the longest sequence alone."""

    def __init__(
        self, cache: CacheManager, *, max_sequences: int, max_tokens: int, max_logit_rows: int
    ) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._max_sequences = min(max_sequences, max_tokens)
        self._max_tokens = max_tokens
        self._max_logit_rows = max_logit_rows

    def next_batch(self, allowance: Allowance) -> Batch:
        """Schedules every decoding sequence, and as much prefill as the allowance permits."""
        limit = min(self._max_sequences, allowance.sequences)
        self._make_room(limit)
        chunks, prefilling = [], deque[Sequence]()
        for each in self.running:
            if (uncomputed := each.uncomputed) > 1:
                prefilling.append(each)
            elif uncomputed:  # if not, it only waits for its last token to be read
                chunks.append(self._chunk(each, 1))
        tokens = min(self._max_tokens - len(chunks), allowance.prefill_tokens)
        rows = self._max_logit_rows - len(chunks)
        allowed = tokens
        while tokens > 0 and rows > 0:
            sequence = prefilling.popleft() if prefilling else self._admit(limit)
            if sequence is None:
                break
            chunk = self._chunk(
                sequence, min(tokens, sequence.first_logit + rows - sequence.computed)
            )
            if allowed > tokens < chunk.stop - chunk.start:  # a large image waits to go first
                break
            chunks.append(chunk)
            tokens -= chunk.stop - chunk.start
            rows -= chunk.logit_rows
        return Batch([chunk for chunk in chunks if chunk.stop > chunk.start])

    def record(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        self.cache.advance(sequence, chunk.stop)
        if sequence.scored is not None:
            sequence.scored = None if chunk.is_last else max(sequence.scored, chunk.stop + 1)
        for tile in sequence.tiles:
            if tile.span.stop <= chunk.stop:
                tile.features = None

    def finish(self, sequence: Sequence) -> None:
        """Frees a sequence. It may be waiting, if it was preempted during its last step."""
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.cache.release(sequence)
        sequence.ended = True

    def abort(self, ticket: int) -> bool:
        """Drops a request's sequences, and returns whether there were any."""
        own = [sequence for sequence in (*self.running, *self.waiting) if sequence.ticket == ticket]
        for sequence in own:
            self.finish(sequence)
        return bool(own)

    def preempt(self, sequence: Sequence | None = None) -> None:
        """Sends a running sequence, by default the youngest, back to the head of the queue."""
        self.waiting.appendleft(self.running.pop(self.running.index(sequence) if sequence else -1))
        self.cache.release(self.waiting[0])

    def _make_room(self, limit: int) -> None:
        while len(self.running) > limit:
            self.preempt()
        if self.cache.layout.variant:
            for sequence in list(filter(self.cache.is_stale, reversed(self.running))):
                self.preempt(sequence)
        for sequence in self.running:  # a preemption removes the last item of this list
            while sequence.blocks and not self.cache.grow(sequence):
                self.preempt()

    def _admit(self, limit: int) -> Sequence | None:
        if not self.waiting or len(self.running) >= limit:
            return None
        sequence = self.waiting[0]
        sibling = self.running[-1] if self.running else None
        if sibling and sibling.ticket == sequence.ticket:
            shared = sibling.prompt_length - self.cache.layout.block_size
            if sibling.computed < shared or sibling.prompt_scores:
                return None  # it waits, and then finds its sibling's prompt in the cache
        if not self.cache.admit(sequence):
            return None
        self.running.append(self.waiting.popleft())
        return sequence

    def _chunk(self, sequence: Sequence, most: int) -> Chunk:
        """An image whose tokens see one another is never cut, so a chunk may go past `most`."""
        start = sequence.computed
        stop = start + (
            most if most == 1 and not sequence.tiles else min(most, sequence.computable)
        )
        stop = self.cache.prepare(sequence, stop)
        if sequence.tiles and stop > start and (image := sequence.image_around(stop)):
            stop = image.start if image.start > start else image.stop
        return Chunk(sequence, start, stop, sequence.first_logit)
