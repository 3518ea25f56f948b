"""Turns the torch calls of a model's own code into instructions.

Between two matrix products, which empty the processor's caches, a torch call from Python takes
several times as long as the work that it asks for. A traced stack of layers is one native call.
"""

import math
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bulkhead_kernels.cpu import layout
from bulkhead_kernels.cpu.program import Program
from bulkhead_kernels.operands import NotTraceable, Paging

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


class Backend(Protocol):
    """The part of the CPU kernels that a trace uses."""

    def recording(self, program: Program) -> AbstractContextManager[Program]: ...

    def run(self, program: "array[int]", rows: int, paging: Paging | None) -> None: ...


class CpuTrace(TorchDispatchMode):
    """Any dimension of size `tokens` counts as the batch dimension, so no other may have it."""

    def __init__(self, kernels: Backend, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kernels = kernels
        self._program = Program(tokens)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._kernels.recording(self._program), self:
            yield

    def new_input(self, example: Tensor) -> Tensor:
        return self._program.new_buffer(example.numel()).view(example.shape)

    def run(self, tokens: int, paging: Paging) -> None:
        self._kernels.run(self._program.instructions, tokens, paging)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        inputs, results = _tensors(*args, *(kwargs or {}).values()), _tensors(result)
        name, mutates = func.overloadpacket.__name__.removesuffix("_"), func._schema.is_mutable
        if not mutates:
            if inputs and results and all(_is_view(each, inputs[0]) for each in results):
                return result
            if not any(map(self._varies, (*inputs, *results))):
                return result  # made from weights alone, and so the same at every step
        if name not in _OPERATIONS or not isinstance(result, Tensor):
            raise NotTraceable(f"the operation {func}")
        if not mutates and result.dtype is torch.float32:
            buffer = self._program.borrow_buffer(result.numel())
            result = buffer.as_strided(result.shape, result.stride())
        _OPERATIONS[name](self, result, *args, **kwargs or {})
        return result

    def _varies(self, tensor: Tensor) -> bool:
        return self._program.owns(tensor) or self._program.rows in tensor.shape

    def emit(self, code: int, out: Tensor, x: Any, y: Any = 0.0, **fields: float) -> None:
        """Records `out = code(x, y)`, with torch's broadcasting. It must not mix tokens."""
        x, y = (self._operand(each) for each in (x, y))
        shape = x.shape if code == layout.MEAN else out.shape
        tokens = [dim for dim, size in enumerate(shape[:-1]) if size == self._program.rows]
        others = [dim for dim, size in enumerate(shape[:-1]) if size > 1 and dim not in tokens]
        if len(tokens) != 1 or len(others) > 1 or self._operand(out) is not out:
            raise NotTraceable(f"a result of the shape {tuple(out.shape)}")
        size = (self._program.rows, shape[others[0]] if others else 1, shape[-1])

        def lines(tensor: Tensor) -> Tensor:
            strides = tensor.expand(shape).stride()
            group = strides[others[0]] if others else 0
            return tensor.as_strided(size, (strides[tokens[0]], group, strides[-1]))

        x, y, out = lines(x), lines(y), lines(out)
        if code not in (layout.ADD, layout.MULTIPLY) and shape[-1] > 1 and x.stride(2) != 1:
            raise NotTraceable("an activation or norm over scattered values")
        for name, operand in (("x", x), ("y", y), ("out", out)):
            fields |= {f"{name}_group": operand.stride(1) * 4, f"{name}_step": operand.stride(2)}
        fields |= {"groups": size[1], "y": y.data_ptr(), "y_stride": y.stride(0) * 4}
        self._program.add(code, x, out, fields)

    def _operand(self, value: Tensor | float) -> Tensor:
        """Checks that a value is a constant, or a buffer with one row for each token."""
        tensor = value if isinstance(value, Tensor) else torch.tensor(float(value))
        owned = self._program.owns(tensor)
        if tensor.dtype is not torch.float32 or tensor.shape.count(self._program.rows) != owned:
            raise NotTraceable(f"an operand of {tensor.dtype} and the shape {tuple(tensor.shape)}")
        if not owned:
            self._program.constants.append(tensor)
        return tensor

    def norm(
        self,
        code: int,
        out: Tensor,
        x: Tensor,
        shape: list[int],
        weight: Any,
        bias: Any,
        eps: float,
    ) -> None:
        if len(shape) > 1:
            raise NotTraceable("a norm over several dimensions")
        weight = torch.ones(shape) if weight is None else weight.contiguous()
        bias = self._operand(torch.zeros(shape) if bias is None else bias.contiguous())
        self.emit(code, out, x, weight, bias=bias.data_ptr(), eps=eps)


def _tensors(*values: object) -> list[Tensor]:
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [each for items in lists for each in items if isinstance(each, Tensor)]


def _is_view(result: Tensor, base: Tensor) -> bool:
    return result.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()


def _copy(trace: CpuTrace, out: Tensor, x: Tensor, *_: object, **__: object) -> None:
    trace.emit(layout.MULTIPLY, out, x, 1.0)


def _reshape(trace: CpuTrace, out: Tensor, x: Tensor, *_: object) -> None:
    _copy(trace, out.view(x.shape), x)


def _cat(trace: CpuTrace, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    places = out.split([part.shape[dim] for part in parts], dim)
    for place, part in zip(places, parts, strict=True):
        if part.numel():
            _copy(trace, place, part)


def _stack(trace: CpuTrace, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    for place, part in zip(out.unbind(dim), parts, strict=True):
        _copy(trace, place, part)


def _power(trace: CpuTrace, out: Tensor, x: Tensor, exponent: float = 2) -> None:
    if isinstance(exponent, Tensor) or exponent != 2:
        raise NotTraceable("a power other than the square")
    trace.emit(layout.MULTIPLY, out, x, x)


def _mean(trace: CpuTrace, out: Tensor, x: Tensor, dims: list[int], keepdim: bool = False) -> None:
    if [dim % x.ndim for dim in dims] != [x.ndim - 1]:
        raise NotTraceable("a mean over other than the last dimension")
    trace.emit(layout.MEAN, out if keepdim else out[..., None], x)


def _gelu(trace: CpuTrace, out: Tensor, x: Tensor, approximate: str = "none") -> None:
    code = layout.SWISH if approximate == "tanh" else layout.GELU
    trace.emit(code, out, x, scale=_GELU_SLOPE, cubic=_GELU_SLOPE * 0.044715)


# Each takes the trace, the result's buffer, and the arguments of torch's operation of that name.
_OPERATIONS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("clone", "contiguous"), _copy),
    **dict.fromkeys(("reshape", "flatten"), _reshape),
    **dict.fromkeys(("pow", "square"), _power),
    "copy": lambda t, out, _, source: _copy(t, out, source),
    "cat": _cat,
    "stack": _stack,
    "add": lambda t, out, x, y, alpha=1: t.emit(layout.ADD, out, x, y, scale=alpha),
    "sub": lambda t, out, x, y, alpha=1: t.emit(layout.ADD, out, x, y, scale=-alpha),
    "mul": lambda t, out, x, y: t.emit(layout.MULTIPLY, out, x, y),
    "neg": lambda t, out, x: t.emit(layout.MULTIPLY, out, x, -1.0),
    "rsqrt": lambda t, out, x: t.emit(layout.RSQRT, out, x),
    "relu": lambda t, out, x: t.emit(layout.RELU, out, x),
    "silu": lambda t, out, x: t.emit(layout.SWISH, out, x, scale=1),
    "gelu": _gelu,
    "mean": _mean,
    "layer_norm": lambda t, out, x, shape, weight=None, bias=None, eps=1e-5, _=True: t.norm(
        layout.LAYER_NORM, out, x, shape, weight, bias, eps
    ),
    "rms_norm": lambda t, out, x, shape, weight=None, eps=2**-23: t.norm(
        layout.GROUP_RMS_NORM, out, x, shape, weight, None, eps
    ),
}
