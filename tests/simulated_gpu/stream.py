"""The device's queue of work, as the host experiences it."""

import weakref
from contextlib import contextmanager

import torch

from tests.simulated_gpu.allocator import allocator


class Stream:
    def __init__(self):
        self.log = []  # "launch", "triton:NAME", "replay", "compile:NAME" and "sync", in order
        self.graph = None  # the one that is being captured
        self.syncs_raise = False  # torch's debug mode
        self.fault = None  # reported at the next sync, and at every call after it
        self.is_broken = False
        self.unobserved = 0
        self._copies = []  # to the host, and not yet waited for

    def launch(self, name="launch"):
        if self.is_broken:
            raise torch.AcceleratorError(self.fault)
        if self.graph is None:
            self.log.append(name)

    def sync(self, copies=None, *, by_torch=True):
        """The host waits for all work, or up to an event. Torch's debug mode misses some syncs."""
        if self.syncs_raise and by_torch:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.graph is not None:
            self.graph.is_ruined = True
            raise torch.AcceleratorError(
                "CUDA error: operation not permitted when stream is capturing"
            )
        self.log.append("sync")
        if self.fault:
            self.is_broken = True
            raise torch.AcceleratorError(self.fault)
        with unobserved(), torch.inference_mode():
            for copy in self.pending_copies() if copies is None else copies:
                copy[0].copy_(copy[1])
                self._copies = [each for each in self._copies if each is not copy]

    def copy_later(self, values):
        """A host tensor that holds nonsense until the host has waited for it."""
        self.launch()
        self._copies.append((torch.full_like(values, 99), values))
        return self._copies[-1][0]

    def pending_copies(self):
        return list(self._copies)


class Event:
    def __init__(self, **_):
        self._copies = []

    def record(self):
        self._copies = stream.pending_copies()

    def synchronize(self):
        stream.sync(self._copies, by_torch=False)


stream = Stream()
_on_device, _pinned = set(), set()


@contextmanager
def unobserved():
    """Inside, tensors are plain host tensors: the simulation does its own work there."""
    stream.unobserved += 1
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        stream.unobserved -= 1


def storage_of(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # under vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_device(tensor):
    return storage_of(tensor)._cdata in _on_device


def is_pinned(tensor):
    return storage_of(tensor)._cdata in _pinned


def put_on_device(tensor):
    storage = storage_of(tensor)
    if storage._cdata not in _on_device:
        if storage.nbytes():
            weakref.finalize(storage, allocator.give_back, allocator.take(storage.nbytes()))
        _mark(storage, _on_device)
    return tensor


def mark_on_device(tensor):
    """For memory that is not the allocator's."""
    _mark(storage_of(tensor), _on_device)
    return tensor


def pin(tensor):
    _mark(storage_of(tensor), _pinned)
    return tensor


def _mark(storage, marked):
    marked.add(storage._cdata)
    weakref.finalize(storage, marked.discard, storage._cdata)
