"""Sampling without a sort: top-k and top-p are thresholds, found by bisection."""

import triton.language as tl

from bulkhead_kernels.cuda.jit import jit


@jit()
def sample(
    logits: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    logits_stride: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for each row. `scratch` is float32 [rows, COUNT]."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    settings += row * 5
    weights = scratch + row * COUNT
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)

    peak = tl.full([], -float("inf"), tl.float32)
    chosen = tl.full([], 0, tl.int32)
    for first in range(0, COUNT, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(logits + ids, ids < COUNT, -float("inf"))
        best, index = tl.max(tl.where(values == values, values, float("inf")), 0, True)
        chosen = tl.where(best > peak, first + index, chosen)
        peak = tl.maximum(peak, best)

    if tl.abs(peak) == float("inf"):
        chosen = tl.full([], -1, tl.int32)
    elif temperature > 0:
        for first in range(0, COUNT, TILE):
            ids = first + tl.arange(0, TILE)
            values = tl.load(logits + ids, ids < COUNT, 0.0)
            tl.store(weights + ids, tl.exp((values - peak) / temperature), ids < COUNT)
        tl.debug_barrier()
        floor = tl.full([], 0, tl.float32)
        if (top_k > 0) & (top_k < COUNT):
            floor = _highest_floor(weights, top_k, 1.0, COUNT, TILE)
        if top_p < 1:
            wanted = top_p * _mass(weights, floor, 0.0, COUNT, TILE)
            floor = tl.maximum(floor, _highest_floor(weights, wanted, 0.0, COUNT, TILE))
        floor = tl.maximum(floor, tl.load(settings + 3))
        chosen = _draw(weights, floor, tl.load(settings + 4), COUNT, TILE)
    tl.store(out + row, chosen)


@jit()
def _mass(
    weights: tl.tensor,
    floor: tl.tensor,
    LEAST: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The sum of the weights that reach `floor`; with `LEAST` 1, their number."""
    totals = tl.zeros([TILE], tl.float32)
    for first in range(0, COUNT, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(weights + ids, ids < COUNT, -1.0)
        totals += tl.where(values >= floor, tl.maximum(values, LEAST), 0.0)
    return tl.sum(totals)


@jit()
def _highest_floor(
    weights: tl.tensor,
    wanted: tl.tensor,
    LEAST: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps `wanted` mass. Positive floats sort as their bits do."""
    low = tl.full([], 0, tl.int32)
    high = tl.full([], 0x3F800000, tl.int32)
    for _ in range(30):
        middle = (low + high + 1) // 2
        enough = _mass(weights, middle.to(tl.float32, bitcast=True), LEAST, COUNT, TILE) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@jit()
def _draw(
    weights: tl.tensor, floor: tl.tensor, noise: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The last token that is kept and that starts at or before the drawn point."""
    left = noise * _mass(weights, floor, 0.0, COUNT, TILE)
    chosen = tl.full([], 0, tl.int32)
    for first in range(0, COUNT, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(weights + ids, ids < COUNT, 0.0)
        values = tl.where(values >= floor, values, 0.0)
        begun = (values > 0) & (tl.cumsum(values, 0) - values <= left)
        chosen = tl.maximum(chosen, tl.max(tl.where(begun, ids, 0)))
        left -= tl.sum(values)
    return chosen
