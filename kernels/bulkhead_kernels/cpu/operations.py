"""The torch operations that a trace can repeat, each written in the CPU's instructions."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from bulkhead_kernels.cpu import layout
from bulkhead_kernels.operands import NotTraceable

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_TANH_FIELDS = {"scale": _GELU_SLOPE, "cubic": _GELU_SLOPE * 0.044715}
"""The fields that make `SWISH` the tanh approximation of GELU."""


class Recorder(Protocol):
    def emit(self, code: int, out: Tensor, x: Any, y: Any = 0.0, **fields: float) -> None: ...

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def temporary(self, like: Tensor) -> Tensor: ...

    def address(self, constant: Tensor) -> int: ...


def _require(condition: object, what: str) -> None:
    if not condition:
        raise NotTraceable(what)


def _along_last(x: Tensor, dim: int) -> None:
    _require(dim % x.ndim == x.ndim - 1, "work along other than the last dimension")


def _copy(t: Recorder, out: Tensor, x: Any, *_: object, **__: object) -> None:
    """Also converts. A mask of floats, which holds 0 or 1, may become booleans."""
    if out.dtype is torch.bool and isinstance(x, Tensor):
        t.emit(layout.MULTIPLY, out, x, x)
        t.emit(layout.GREATER, out, out, 0.0)
        return
    rounds = isinstance(x, Tensor) and x.is_floating_point() and not out.is_floating_point()
    _require(not rounds, "a conversion to integers")
    t.emit(layout.MULTIPLY, out, x, 1.0)


def _cat(t: Recorder, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    places = out.split([part.shape[dim] for part in parts], dim)
    for place, part in zip(places, parts, strict=True):
        if part.numel():
            _copy(t, place, part)


def _stack(t: Recorder, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    for place, part in zip(out.unbind(dim), parts, strict=True):
        _copy(t, place, part)


def _repeat_interleave(t: Recorder, out: Tensor, x: Tensor, count: int, dim: int) -> None:
    _stack(t, out.unflatten(dim, (-1, count)), [x] * count, dim % x.ndim + 1)


def _power(t: Recorder, out: Tensor, x: Tensor, exponent: float = 2) -> None:
    _require(not isinstance(exponent, Tensor) and exponent in (2, -0.5), "a general power")
    t.emit(layout.MULTIPLY if exponent == 2 else layout.RSQRT, out, x, x)


def _sum(
    t: Recorder, out: Tensor, x: Tensor, dims: list[int], keepdim: bool = False, scale: float = 1
) -> None:
    (dim,) = dims
    if dim % x.ndim == x.ndim - 1:
        t.emit(layout.SUM, out if keepdim else out[..., None], x, scale=scale)
        return
    _require(x.shape[dim] <= 32, "a long sum over other than the last dimension")
    total = out.squeeze(dim) if keepdim else out
    for index, part in enumerate(x.unbind(dim)):
        t.emit(layout.ADD, total, total if index else 0.0, part, scale=scale)


def _clamp(t: Recorder, out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> None:
    for code, bound in ((layout.MAXIMUM, min), (layout.MINIMUM, max)):
        if bound is not None:
            t.emit(code, out, x, bound)
            x = out


def _where(t: Recorder, out: Tensor, condition: Tensor, x: Any, other: Any) -> None:
    _copy(t, out, other)
    t.emit(layout.COPY_WHERE, out, x, condition)


def _not(t: Recorder, out: Tensor, x: Tensor) -> None:
    _require(x.dtype is torch.bool, "the inversion of an integer")
    t.emit(layout.ADD, out, 1.0, x, scale=-1)


def _gelu(t: Recorder, out: Tensor, x: Tensor, approximate: str = "none") -> None:
    if approximate == "tanh":
        t.emit(layout.SWISH, out, x, **GELU_TANH_FIELDS)
    else:
        t.emit(layout.GELU, out, x)


def _softmax(t: Recorder, out: Tensor, x: Tensor, dim: int, *_: object, **__: object) -> None:
    _along_last(x, dim)
    t.emit(layout.SOFTMAX, out, x)


def _top_k(
    t: Recorder,
    out: tuple[Tensor, Tensor],
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> None:
    _along_last(x, dim)
    _require(largest, "a choice of the smallest values")
    t.emit(layout.TOP_K, out[1], x)
    t.emit(layout.GATHER, out[0], x, out[1])


def _gather(t: Recorder, out: Tensor, x: Tensor, dim: int, indices: Tensor) -> None:
    _along_last(x, dim)
    t.emit(layout.GATHER, out, x, indices)


def _index(t: Recorder, out: Tensor, table: Tensor, indices: list[Tensor]) -> None:
    _require(table.ndim == 1 and indices[0].dtype is not torch.bool, "general indexing")
    t.emit(layout.GATHER, out, table, indices[0])


def _scatter(t: Recorder, out: Tensor, x: Tensor, dim: int, indices: Tensor, values: Any) -> None:
    _along_last(x, dim)
    _copy(t, out, x)
    _copy(t, source := t.temporary(indices), values)
    t.emit(layout.SCATTER, out, source, indices)


def _norm(
    t: Recorder,
    code: int,
    out: Tensor,
    x: Tensor,
    shape: list[int],
    weight: Any,
    bias: Any,
    eps: float,
) -> None:
    _require(len(shape) == 1, "a norm over several dimensions")
    weight = torch.ones(shape) if weight is None else weight.contiguous()
    t.emit(
        code, out, x, weight, bias=t.address(torch.zeros(shape) if bias is None else bias), eps=eps
    )


def _unary(code: int, **fields: float) -> Callable[..., None]:
    return lambda t, out, x: t.emit(code, out, x, **fields)


def _binary(code: int) -> Callable[..., None]:
    return lambda t, out, x, y: t.emit(code, out, x, y)


OPERATIONS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("clone", "contiguous", "to", "_to_copy", "type_as"), _copy),
    **dict.fromkeys(("reshape", "flatten"), lambda t, out, x, *_: _copy(t, out.view(x.shape), x)),
    **dict.fromkeys(("pow", "square"), _power),
    **dict.fromkeys(("softmax", "_softmax"), _softmax),
    "copy": lambda t, out, _, source: _copy(t, out, source),
    "zeros_like": lambda t, out, *_, **__: _copy(t, out, 0.0),
    "cat": _cat,
    "stack": _stack,
    "repeat_interleave": _repeat_interleave,
    "add": lambda t, out, x, y, alpha=1: t.emit(layout.ADD, out, x, y, scale=alpha),
    "sub": lambda t, out, x, y, alpha=1: t.emit(layout.ADD, out, x, y, scale=-alpha),
    "neg": lambda t, out, x: t.emit(layout.MULTIPLY, out, x, -1.0),
    "mul": _binary(layout.MULTIPLY),
    "div": _binary(layout.DIVIDE),
    "gt": _binary(layout.GREATER),
    "clamp": _clamp,
    "relu": lambda t, out, x: _clamp(t, out, x, 0.0),
    "where": _where,
    "masked_fill": lambda t, out, x, mask, value: _where(t, out, mask, value, x),
    "bitwise_not": _not,
    "silu": _unary(layout.SWISH, scale=1),
    "gelu": _gelu,
    "sigmoid": _unary(layout.SIGMOID),
    "softplus": _unary(layout.SOFTPLUS),
    "rsqrt": _unary(layout.RSQRT),
    "exp": _unary(layout.EXP),
    "log": _unary(layout.LOG),
    "tanh": _unary(layout.TANH),
    "floor": _unary(layout.FLOOR),
    "sum": _sum,
    "mean": lambda t, out, x, dims, keep=False: _sum(t, out, x, dims, keep, 1 / x.shape[dims[0]]),
    "layer_norm": lambda t, out, x, shape, weight=None, bias=None, eps=1e-5, _=True: _norm(
        t, layout.LAYER_NORM, out, x, shape, weight, bias, eps
    ),
    "rms_norm": lambda t, out, x, shape, weight=None, eps=2**-23: _norm(
        t, layout.GROUP_RMS_NORM, out, x, shape, weight, None, eps
    ),
    "linear": lambda t, out, x, weight, bias=None: _copy(
        t, out.view(-1, len(weight)), t.linear(x, weight, bias)
    ),
    "topk": _top_k,
    "gather": _gather,
    "index": _index,
    "scatter": _scatter,
}
"""Each takes the recorder, the result's buffer, and the arguments of torch's operation."""
