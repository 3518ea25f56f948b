"""Hands out the blocks of one cache, and finds those whose contents can be reused."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is empty, or in use by some sequences, or idle with contents that may be reused."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._touched = 0  # blocks from here on have never been used, and take no host memory
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._users: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    def has_room(self, blocks: int, shared: Iterable[int]) -> bool:
        """Whether a sequence can have so many blocks, `shared` among them."""
        return blocks - sum(block in self._users for block in shared) <= self.available

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._touched < self.count:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._users[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._digest_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a block for reuse. It must not be written again."""
        if self._block_of.setdefault(digest, block) == block:
            self._digest_of[block] = digest

    def withdraw(self, digest: bytes) -> None:
        if (block := self._block_of.pop(digest, None)) is not None:
            del self._digest_of[block]
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)
