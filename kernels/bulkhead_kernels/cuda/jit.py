"""`triton.jit`, typed so that a kernel can be launched as `kernel[grid](...)`."""

from collections.abc import Callable
from typing import Any

import triton


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`varying` names the integers that change with the batch, and must not cause a recompile."""
    decorate: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=list(varying))
    return decorate
