"""The simulated GPU objects to what a real one would, so that passing on it means something."""

from dataclasses import replace

import pytest
import torch

from bulkhead_kernels.cuda.kernels import CudaKernels
from tests.simulated_gpu.stream import stream
from tests.support.encodings import random_quantized

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle()):
        step()
    return graph


def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(ValueError, match="cpu tensor"):
        CudaKernels(torch.device("cuda"), torch.float32).silu_mul(torch.ones(1, 2))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: torch.where(x > 0),
        lambda x: x.new_tensor([1]),
        lambda x: torch.ones(2).to("cuda", non_blocking=True),
        lambda x: CudaKernels(x.device, x.dtype).silu_mul(x.new_ones(1, 6174)),
    ],
)
def test_a_sync_or_a_first_compile_ruins_a_capture(step):
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="during capture"):
        captured(lambda: step(x))


def test_a_replay_reads_fixed_addresses_and_keeps_the_hosts_values():
    tensors, factor = [torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")], 2
    graph = captured(lambda: tensors[1].copy_(tensors[0] * factor))
    tensors[0] += 1
    factor = 5
    graph.replay()
    assert tensors[1].tolist() == [4, 4]
    tensors[0] = tensors[0].clone()
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()


def test_a_queued_copy_arrives_only_when_the_host_has_waited_for_it():
    early, event = torch.ones(1, device="cuda").to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()
    late = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
    assert early != 1
    event.synchronize()
    assert early == 1 != late


def test_an_error_sticks():
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.ones(2, device="cuda")[torch.tensor([2], device="cuda")]
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.ones(2, device="cuda")
    assert stream.is_broken


@pytest.mark.usefixtures("triton_source")
def test_a_kernel_may_not_read_past_its_arguments():
    kernels = CudaKernels(torch.device("cuda"), torch.float32)
    small = kernels.pack_quantized(random_quantized("int8", 4, 16))
    with pytest.raises(Exception, match="illegal memory access"):
        kernels.linear(kernels.place(torch.ones(1, 16)), replace(small, outputs=5))
