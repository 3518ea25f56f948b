"""Running out of memory in a step, which is no fault: the step shrinks and is tried again."""

import torch

from engine_proc.protocol import Rejected


def is_shortage(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        "DefaultCPUAllocator" in str(error)
    )


def does_not_fit(ticket: int) -> Rejected:
    message = "This request does not fit in the model's memory share, even alone."
    return Rejected(ticket, message, 400, "out_of_memory", None)
