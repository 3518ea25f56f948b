"""Measures the memory that loaded weights take."""

from collections.abc import Iterable

from torch import Tensor

from bulkhead_kernels.operands import Matrix


def total_bytes(weights: Iterable[Matrix | Tensor]) -> int:
    """Counts tied weights once."""
    tensors = [
        tensor
        for weight in weights
        for tensor in (
            (weight.data, weight.bias, weight.scales) if isinstance(weight, Matrix) else (weight,)
        )
    ]
    return sum({t.data_ptr(): t.nbytes for t in tensors if t is not None}.values())
