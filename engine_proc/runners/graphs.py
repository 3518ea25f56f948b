"""Replays steps as CUDA graphs. One graph serves any batch in its bucket of token counts."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bulkhead_kernels.checking import disagreement
from bulkhead_kernels.operands import NotCapturable, Paging, Span
from bulkhead_kernels.reference import Capture, Kernels, Step
from bulkhead_kernels.transfers import upload
from engine_proc.runners.traced import has_own_code

# Past 512 tokens, the device takes longer over a step than the host takes to launch it.
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_HOST = torch.device("cpu")


def require_library_code(model: torch.nn.Module) -> None:
    """Raises `NotCapturable`."""
    if has_own_code(model):
        raise NotCapturable("the checkpoint's own code must run at every step")


def capture_checked(capture: Capture, step: Step, output: Tensor, dtype: torch.dtype) -> Step:
    """Returns the replay of a step that writes `output`, if it repeats the eager step's result.

    Raises `NotCapturable`.
    """
    step()  # also compiles its kernels, which cannot happen inside a capture
    expected = output.clone()
    replay = capture(step)
    output.fill_(torch.nan)
    replay()
    if problem := disagreement(output, expected, dtype):
        raise NotCapturable(f"a replay {problem} against the eager step")
    return replay


class StepGraphs:
    """A graph replays fixed addresses, so each batch is copied into buffers that never move."""

    def __init__(
        self,
        kernels: Kernels,
        capture: Capture,
        model: Callable[[Tensor, Tensor, Paging], Tensor],
        output: Tensor,
        *,
        max_tokens: int,
        context: int,
    ) -> None:
        """`model` takes token ids, the rows that need logits, and the paging. Its result is copied
        to `output`. Overwrites the cache's first two blocks. Raises `NotCapturable`."""
        self.largest = min(max_tokens, _BUCKETS[-1])
        self._sizes = [*(size for size in _BUCKETS if size < self.largest), self.largest]
        self.output = output  # eager steps write here too, which saves a copy of the logits
        self._kernels = kernels
        new = partial(torch.zeros, dtype=torch.int32, device=kernels.device)
        # Each row starts at a multiple of 16 bytes: Triton compiles anew for any other pointer.
        width = self.largest // 4 * 4 + 4
        self._ids = new(self.largest, dtype=torch.int64)
        self._fields = new(6, width)  # as `_load` fills them
        self._tables = new(min(self.largest, len(output)), -(-context // kernels.block_size))

        def step(size: int) -> None:
            rows, positions, slots, starts, lengths, counts = self._fields
            most = min(size, len(output))  # sequences, and rows of logits
            paging = Paging(
                *(positions[:size], slots[:size], starts[: most + 1], lengths[:most]),
                *(self._tables[:most], counts[:2], (most, min(most, size - 1))),
            )
            output[:most] = model(self._ids[:size], rows[:most].long(), paging)

        self._replays: dict[int, Step] = {}
        for size in reversed(self._sizes):  # the smaller ones fit in what the largest leaves
            spans = [Span(2, 3, [0]), Span(0, min(3, size - 1), [1])][:size]
            ids = np.arange(sum(span.stop - span.start for span in spans)) % output.shape[1]
            self._load(upload(ids, np.int64, kernels.device), [0, len(ids) - 1][:size], spans)
            self._replays[size] = capture_checked(
                capture, partial(step, size), output[: len(spans)], kernels.activation_dtype
            )

    def run(self, ids: Tensor, rows: list[int], spans: Sequence[Span]) -> Tensor:
        """Returns the logits of `rows`, which last until the next step."""
        self._load(ids, rows, spans)
        self._replays[self._sizes[bisect_left(self._sizes, len(ids))]]()
        return self.output[: len(rows)]

    def _load(self, ids: Tensor, rows: list[int], spans: Sequence[Span]) -> None:
        paging = Paging.of(spans, self._kernels.block_size, _HOST)
        columns = (
            (np.asarray(rows), 0),
            (paging.positions.numpy(), 0),
            (paging.slots.numpy(), -1),
            (paging.query_starts.numpy(), len(ids)),
            (paging.context_lens.numpy(), 0),
            (paging.counts.numpy(), 0),
        )
        fields = np.empty(self._fields.shape, np.int32)
        for field, (values, padding) in zip(fields, columns, strict=True):
            field[: len(values)], field[len(values) :] = values, padding
        device, tables = self._kernels.device, paging.block_tables.numpy()
        self._ids[: len(ids)] = ids
        self._fields.copy_(upload(fields, np.int32, device))
        self._tables[: len(tables), : tables.shape[1]] = upload(tables, np.int32, device)
