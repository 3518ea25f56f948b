"""Hands out the KV cache's blocks, and finds prefixes that are already computed."""

from array import array
from collections import Counter, OrderedDict
from hashlib import blake2b

from engine_proc.cache.sequence import Sequence


class BlockPool:
    """A block is empty, or in use by some sequences, or idle with contents that may be reused."""

    def __init__(self, count: int, block_size: int, *, reuse: bool = True) -> None:
        self.block_size = block_size
        self._count = count
        self._reuse = reuse
        self._touched = 0  # blocks from here on have never been used, and take no host memory
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._users: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self._count - len(self._users)

    @property
    def used_part(self) -> float:
        return len(self._users) / self._count

    def admit(self, sequence: Sequence) -> bool:
        """Allocates all of a sequence's blocks, reusing a cached prefix. False if too few."""
        shared = []
        for index in range(sequence.first_logit // self.block_size if self._reuse else 0):
            if (block := self._block_of.get(self._digest(sequence, index))) is None:
                break
            shared.append(block)
        in_use = sum(block in self._users for block in shared)
        if self._blocks_for(sequence) - in_use > self.available:
            return False
        for block in shared:
            self._idle.pop(block, None)
            self._users[block] += 1
        sequence.blocks = array("i", shared)
        sequence.computed = sequence.cached = len(shared) * self.block_size
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Extends a sequence's blocks to cover its tokens, if there are enough."""
        if len(sequence.tokens) > len(sequence.blocks) * self.block_size:
            missing = self._blocks_for(sequence) - len(sequence.blocks)
            if missing > self.available:
                return False
            sequence.blocks.extend(self._take() for _ in range(missing))
        return True

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records progress, and offers the blocks that became full for reuse."""
        before, sequence.computed = sequence.computed // self.block_size, computed
        if not self._reuse or computed // self.block_size == before:
            return
        for index in range(before, computed // self.block_size):
            digest, block = self._digest(sequence, index), sequence.blocks[index]
            if self._block_of.setdefault(digest, block) == block:
                self._digest_of[block] = digest

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix is evicted after its suffix
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._digest_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        sequence.blocks, sequence.computed = array("i"), 0

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._touched < self._count:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._users[block] = 1
        return block

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        """Hashes a full block together with all the tokens and images before it."""
        digests, size = sequence.digests, self.block_size
        while len(digests) <= index:
            start = len(digests) * size
            parts = [*digests[-1:], array("i", sequence.tokens[start : start + size]).tobytes()]
            # All images have the same placeholder tokens.
            parts += [t.digest for t in sequence.tiles if start <= t.positions[0] < start + size]
            digests.append(blake2b(b"".join(parts), digest_size=16).digest())
        return digests[index]
