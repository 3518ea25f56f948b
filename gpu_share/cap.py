"""The memory cap as an engine applies it to itself. The only module here that loads torch."""

import ctypes
import gc
import os
import sys

import psutil
import torch

from gpu_share.devices import Device
from gpu_share.footprint import CUDA_CONTEXT_BYTES


def apply_cap(device: Device, budget: int) -> torch.device:
    """Selects the device and limits its allocator. Must come before any other CUDA call.

    Host memory has no such allocator: there the router watches the engine's resident size.
    """
    if not device.is_cuda:
        return torch.device("cpu")
    os.environ["CUDA_VISIBLE_DEVICES"] = device.uuid or device.name.removeprefix("cuda:")
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1, (budget - CUDA_CONTEXT_BYTES) / total), 0)
    return torch.device("cuda", 0)


def settled_memory(device: torch.device) -> int:
    """`memory_used`, after giving back the freed heap that loading leaves behind."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    return memory_used(device)


def memory_used(device: torch.device) -> int:
    """What counts against the share."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device) + CUDA_CONTEXT_BYTES
    return psutil.Process().memory_info().rss
