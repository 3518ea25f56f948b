"""Continuous batching, with chunked prefill and preemption by recompute."""

from collections import deque
from dataclasses import dataclass

from engine_proc.batching.blocks import BlockPool
from engine_proc.batching.sequence import Batch, Chunk, Sequence


@dataclass(frozen=True, slots=True)
class Allowance:
    """Limits on one step, below the scheduler's own."""

    sequences: int
    prefill_tokens: int


class Scheduler:
    """Serves in order of arrival. The pool must hold the longest sequence alone."""

    def __init__(
        self, pool: BlockPool, *, max_sequences: int, max_tokens: int, max_logit_rows: int
    ) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._max_sequences = min(max_sequences, max_tokens)
        self._max_tokens = max_tokens
        self._max_logit_rows = max_logit_rows

    def next_batch(self, allowance: Allowance) -> Batch:
        """Every decoding sequence, and as much prefill as the allowance leaves room for."""
        limit = min(self._max_sequences, allowance.sequences)
        self._make_room(limit)
        chunks = [_chunk(sequence, 1) for sequence in self.running if sequence.uncomputed == 1]
        tokens = min(self._max_tokens - len(chunks), allowance.prefill_tokens)
        rows = self._max_logit_rows - len(chunks)
        prefilling = deque(sequence for sequence in self.running if sequence.uncomputed > 1)
        while tokens > 0 and rows > 0:
            sequence = prefilling.popleft() if prefilling else self._admit(limit)
            if sequence is None:
                break
            chunk = _chunk(sequence, min(tokens, sequence.first_logit + rows - sequence.computed))
            chunks.append(chunk)
            tokens -= chunk.stop - chunk.start
            rows -= chunk.logit_rows
        return Batch([chunk for chunk in chunks if chunk.stop > chunk.start])

    def record(self, chunk: Chunk) -> None:
        self.pool.advance(chunk.sequence, chunk.stop)
        for tile in chunk.sequence.tiles:
            if tile.positions[-1] < chunk.stop:
                tile.features = None

    def finish(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)

    def abort(self, ticket: int) -> bool:
        """Drops a request's sequences. Says whether there were any."""
        before = len(self.waiting) + len(self.running)
        self.waiting = deque(sequence for sequence in self.waiting if sequence.ticket != ticket)
        for sequence in [sequence for sequence in self.running if sequence.ticket == ticket]:
            self.finish(sequence)
        return len(self.waiting) + len(self.running) < before

    def preempt(self) -> None:
        """Sends the youngest running sequence back to the head of the queue."""
        self.waiting.appendleft(self.running.pop())
        self.pool.release(self.waiting[0])

    def _make_room(self, limit: int) -> None:
        index = 0
        while index < len(self.running):
            if index < limit and self.pool.grow(self.running[index]):
                index += 1
            else:
                self.preempt()

    def _admit(self, limit: int) -> Sequence | None:
        if not self.waiting or len(self.running) >= limit:
            return None
        sequence = self.waiting[0]
        sibling = self.running[-1] if self.running else None
        if sibling and sibling.ticket == sequence.ticket:
            shared = sibling.prompt_length - self.pool.block_size
            if sibling.computed < shared or sibling.prompt_logprobs is not None:
                return None  # once that one has read the prompt, this one finds it in the cache
        if not self.pool.admit(sequence):
            return None
        self.running.append(self.waiting.popleft())
        return sequence


def _chunk(sequence: Sequence, most: int) -> Chunk:
    start = sequence.computed
    return Chunk(sequence, start, start + min(most, sequence.computable), sequence.first_logit)
