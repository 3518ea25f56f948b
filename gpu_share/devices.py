"""Finds this machine's devices without touching CUDA, which would poison a later fork."""

import importlib.metadata
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpu_share.nvml import Gpu, installed_gpus

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    name: str  # "cpu" or "cuda:N"
    memory: int
    uuid: str | None = None  # how a child selects exactly this GPU
    node: str | None = None  # in a cluster
    problem: str | None = None  # why a GPU cannot be used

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
    """The CPU, and the GPUs that the installed torch would see, usable or not."""
    limits = [int(words[0]) for words in _limits("memory.max", "memory/memory.limit_in_bytes")]
    devices = [Device("cpu", min([psutil.virtual_memory().total, *limits]))]
    if _torch_has_cuda():
        visible = visible_gpus(installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        for index, gpu in enumerate(visible):
            memory = 0 if gpu.problem else gpu.memory or devices[0].memory
            devices.append(Device(f"cuda:{index}", memory, gpu.uuid, problem=gpu.problem))
    return {device.name: device for device in devices}


def why_no_gpu() -> str | None:
    """For a machine that has a GPU of which `detect_devices` says nothing."""
    installed, visible = installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if installed and not _torch_has_cuda():
        return "this machine has an NVIDIA GPU, but the installed torch is built without CUDA"
    if installed and not visible_gpus(installed, visible):
        return f"this machine has an NVIDIA GPU, but CUDA_VISIBLE_DEVICES is {visible!r}"
    return None


def visible_gpus(installed: list[Gpu], visible: str | None) -> list[Gpu]:
    """The GPUs in CUDA's order, given the value of CUDA_VISIBLE_DEVICES."""
    if visible is None:
        return installed
    chosen: list[Gpu] = []
    unknown = [gpu for gpu in installed if gpu.index is None]  # the driver has failed as a whole
    for word in (word.strip() for word in visible.split(",")):
        if word.startswith(("GPU-", "MIG-")):
            missing = Gpu(None, problem=f"CUDA_VISIBLE_DEVICES names {word}, which is not here")
            found = [gpu for gpu in installed if (gpu.uuid or "").startswith(word)][:1]
            found = found or unknown or [missing]
        else:
            found = [gpu for gpu in installed if str(gpu.index) == word]
            found = found or (unknown if word.isdecimal() else [])
        chosen += found
        if not found or found[0].index is None:  # CUDA stops at the first that names no device
            break
    return chosen


def usable_cores() -> int:
    """Physical cores, limited by affinity and by a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in _limits("cpu.max")]
    return int(min(allowed, psutil.cpu_count(logical=False) or os.cpu_count() or 1, *quotas))


def mps_is_running() -> bool:
    """Whether engines would share an MPS server, through which one's fault reaches them all."""
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def _torch_has_cuda() -> bool:
    return not importlib.metadata.version("torch").endswith("+cpu")


def _limits(*names: str) -> Iterator[list[str]]:
    """The words of each limit that is set on this process's cgroup or on one above it."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists() or not (lines := membership.read_text().splitlines()):
        return
    own = Path(lines[-1].split(":", 2)[2].lstrip("/"))
    for group in (own, *own.parents):
        for path in (_CGROUPS / group / name for name in names):
            if path.exists() and (words := path.read_text().split())[0] != "max":
                yield words
