"""An LRU cache with a limit in bytes."""

from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_ENTRY_BYTES = 1024  # of Python's own objects


class LruCache(Generic[Key, Value]):
    def __init__(self, limit: int) -> None:
        self._limit = self._free = limit
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Key, value: Value, size: int) -> None:
        """The key must be new."""
        if (size := size + _ENTRY_BYTES) <= self._limit:
            self._entries[key] = (value, size)
            self._free -= size
        while self._free < 0:
            self._free += self._entries.popitem(last=False)[1][1]
