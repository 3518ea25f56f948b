"""Recognizes out-of-memory errors. They are not faults: the engine retries a smaller step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from engine_proc.protocol import Rejected


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        "DefaultCPUAllocator" in str(error)
    )


class OutOfMemory(Exception):
    """Stands for the out-of-memory error of any allocator."""


@contextmanager
def catching_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory from None
        raise


def does_not_fit(ticket: int) -> Rejected:
    message = "This request does not fit in the model's memory share, even alone."
    return Rejected(ticket, message, 400, "out_of_memory", None)
