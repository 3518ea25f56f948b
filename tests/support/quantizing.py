"""Writes quantized checkpoints in each maker's layout, with NumPy and none of Bulkhead's code.

A writer takes a shape, and returns a layer's random tensors and the weight that they stand for.
"""

from functools import partial

import numpy as np
import torch
from safetensors.torch import load, save_file

from tests.support.families import load_reference
from tests.support.models import edit_json, on_host

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


def packed(numbers, bits, dtype=torch.int32):
    """Along the last dimension, lowest first."""
    stream = np.unpackbits(numbers.numpy().astype(np.uint8)[..., None], -1, bits, "little")
    data = np.packbits(stream.reshape(*numbers.shape[:-1], -1), -1, "little")
    return torch.from_numpy(np.ascontiguousarray(data)).view(dtype)


def sizes(*shape, around):
    return ((torch.rand(shape) + 0.5) * around).half()


def _grouped(outputs, inputs, bits, group, act_order):
    """Returns codes, zero points, scales, and each input's group."""
    owners = torch.arange(inputs) // (group if group > 0 else inputs)
    owners = owners[torch.randperm(inputs)] if act_order else owners
    groups, middle = int(owners.max()) + 1, 1 << bits - 1
    codes = torch.randint(2 * middle, (outputs, inputs))
    zeros = middle + torch.randint(-1, 2, (outputs, groups))
    return codes, zeros, sizes(outputs, groups, around=0.2 / middle), owners


def gptq(outputs, inputs, bits=4, group=32, act_order=False, shift=1, bias=False):
    codes, zeros, scales, owners = _grouped(outputs, inputs, bits, group, act_order)
    tensors = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T - shift, bits)}
    tensors |= {"scales": scales.T, "g_idx": owners.int()}
    tensors |= {"bias": torch.zeros(outputs).half()} if bias else {}
    return tensors, (codes - zeros[:, owners]) * scales[:, owners].float()


def awq(outputs, inputs):
    codes, zeros, scales, owners = _grouped(outputs, inputs, 4, 32, False)
    order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": packed(codes[order].T, 4), "qzeros": packed(zeros[order].T, 4)}
    return tensors | {"scales": scales.T}, (codes - zeros[:, owners]) * scales[:, owners].float()


def packed_integers(outputs, inputs, bits=4, group=32, act_order=False, symmetric=True):
    codes, zeros, scales, owners = _grouped(outputs, inputs, bits, group, act_order)
    tensors = {"weight_packed": packed(codes, bits), "weight_scale": scales}
    tensors |= {"weight_shape": torch.tensor([outputs, inputs])}
    tensors |= {"weight_g_idx": owners.int()} if act_order else {}
    tensors |= {} if symmetric else {"weight_zero_point": packed(zeros.T, bits).T}
    centres = 1 << bits - 1 if symmetric else zeros[:, owners]
    return tensors, (codes - centres) * scales[:, owners].float()


def int8(outputs, inputs, symmetric=True):
    codes, scales = torch.randint(-128, 128, (outputs, inputs)), sizes(outputs, 1, around=0.002)
    zeros = torch.randint(-9, 9, (outputs, 1)) * (not symmetric)
    tensors = {"weight": codes.to(torch.int8), "weight_scale": scales, "input_scale": torch.ones(1)}
    tensors |= {} if symmetric else {"weight_zero_point": zeros.to(torch.int8)}
    return tensors, (codes - zeros) * scales.float()


def fp8(outputs, inputs, block=(1 << 20, 1 << 20), name="weight_scale", store=torch.squeeze):
    codes = (torch.randn(outputs, inputs) * 60).to(FP8)
    rows, columns = torch.arange(outputs) // block[0], torch.arange(inputs) // block[1]
    scales = 2.0 ** torch.randint(-10, -8, (rows[-1] + 1, columns[-1] + 1))
    tensors = {"weight": codes, name: store(scales), "input_scale": torch.ones(())}
    return tensors, codes.float() * scales[rows][:, columns]


