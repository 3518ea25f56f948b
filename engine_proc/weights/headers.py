"""Reads the names, types and shapes of a checkpoint's tensors, without their values."""

import math
from pathlib import Path

import orjson
import torch

from engine_proc.protocol import Headers

_LARGEST_HEADER = 100 << 20
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
TYPES = FLOATS | {"F64": torch.float64, "I64": torch.int64, "I32": torch.int32}
TYPES |= {"BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8}
TYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}


def read_header(path: Path) -> Headers:
    """Raises `ValueError` and `OSError`."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = orjson.loads(file.read(length if length < _LARGEST_HEADER else 0))
            header.pop("__metadata__", None)
            end = max(tensor["data_offsets"][1] for tensor in header.values())
            tensors = {name: (tensor["dtype"], tensor["shape"]) for name, tensor in header.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a safetensors file") from error
    if path.stat().st_size < 8 + length + end:
        raise ValueError(f"{path} is cut short; it may still be being copied")
    return tensors


def main_dtype(headers: Headers) -> torch.dtype:
    """Returns the type in which most of the floats are stored, not counting scales."""
    counts = dict.fromkeys(FLOATS, 0)
    for name, (stored, shape) in headers.items():
        if stored in counts and "scale" not in name.rpartition(".")[2]:
            counts[stored] += math.prod(shape)
    return FLOATS[max(counts, key=counts.__getitem__)]
