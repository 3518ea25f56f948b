"""Tests a CUDA engine's kernels and graphs at load, and falls back where they fail."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from bulkhead_kernels.checking import KERNELS, KernelCheck
from bulkhead_kernels.operands import NotCapturable
from bulkhead_kernels.reference import Capture, Kernels
from engine_proc.protocol import Checking

GRAPHS = "graphs"


class SelfCheck:
    """The check applies only to CUDA: the CPU has no graphs, and its own weight layouts.

    A part can also fail in a way that ends the process: a compiler aborts, or a kernel makes an
    illegal access. So each attempt is announced, and the router tells the next engine which parts
    have been fatal.
    """

    def __init__(
        self, kernels: Kernels, fatal: Mapping[str, str], announce: Callable[[Checking], None]
    ) -> None:
        self.kernels = KernelCheck(kernels, self._attempt)
        self.applies = kernels.device.type == "cuda"
        self.no_graphs: str | None = None  # the reason
        self._backend = kernels
        self._announce = announce
        for part, cause in fatal.items():
            reason = f"brought the engine down ({cause})"
            if part == GRAPHS:
                self.no_graphs = f"capturing them {reason}"
            elif part in KERNELS:
                self.kernels.replace(part, reason)

    @property
    def warnings(self) -> list[str]:
        found = [
            f"the {name} kernel {reason}; plain torch takes its place, which is slower"
            for name, reason in self.kernels.replaced.items()
        ]
        if self.no_graphs:
            found.append(f"runs without CUDA graphs, which is slower, because {self.no_graphs}")
        return found

    def comparing_kernels(self) -> AbstractContextManager[None]:
        """Kernels that are called inside are compared with the reference."""
        return self.kernels.watching() if self.applies else nullcontext()

    def try_graphs(self, build: Callable[[Capture], None]) -> None:
        """Calls `build` unless graphs are known not to work. It may raise `NotCapturable`."""
        if self.no_graphs or not (capture := self._backend.graph_pool()):
            return
        with self._attempt(GRAPHS):
            try:
                build(capture)
            except NotCapturable as reason:
                self.no_graphs = str(reason)

    @contextmanager
    def _attempt(self, part: str) -> Iterator[None]:
        self._settle()  # so that an earlier fault is not blamed on this part
        self._announce(Checking(part))
        yield
        self._settle()
        self._announce(Checking(None))

    def _settle(self) -> None:
        if self.applies:
            torch.cuda.synchronize()
