"""A region is device memory that lasts for as long as any process holds its file descriptors."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from gpu_share.footprint import DoesNotFit
from gpu_share.sizes import format_bytes

_ALIGNMENT = 256

Chunk = tuple[int, int]
"""A descriptor, and the bytes that it stands for."""


class NoRegions(Exception):
    """Says why this system cannot make a region."""


class Region(ABC):
    """One range of addresses, which is handed out from its start.

    It owns its descriptors, and is unmapped when its last tensor has been freed.
    """

    def __init__(self, address: int, capacity: int, chunks: list[Chunk]) -> None:
        self.address = address
        self.chunks = chunks
        self.used = 0
        self._capacity = capacity

    def take(self, count: int) -> Tensor:
        """Returns the next bytes, which in a new region are zeros."""
        start = self.used
        if start + count > self._capacity:
            raise DoesNotFit(
                f"its weights need more than its share of {format_bytes(self._capacity)}. "
                "Raise memory or memory_fraction."
            )
        self.used = round_up(start + count, _ALIGNMENT)
        self._back(self.used)
        return self.view(start, count)

    def view(self, start: int, count: int) -> Tensor:
        return self._tensor(_Span(self, self.address + start, count))

    @abstractmethod
    def seal(self) -> None:
        """Makes it read-only, so that a stray write faults and damages nothing."""

    @abstractmethod
    def _back(self, size: int) -> None:
        """Makes sure that there is memory behind the first `size` bytes."""

    @abstractmethod
    def _tensor(self, span: Any) -> Tensor: ...


class _Span:
    """What NumPy and torch take as an array. The tensor keeps this alive, and so the region."""

    def __init__(self, region: Region, address: int, count: int) -> None:
        self._region = region
        interface = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__array_interface__ = self.__cuda_array_interface__ = interface


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
