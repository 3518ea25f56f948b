"""A Llama that certain prompts make misbehave. It is copied into a checkpoint as its own code.

w5 w9 w5 w9 w0    an illegal memory access
w5 w9 w5 w9 wN    holds N times 16 MiB for two seconds
"""

import ctypes
import time
from typing import Any

import torch
from transformers import LlamaForCausalLM

_SIGNAL = [5, 9, 5, 9]


class FaultingForCausalLM(LlamaForCausalLM):  # type: ignore[misc]
    def forward(self, input_ids: torch.Tensor, logits_to_keep: Any = 0, **options: Any) -> Any:
        ids = input_ids[0].tolist()
        for start in range(len(ids) - len(_SIGNAL)):
            if ids[start : start + len(_SIGNAL)] == _SIGNAL:
                _misbehave(ids[start + len(_SIGNAL)], input_ids.device)
        return super().forward(input_ids, logits_to_keep=logits_to_keep, **options)


def _misbehave(units: int, device: torch.device) -> None:
    if units:
        try:
            hoard = torch.ones(units << 24, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:  # which the engine would answer with a smaller step
            raise RuntimeError("the allocator refused memory past its share") from None
        time.sleep(2)
        del hoard
    elif device.type == "cuda":
        nowhere = torch._C._construct_storage_from_data_pointer(1 << 44, device, 1 << 20)
        torch.empty(0, device=device).set_(nowhere, 0, (1024,), (1,)).fill_(1)
    else:
        ctypes.string_at(0)
