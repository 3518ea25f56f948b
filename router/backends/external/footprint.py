"""What another server takes of the machine, as far as that can be seen from outside."""

import contextlib
import os
from hashlib import blake2b
from pathlib import Path

import psutil

from engine_proc.protocol import stamp
from gpu_share.devices import Device
from gpu_share.nvml import memory_by_process
from router.backends.handle import CommandSpec

_WEIGHT_FILES = (".gguf", ".safetensors", ".bin", ".pt", ".onnx")


def memory_used(tree: list[psutil.Process], device: Device) -> int | None:
    """Returns None for a GPU on which the driver lists none of these processes."""
    if not device.is_cuda:
        return sum(_resident(each, is_alone=len(tree) == 1) for each in tree)
    listed = memory_by_process(device.uuid) if device.uuid else {}
    sizes = [listed[each.pid] for each in tree if each.pid in listed]
    return sum(sizes) if sizes else None


def _resident(process: psutil.Process, *, is_alone: bool) -> int:
    """Workers share pages, which their proportional sizes count once. Those are slower to read."""
    with contextlib.suppress(psutil.Error):
        with contextlib.suppress(psutil.AccessDenied):
            if not is_alone:
                return int(process.memory_full_info().pss)
        return int(process.memory_info().rss)
    return 0


def weights_stamp(spec: CommandSpec) -> str:
    """Changes with the files of weights that the arguments name, directly or by their folder."""
    files: list[Path] = []
    for word in filter(None, (word.rpartition("=")[2] for word in spec.arguments[1:])):
        path = Path(spec.folder, word)
        with contextlib.suppress(OSError):
            files += sorted(path.iterdir()) if os.path.isdir(path) else [path]
    stamps = [(path.name, stamp(path)) for path in files if path.suffix in _WEIGHT_FILES]
    return blake2b(repr(stamps).encode(), digest_size=8).hexdigest()
