"""Paged attention with an online softmax. The queries that share a key head form a tile."""

import triton.language as tl

from bulkhead_kernels.cuda.jit import jit


@jit("table_stride", "splits")
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    qkv_stride: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (tiles * splits, sequences, key heads), and `out` [tokens, heads, splits, DIM].

    A split covers one part of the context, so that a few long sequences still fill the device.
    With `log_totals`, each writes the log of its softmax denominator for `merge`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    sequence, kv_head = tl.program_id(1), tl.program_id(2)
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start
    if tile * ROWS >= tokens * GROUP:
        return
    length = tl.load(context_lens + sequence)
    past = length - tokens

    rows = tile * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_DIM)
    token, head = (start + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    positions = past + rows // GROUP
    real_rows = rows < tokens * GROUP
    real = real_rows[:, None] & (dims < DIM)[None, :]
    query = tl.load(qkv + (token * qkv_stride + head * DIM)[:, None] + dims[None, :], real, 0.0)

    low = 0
    if WINDOW:
        low = tl.maximum(past + tile * ROWS // GROUP + 1 - WINDOW, 0)
    high = tl.minimum(past + (tile * ROWS + ROWS - 1) // GROUP + 1, length)
    share = tl.cdiv(tl.cdiv(high - low, splits), COLUMNS) * COLUMNS
    begin = low + split * share
    end = tl.minimum(begin + share, high)

    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for first in range(begin, end, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        cached = columns < end
        blocks = tl.load(block_tables + sequence * table_stride + columns // BLOCK, cached, 0)
        places = ((blocks.to(tl.int64) * KV_HEADS + kv_head) * BLOCK + columns % BLOCK) * DIM
        places = places[:, None] + dims[None, :]
        wanted = cached[:, None] & (dims < DIM)[None, :]
        key = tl.load(keys + places, wanted, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP
        distance = positions[:, None] - columns[None, :]
        visible = cached[None, :] & (distance >= 0)
        if WINDOW:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value = tl.load(values + places, wanted, 0.0)
        result *= fade[:, None]
        result = tl.dot(weights.to(value.dtype), value, result, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split may be empty
    place = (token * HEADS + head) * splits + split
    tl.store(out + place[:, None] * DIM + dims[None, :], result / total[:, None], real)
    if log_totals is not None:
        tl.store(log_totals + place, peak + tl.log(total), real_rows)


@jit("splits")
def merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Joins the splits of one token's head, each weighted by its part of the denominator."""
    head = tl.program_id(0).to(tl.int64)
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    logs = tl.load(log_totals + head * splits + split, split < splits, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    real = (split < splits)[:, None] & (dims < DIM)[None, :]
    results = tl.load(parts + (head * splits + split)[:, None] * DIM + dims[None, :], real, 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, merged, dims < DIM)
