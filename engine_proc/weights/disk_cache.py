"""Keeps packed weights on disk, so that a wake or a cold start only copies them.

An entry is a region's bytes, a description in JSON, and that description's length and hash. The
description has a hash of each piece of the bytes. An entry is copied, never mapped, so what has
been checked cannot change afterwards.
"""

import fcntl
import os
import shutil
import struct
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from engine_proc.memory.region import Region
from engine_proc.protocol import WeightCache
from gpu_share.sizes import GIB, MIB, format_bytes

_PIECE = 32 * MIB
_READ_BYTES = MIB // 2  # little enough to be hashed while it is in the processor's cache
_TRAILER = struct.Struct("<QQ")
_LEFT_FREE = 2 * GIB
_WRITE_SECONDS = 60  # the engine is not ready until the entry has been written


class DiskCache:
    """No failure of the disk stops a load. Each is printed, and the files are used instead."""

    def __init__(self, settings: WeightCache, key: str) -> None:
        self._folder, self._limit = Path(settings.folder), settings.size
        self._key = key
        self._path = self._folder / f"{key}.weights"

    def read(self, new_region: Callable[[int], Region]) -> tuple[Region, Any] | None:
        """Returns a sealed region and its manifest, or None if there is no sound entry."""
        try:
            with self._path.open("rb") as file:
                key, size, hashes, manifest = _read_description(file)
                if key != self._key:
                    raise ValueError("it holds other weights")
                region = new_region(size)
                if _copy(file, region.take(size)) != hashes:
                    raise ValueError("its weights are damaged")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            print(f"{self._path} is not used: {error}", file=sys.stderr)
            return None
        with suppress(OSError):
            os.utime(self._path)  # eviction goes by this time
        region.seal()
        return region, manifest

    def write(self, region: Region, manifest: Any) -> None:
        deadline, hashes = time.monotonic() + _WRITE_SECONDS, []
        try:
            with self._new_entry(region.used) as file:
                for piece in region.view(0, region.used).split(_PIECE):
                    data = piece.cpu().numpy().data
                    hashes.append(xxh3_64_intdigest(data))
                    file.write(data)
                    if time.monotonic() > deadline:
                        raise OSError(f"writing them takes more than {_WRITE_SECONDS} s")
                text = orjson.dumps([self._key, region.used, hashes, manifest])
                file.write(text + _TRAILER.pack(len(text), xxh3_64_intdigest(text)))
        except OSError as error:
            print(f"the packed weights are not cached in {self._folder}: {error}", file=sys.stderr)

    @contextmanager
    def _new_entry(self, size: int) -> Iterator[BinaryIO]:
        """The entry gets its name once it is whole. Until then, its writer holds a lock on it."""
        if size > self._limit:
            raise OSError(f"they are larger than weight_cache ({format_bytes(self._limit)})")
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        draft = self._path.with_suffix(f".{os.getpid()}.draft")
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._make_room(size)
            file = draft.open("wb")
            fcntl.flock(file, fcntl.LOCK_EX)
            file.truncate(size)  # so that other writers count it
        try:
            with file:
                yield file
                file.flush()
                draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Removes dead drafts, this model's stale entries, and then the least recently used."""
        model = self._key.partition("-")[0]
        for path in (*self._folder.glob("*.draft"), *self._folder.glob(f"{model}-*.weights")):
            _remove_unless_locked(path)
        found = {path: path.stat() for path in self._folder.glob("*-*.*")}
        held = sum(status.st_size for status in found.values())
        for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
            if held + size > self._limit and _remove_unless_locked(path):
                held -= found[path].st_size
        if held + size > self._limit:
            raise OSError("other engines are filling the cache")
        if shutil.disk_usage(self._folder).free - size < _LEFT_FREE:
            raise OSError(f"they would leave less than {format_bytes(_LEFT_FREE)} of the disk")


def _remove_unless_locked(path: Path) -> bool:
    with suppress(BlockingIOError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()
        return True
    return False


def _read_description(file: BinaryIO) -> Any:
    end = file.seek(-_TRAILER.size, os.SEEK_END)
    length, expected = _TRAILER.unpack(file.read(_TRAILER.size))
    text = os.pread(file.fileno(), length, end - length) if length <= min(end, _PIECE) else b""
    if xxh3_64_intdigest(text) != expected:
        raise ValueError("its description is damaged")
    return orjson.loads(text)


def _copy(file: BinaryIO, memory: Tensor) -> list[int]:
    """Fills `memory` from the file's start, and returns the hash of each piece."""
    is_on_host = memory.is_cpu

    @torch.inference_mode()
    def copy_piece(index: int, piece: Tensor) -> int:
        staged = piece if is_on_host else torch.empty(len(piece), dtype=torch.uint8)
        data, digest = staged.numpy().data, xxh3_64()
        for start in range(0, len(data), _READ_BYTES):
            part = data[start : start + _READ_BYTES]
            os.preadv(file.fileno(), [part], index * _PIECE + start)
            digest.update(part)
        if not is_on_host:
            piece.copy_(staged)
        return digest.intdigest()

    pieces = memory.split(_PIECE)
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as threads:
        return list(threads.map(copy_piece, range(len(pieces)), pieces))
