"""Runs a transformers model's stack of layers as one native call, from a trace of their own code.

The model's `forward` still runs. Each layer's replacement only copies its arguments into the
trace's buffers, and the last one runs the trace.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bulkhead_kernels.operands import NotTraceable
from bulkhead_kernels.reference import Kernels

TRACED_TOKENS = 521
"""The largest batch that is traced. A prime, so that no other dimension is likely to equal it."""

_CHECKED_TOKENS = 3
_TOLERANCE = 0.02  # of the logits' spread: a 16-bit cache magnifies a difference in rounding

_Place = tuple[int | str, int | None]
"""An argument's position or name, and the tensor's index in it if the argument is a tuple."""


class TracedLayers:
    def __init__(self, model: Any, count: int, kernels: Kernels) -> None:
        self._model, self._count, self._kernels = model, count, kernels
        self._layers: list[nn.Module] = []

    @torch.inference_mode()
    def trace(self, dummy_run: Callable[[int], Tensor]) -> None:
        """`dummy_run(n)` runs n tokens. Raises `NotTraceable`, leaving the model as it was."""
        if (trace := self._kernels.trace(TRACED_TOKENS)) is None:
            return
        self._trace, self._layers = trace, _layers_of(self._model, self._count)
        self._inputs: list[list[tuple[_Place, Tensor]]] = []  # for each layer
        self._buffers: dict[Tensor, Tensor] = {}  # by argument, for those that layers share
        expected = dummy_run(_CHECKED_TOKENS)
        try:
            self._replace_forward(self._record)
            dummy_run(TRACED_TOKENS)
            self._replace_forward(self._replay)
            if (dummy_run(_CHECKED_TOKENS) - expected).std() > _TOLERANCE * expected.std():
                raise NotTraceable("code that depends on the size of the batch")
        except Exception as error:  # the same code has just run untraced, so the model is sound
            self.forget()
            raise NotTraceable(str(error)) from error
        finally:
            self._buffers.clear()

    def forget(self) -> None:
        for layer in self._layers:
            del layer.forward
        self._layers = []

    def _replace_forward(self, forward: Callable[..., Tensor]) -> None:
        for index, layer in enumerate(self._layers):
            layer.forward = partial(forward, index)

    def _record(self, index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if index != len(self._inputs) or (index and hidden is not self._output):
            raise NotTraceable("work between its layers")
        self._inputs.append([])
        hidden = hidden if index else self._buffered((0, None), hidden)
        args = tuple(self._buffered((i, None), value) for i, value in enumerate(args, 1))
        kwargs = {name: self._buffered((name, None), value) for name, value in kwargs.items()}
        layer = self._layers[index]
        with self._trace.recording():
            self._output: Tensor = type(layer).forward(layer, hidden, *args, **kwargs)
        if not isinstance(self._output, Tensor):
            raise NotTraceable("layers with several results")
        return self._output

    def _buffered(self, place: _Place, value: Any) -> Any:
        """Replaces each tensor of activations in an argument with one of the trace's buffers."""
        if isinstance(value, tuple):
            return tuple(self._buffered((place[0], i), each) for i, each in enumerate(value))
        if not isinstance(value, Tensor) or value.dtype is not torch.float32:
            return value
        if value.shape[:2] != (1, TRACED_TOKENS):
            raise NotTraceable(f"a layer's argument of the shape {tuple(value.shape)}")
        if value not in self._buffers:
            self._buffers[value] = self._trace.new_input(value)
            self._inputs[-1].append((place, self._buffers[value]))
        return self._buffers[value]

    def _replay(self, index: int, *args: Any, **kwargs: Any) -> Tensor:
        hidden: Tensor = args[0]
        tokens, layer = hidden.shape[1], self._layers[index]
        if tokens > TRACED_TOKENS:
            return type(layer).forward(layer, *args, **kwargs)  # type: ignore[no-any-return]
        for (key, item), buffer in self._inputs[index]:
            value = args[key] if isinstance(key, int) else kwargs[key]
            buffer[:, :tokens] = value if item is None else value[item]
        if index < self._count - 1:
            return hidden
        self._trace.run(tokens, kwargs["bulkhead_step"].paging)
        return self._output[:, :tokens]


def has_own_code(model: Any) -> bool:
    """A checkpoint's own code may do anything at any step, so it is neither traced nor captured."""
    homes = {type(module).__module__.partition(".")[0] for module in model.modules()}
    return bool(homes - {"transformers", "torch", "engine_proc"})


def _layers_of(model: Any, count: int) -> list[nn.Module]:
    if has_own_code(model):
        raise NotTraceable("the checkpoint's own code")
    lists = [each for each in model.get_decoder().children() if isinstance(each, nn.ModuleList)]
    if [len(each) for each in lists] != [count]:
        raise NotTraceable("how it arranges its layers")
    return list(lists[0])
