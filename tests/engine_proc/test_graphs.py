"""The graph path's padding and static buffers. On the CPU, a replay simply runs the step again."""

import pytest
import torch

from bulkhead_kernels.cpu.kernels import CpuKernels
from tests.support.engine import LocalModel


def test_padded_buckets_give_the_same_tokens_as_batches_shrink(tiny, monkeypatch):
    prompts = [list(range(index, 30 + 9 * index)) for index in range(7)]
    stops = {"stop_token_ids": list(range(0, 256, 12)), "max_tokens": 70}
    expected = LocalModel(tiny).tokens(prompts, **stops)
    assert len({len(tokens) for tokens in expected}) > 4

    replayed = []

    def record(self, steps):
        return [lambda step=step: (replayed.append(step.args[0]), step()) for step in steps]

    monkeypatch.setattr(CpuKernels, "records", True)
    monkeypatch.setattr(CpuKernels, "record", record)
    assert LocalModel(tiny, max_num_seqs=7).tokens(prompts, **stops) == expected
    assert {1, 2, 4, 7} == set(replayed)


@pytest.mark.gpu
def test_graphs_on_the_gpu_give_the_cpus_tokens(tiny):
    prompts = [list(range(index, 30 + 9 * index)) for index in range(7)]
    expected = LocalModel(tiny).tokens(prompts, max_tokens=40)
    torch.cuda.empty_cache()
    assert LocalModel(tiny, device="cuda:0").tokens(prompts, max_tokens=40) == expected
