"""Lets models wait for the ledger."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import anyio

from gpu_share.footprint import DoesNotFit
from gpu_share.ledger import Lease, Ledger, Share


class MemoryAllocator:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._changed = anyio.Event()
        self._changing: Counter[str] = Counter()
        self._blocked: set[str] = set()

    @contextmanager
    def changing(self, model: str) -> Iterator[None]:
        """Marks a model whose claim may be about to shrink."""
        self._changing[model] += 1
        try:
            yield
        finally:
            self._changing -= Counter([model])
            self._notify()

    def claim_now(self, model: str, shares: Sequence[Share]) -> None:
        """Raises `DoesNotFit`."""
        self.ledger.claim(model, shares)
        self._notify()

    async def claim(self, model: str, shares: Sequence[Share]) -> None:
        """Shrinks go before growths: raises `DoesNotFit` only once no other change can help."""
        try:
            while True:
                try:
                    self.claim_now(model, shares)
                    return
                except DoesNotFit:
                    self._blocked.add(model)
                    if self._blocked.issuperset(self._changing):
                        raise
                await self._changed.wait()
        finally:
            self._blocked.discard(model)

    async def acquire(self, *leases: Lease) -> None:
        """All or nothing. They queue in one go, so every device has the same order of models."""
        for lease in leases:
            self.ledger.request(lease)
        try:
            while not all(lease.granted for lease in leases):
                await self._changed.wait()
        except BaseException:
            for lease in leases:
                self.release(lease)
            raise

    def borrow(self, leases: Sequence[Lease]) -> bool:
        """All at once from spare memory, or none."""
        granted = [lease for lease in leases if self.ledger.borrow(lease)]
        if len(granted) == len(leases):
            return True
        for lease in granted:
            self.release(lease)
        return False

    def release(self, lease: Lease) -> None:
        self.ledger.release(lease)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