def mxfp4(*shape):
    codes = torch.randint(16, shape)
    powers = torch.randint(121, 124, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    weight = E2M1[codes] * 2 ** (powers.repeat_interleave(32, -1) - 127.0)
    return {"weight_packed": packed(codes, 4, torch.uint8), "weight_scale": powers}, weight


def nvfp4(outputs, inputs, by_modelopt=False):
    codes, whole = torch.randint(16, (outputs, inputs)), sizes(around=3e-4).float()
    scales = sizes(outputs, inputs // 16, around=200).to(FP8)
    pairs, tensors = packed(codes, 4, torch.uint8), {"weight_scale": scales}
    if by_modelopt:
        tensors |= {"weight": pairs, "weight_scale_2": whole, "input_scale": torch.ones(())}
    else:
        tensors |= {"weight_packed": pairs, "weight_global_scale": 1 / whole[None]}
        tensors |= {"input_global_scale": torch.ones(1)}
    return tensors, E2M1[codes] * scales.float().repeat_interleave(16, 1) * whole


def compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def _as_powers(scales):
    return (scales.log2() + 127).to(torch.uint8)


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_BLOCKS = partial(fp8, block=(48, 48), store=torch.clone)
LAYOUTS = {
    "gptq-with-dummy-biases": (_GPTQ, partial(gptq, bias=True)),
    "gptq-act-order": (_GPTQ | {"group_size": 48}, partial(gptq, group=48, act_order=True)),
    "gptq-v2-8-bit": (
        _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
        partial(gptq, bits=8, shift=0),
    ),
    "gptq-3-bit": (_GPTQ | {"bits": 3, "group_size": -1}, partial(gptq, bits=3, group=-1)),
    "gptq-2-bit-small-groups": (
        _GPTQ | {"bits": 2, "group_size": 8},
        partial(gptq, bits=2, group=8),
    ),
    "awq": ({"quant_method": "awq", "version": "GEMM", "group_size": 32}, awq),
    "w4a16": (compressed("pack-quantized", num_bits=4), packed_integers),
    "w4a16-asymmetric-act-order": (
        compressed("pack-quantized", num_bits=4),
        partial(packed_integers, act_order=True, symmetric=False),
    ),
    "w8a16": (compressed("pack-quantized", num_bits=8), partial(packed_integers, bits=8, group=-1)),
    "w8a8": (compressed("int-quantized", num_bits=8), int8),
    "w8a8-asymmetric": (compressed("int-quantized", num_bits=8), partial(int8, symmetric=False)),
    "fp8-channel": (
        compressed("float-quantized", num_bits=8),
        partial(fp8, block=(1, 999), store=torch.clone),
    ),
    "fp8-block": (compressed("float-quantized", block_structure=[48, 48]), _BLOCKS),
    "mxfp8": (
        compressed("mxfp8-quantized", group_size=32),
        partial(fp8, block=(1, 32), store=_as_powers),
    ),
    "mxfp4": (compressed("mxfp4-pack-quantized", num_bits=4), mxfp4),
    "nvfp4": (compressed("nvfp4-pack-quantized", num_bits=4), nvfp4),
    "deepseek-fp8": (
        {"quant_method": "fp8", "weight_block_size": [48, 48]},
        partial(_BLOCKS, name="weight_scale_inv"),
    ),
    "modelopt-fp8": ({"quant_algo": "FP8"}, fp8),
    "modelopt-nvfp4": ({"quant_algo": "NVFP4"}, partial(nvfp4, by_modelopt=True)),
}


@on_host()
def quantize_folder(folder, layout):
    """Rewrites a checkpoint's projections. Returns transformers' model of what they stand for."""
    torch.manual_seed(0)
    stated, write = LAYOUTS.get(layout, ({"quant_method": "mxfp4"}, None))
    path = folder / "model.safetensors"
    plain = load(path.read_bytes())
    stored = dict(plain)
    for name, tensor in list(plain.items()):
        if write and name.endswith(("_proj.weight", "lm_head.weight")):
            tensors, plain[name] = write(*stored.pop(name).shape)
            stored = {name.removesuffix("weight") + k: v for k, v in tensors.items()} | stored
        elif not write and tensor.ndim == 3:  # gpt-oss's experts
            tensors, weight = mxfp4(*stored.pop(name).mT.shape)
            stored[f"{name}_blocks"] = tensors["weight_packed"].unflatten(-1, (-1, 16))
            stored[f"{name}_scales"], plain[name] = tensors["weight_scale"], weight.mT

    def save(tensors):
        path.unlink()
        save_file(
            {name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"}
        )

    save(plain)
    reference = load_reference(folder)
    save(stored)
    if "quant_algo" in stated:  # config.json says nothing
        (folder / "hf_quant_config.json").write_text("{}")
        edit_json(folder / "hf_quant_config.json", quantization=stated)
    else:
        edit_json(folder / "config.json", quantization_config=stated)
    return reference
