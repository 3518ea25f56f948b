"""Gives each sequence its blocks and its recurrent state, and finds the prefixes that are cached.

There is a pool of blocks for the layers that see the whole context, and one for each length of
window. A window's blocks are released once they fall behind it. A recurrent state cannot be cut
back to a prefix, so snapshots of it are kept at the positions where a later prompt is likely to
diverge.

If the cache outlives the engine, each pool has an index, from which the next engine adopts blocks.
"""

import sys
from array import array
from collections.abc import Iterable
from itertools import product, takewhile, zip_longest

from engine_proc.cache.blocks import BlockPool
from engine_proc.cache.digests import block_digest, partial_digest
from engine_proc.cache.index import BlockIndex
from engine_proc.cache.layout import CacheLayout, PoolSizes, Window
from engine_proc.cache.sequence import NO_SLOT, Sequence

# A prompt's snapshot is taken at least this many tokens before its end. A chat template ends a
# prompt with a few tokens that the next turn's prompt may not repeat.
_PROMPT_TAIL = 8
_RELEASED = -1
_ENTRY_TOKENS = 8  # a block's index entry is updated each time it gains this many tokens


class CacheManager:
    def __init__(
        self, layout: CacheLayout, sizes: PoolSizes, indexes: Iterable[BlockIndex] = ()
    ) -> None:
        """`indexes` is empty, or has one for each of `sizes.counts`."""
        self.layout = layout
        self.indexes = list(indexes)
        self._size = layout.block_size
        self._pools = [BlockPool(*each) for each in zip_longest(sizes.counts, self.indexes)]
        self._blocks, *windows, self._slots = self._pools
        self._windows = list(zip(layout.windows, windows, strict=True))

    @property
    def used_part(self) -> float:
        """The fraction of the fullest pool that is in use."""
        return max(1 - pool.available / pool.count for pool in self._pools)

    def is_stale(self, sequence: Sequence) -> bool:
        """Whether the sequence has grown past a length at which all its keys change."""
        return self.layout.variant is not None and self.layout.variant(sequence) != sequence.variant

    def admit(self, sequence: Sequence) -> bool:
        """Allocates what a sequence needs to start, reusing a cached prefix. False if it cannot."""
        self._refresh_variant(sequence)
        self._verify(sequence)
        blocks = self._known_blocks(sequence)
        known, reused = len(blocks), self._reusable(sequence.digests[: len(blocks)])
        digests, total = sequence.digests[:reused], self.layout.blocks_for(len(sequence.tokens))
        windows = []
        for window, pool in self._windows:
            first = self._first_block(window, reused * self._size)
            windows.append([pool.find(digest) or 0 for digest in digests[first:]])
            if not pool.has_room(
                min(total - first, self.layout.window_blocks(window)), windows[-1]
            ):
                return False
        images = len(sequence.tiles) * self.layout.keeps_images
        if not self._blocks.has_room(total, blocks[:reused]):
            return False
        if self._slots.available < images + self.layout.recurrent:
            return False

        self._blocks.share(blocks[:reused])
        sequence.blocks = array("i", blocks[:reused])
        sequence.computed = sequence.cached = reused * self._size
        for (_, pool), shared in zip(self._windows, windows, strict=True):
            pool.share(shared)
            sequence.window_blocks.append(array("i", [_RELEASED] * (reused - len(shared)) + shared))
        if self.layout.recurrent:
            self._start_state(sequence, known)
        elif self.indexes and reused == known:
            self._continue_block(sequence)
        sequence.image_slots = [self._slots.take() for _ in range(images)]
        return self.grow(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Forgets all that is cached of a new sequence, so that it is computed from its start."""
        self._refresh_variant(sequence)
        full = len(sequence.tokens) // self._size
        digests = [self._digest(sequence, index) for index in range(full)]
        for index in range(full + 1):
            digests += self._partial_digests(sequence, index).values()
        for pool, digest in product(self._pools, digests):
            pool.withdraw(digest)

    def grow(self, sequence: Sequence) -> bool:
        """Allocates blocks for a sequence's new tokens. Returns False if there are too few.

        The pools of sliding windows only have to cover its smallest possible next chunk.
        """
        if len(sequence.tokens) > len(sequence.blocks) * self._size:
            missing = self.layout.blocks_for(len(sequence.tokens)) - len(sequence.blocks)
            if missing > self._blocks.available:
                return False
            sequence.blocks.extend(self._blocks.take() for _ in range(missing))
        if not self._windows:
            return True
        stop = min(sequence.least_stop, len(sequence.tokens))
        return self._extend_windows(sequence, stop) == stop

    def prepare(self, sequence: Sequence, stop: int) -> int:
        """Gets ready for a chunk that goes up to `stop`, and returns how far it can go."""
        if self.layout.recurrent:
            if self._is_snapshot_due(sequence):
                self._take_snapshot(sequence)
            stop = min([stop, *(at for at in sequence.snapshot_at if at > sequence.computed)])
        return self._extend_windows(sequence, stop) if self._windows else stop

    def reserve_guesses(self, sequence: Sequence, count: int) -> int:
        """Allocates room for up to `count` guesses after a sequence's tokens. Returns how many fit.

        A recurrent state cannot be cut back, so the step writes to a second slot. If a guess is
        wrong, the sequence does not advance, and its next step starts from the first slot again.
        """
        layout, known = self.layout, len(sequence.tokens)
        stop = min(known + count, (len(sequence.blocks) + self._blocks.available) * self._size)
        if layout.recurrent:  # a snapshot is due where a block ends, so no step may pass that
            stop = min(stop, (sequence.computed // self._size + 1) * self._size)
        # Guesses must not cross the length at which all of the sequence's keys change.
        if known <= layout.variant_length:
            stop = min(stop, layout.variant_length)
        needs_slot = layout.recurrent and sequence.source_slot == NO_SLOT
        if stop <= known or (needs_slot and not self._slots.available):
            return 0
        if (stop := self._extend_windows(sequence, stop)) <= known:
            return 0
        missing = layout.blocks_for(stop) - len(sequence.blocks)
        sequence.blocks.extend(self._blocks.take() for _ in range(missing))
        if needs_slot:
            sequence.source_slot, sequence.slot = sequence.slot, self._slots.take()
        return stop - known

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records progress, offers the blocks that became full, and releases those left behind."""
        before, sequence.computed = sequence.computed, computed
        if sequence.source_slot != NO_SLOT:
            self._slots.release([sequence.source_slot])
            sequence.source_slot = NO_SLOT
        if computed // self._size != before // self._size and self.layout.batches:
            for index in range(before // self._size, computed // self._size):
                digest = self._digest(sequence, index)
                self._blocks.publish(sequence.blocks[index], digest)
                for (_, pool), table in zip(self._windows, sequence.window_blocks, strict=True):
                    pool.publish(table[index], digest)
        if computed // _ENTRY_TOKENS != before // _ENTRY_TOKENS and self.indexes:
            self._note(sequence, before)
        for (window, pool), table in zip(self._windows, sequence.window_blocks, strict=True):
            for index in range(*(self._first_block(window, at) for at in (before, computed))):
                pool.release([table[index]])
                table[index] = _RELEASED

    def release(self, sequence: Sequence) -> None:
        self._blocks.release(reversed(sequence.blocks))  # a prefix is evicted after its suffix
        for (_, pool), table in zip(self._windows, sequence.window_blocks, strict=False):
            pool.release(block for block in reversed(table) if block != _RELEASED)
        slots = (sequence.source_slot, sequence.slot, *sequence.image_slots)
        self._slots.release(slot for slot in slots if slot != NO_SLOT)
        sequence.blocks, sequence.window_blocks, sequence.computed = array("i"), [], 0
        sequence.slot, sequence.source_slot, sequence.image_slots = NO_SLOT, NO_SLOT, []
        for tile in sequence.tiles:
            tile.features = None

    def _reusable(self, digests: list[bytes]) -> int:
        """Returns the longest prefix, in blocks, whose windows and recurrent state are cached."""
        ends = range(1, len(digests) + 1)
        usable = [not self.layout.recurrent or self._slots.find(d) is not None for d in digests]
        for window, pool in self._windows:
            gap = 0  # where the blocks that are all cached begin
            for end in ends:
                gap = end if pool.find(digests[end - 1]) is None else gap
                usable[end - 1] &= gap <= self._first_block(window, end * self._size)
        return next((end for end in reversed(ends) if usable[end - 1]), 0)

    def _start_state(self, sequence: Sequence, known: int) -> None:
        """Gives a sequence its state slot, and plans the snapshots of its prompt.

        The first `known` blocks of the prompt have been seen before, so other prompts are likely to
        share that prefix. One snapshot goes there, and one near the prompt's end.
        """
        prompt_end = max(0, len(sequence.tokens) - _PROMPT_TAIL) // self._size
        sequence.snapshot_at = (known * self._size, prompt_end * self._size)
        if sequence.computed:
            digest = sequence.digests[sequence.computed // self._size - 1]
            snapshot = self._slots.find(digest) or 0
            self._slots.share([snapshot])
            if not self._slots.available:  # there is no room for a copy
                self._slots.withdraw(digest)
                sequence.slot = snapshot
                return
            sequence.source_slot = snapshot
        sequence.slot = self._slots.take()

    def _is_snapshot_due(self, sequence: Sequence) -> bool:
        at = sequence.computed
        is_wanted = at >= sequence.prompt_length or at in sequence.snapshot_at
        return at > 0 and at % self._size == 0 and is_wanted

    def _take_snapshot(self, sequence: Sequence) -> None:
        """Leaves the state in its slot, and has the next step write to another. Nothing is copied.

        Of the snapshots in an answer, only the latest is kept.
        """
        digest = self._digest(sequence, sequence.computed // self._size - 1)
        if sequence.source_slot == NO_SLOT and self._slots.find(digest) is None:
            if sequence.computed >= sequence.prompt_length:
                self._slots.withdraw(sequence.last_snapshot)
                sequence.last_snapshot = digest
            if self._slots.available:
                self._slots.publish(sequence.slot, digest)
                sequence.source_slot, sequence.slot = sequence.slot, self._slots.take()
        if self._slots.index:  # without a snapshot, the next step overwrites what was entered
            self._slots.index.invalidate(sequence.slot)

    def _extend_windows(self, sequence: Sequence, stop: int) -> int:
        for (_, pool), table in zip(self._windows, sequence.window_blocks, strict=True):
            stop = min(stop, (len(table) + pool.available) * self._size)
        for (_, pool), table in zip(self._windows, sequence.window_blocks, strict=True):
            while len(table) * self._size < stop:
                table.append(pool.take())
        return stop

    def _first_block(self, window: Window, position: int) -> int:
        return window.first_seen(position) // self._size

    def _refresh_variant(self, sequence: Sequence) -> None:
        if self.layout.variant and self.is_stale(sequence):
            sequence.variant, sequence.digests = self.layout.variant(sequence), []

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        return block_digest(sequence, index, self._size)

    def _partial_digests(self, sequence: Sequence, index: int) -> dict[int, bytes]:
        """Returns the digests under which a block may be in an index before it is full."""
        most = min(self._size - 1, sequence.first_logit - index * self._size)
        counts = range(_ENTRY_TOKENS, most + 1, _ENTRY_TOKENS)
        return {count: partial_digest(sequence, index, self._size, count) for count in counts}

    def _verify(self, sequence: Sequence) -> None:
        """Verifies the checksums of the adopted blocks that a sequence is about to reuse.

        If one is damaged, all unverified blocks are dropped, because the previous engine may have
        computed them from the damaged one.
        """
        if not any(index.unverified for index in self.indexes):
            return
        known = len(self._known_blocks(sequence))
        digests = [*sequence.digests[:known], *self._partial_digests(sequence, known).values()]
        found = [{pool.find(digest) for digest in digests} for pool in self._pools]
        due = [
            (index, index.unverified & own) for index, own in zip(self.indexes, found, strict=True)
        ]
        if all(index.verify(blocks) for index, blocks in due):
            for index, blocks in due:
                index.unverified -= blocks
        else:
            print("the KV cache of the engine before is damaged, and is not used", file=sys.stderr)
            for pool in self._pools:
                pool.withdraw_unverified()

    def _known_blocks(self, sequence: Sequence) -> list[int]:
        most = sequence.first_logit // self._size if self.layout.batches else 0
        found = (self._blocks.find(self._digest(sequence, index)) for index in range(most))
        return [block or 0 for block in takewhile(lambda block: block is not None, found)]

    def _continue_block(self, sequence: Sequence) -> None:
        """Reuses the block that this sequence had partly filled in the previous engine, if any."""
        pools, tables = self._pools[:-1], (sequence.blocks, *sequence.window_blocks)
        for count, digest in self._partial_digests(sequence, len(sequence.blocks)).items():
            if None not in (blocks := [pool.find(digest) for pool in pools]):
                for pool, table, block in zip(pools, tables, blocks, strict=True):
                    table.append(block or 0)
                    pool.share(table[-1:])
                    pool.withdraw(digest)  # it will be written again
                self.advance(sequence, sequence.computed + count)
                return

    def _note(self, sequence: Sequence, before: int) -> None:
        """Notes in the indexes the blocks that a sequence has written since position `before`."""
        size, stop = self._size, sequence.computed // _ENTRY_TOKENS * _ENTRY_TOKENS
        pools = list(zip(self._pools, (sequence.blocks, *sequence.window_blocks), strict=False))
        for index in range(before // size, -(-stop // size)):
            tokens = min(size, stop - index * size)
            if tokens == size:
                digest = self._digest(sequence, index)
            elif self.layout.recurrent:  # its state is kept only where a block ends
                break
            else:
                digest = partial_digest(sequence, index, size, tokens)
            for pool, table in pools:
                pool.note(table[index], digest, tokens)
        if self.layout.recurrent and self._is_snapshot_due(sequence):
            self._slots.note(sequence.slot, sequence.digests[stop // size - 1], size)
