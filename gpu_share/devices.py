"""Finds this machine's devices without touching CUDA, which would poison a later fork."""

import importlib.metadata
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil
import pynvml

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    name: str  # "cpu" or "cuda:N"
    memory: int
    uuid: str | None = None  # how a child selects exactly this GPU
    node: str | None = None  # in a cluster

    @property
    def key(self) -> str:
        """Its name in the ledger."""
        return device_key(self.node, self.name)

    @property
    def is_cuda(self) -> bool:
        return self.name != "cpu"


def device_key(node: str | None, name: str) -> str:
    return f"{node}/{name}" if node else name


def detect_devices() -> dict[str, Device]:
    """The CPU, and the GPUs that the installed torch can use."""
    limits = [int(words[0]) for words in _limits("memory.max", "memory/memory.limit_in_bytes")]
    devices = [Device("cpu", min([psutil.virtual_memory().total, *limits]))]
    if not importlib.metadata.version("torch").endswith("+cpu"):
        devices += visible_gpus(_installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return {device.name: device for device in devices}


def visible_gpus(installed: list[tuple[str, int]], visible: str | None) -> list[Device]:
    """Numbers (uuid, memory) pairs as CUDA would, given the value of CUDA_VISIBLE_DEVICES."""

    def matches(word: str) -> list[tuple[str, int]]:
        if word.isdecimal():
            return installed[int(word) : int(word) + 1]
        return [gpu for gpu in installed if word and gpu[0].startswith(word)]

    chosen = installed
    if visible is not None:  # CUDA stops at the first entry that names no device
        found = takewhile(bool, (matches(word.strip()) for word in visible.split(",")))
        chosen = [gpus[0] for gpus in found]
    return [Device(f"cuda:{index}", memory, uuid) for index, (uuid, memory) in enumerate(chosen)]


def usable_cores() -> int:
    """Physical cores, limited by affinity and by a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in _limits("cpu.max")]
    return int(min(allowed, psutil.cpu_count(logical=False) or os.cpu_count() or 1, *quotas))


def mps_is_running() -> bool:
    """Whether engines would share an MPS server, through which one's fault reaches them all."""
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def _installed_gpus() -> list[tuple[str, int]]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        return [
            (pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).total)
            for handle in handles
        ]
    finally:
        pynvml.nvmlShutdown()


def _limits(*names: str) -> Iterator[list[str]]:
    """The words of each limit that is set on this process's cgroup or on one above it."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    own = Path(membership.read_text().splitlines()[-1].split(":", 2)[2].lstrip("/"))
    for group in (own, *own.parents):
        for path in (_CGROUPS / group / name for name in names):
            if path.exists() and (words := path.read_text().split())[0] != "max":
                yield words
