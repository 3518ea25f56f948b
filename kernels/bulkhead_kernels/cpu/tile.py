"""The GEMM microkernel of linear and attention: a few rows times a panel, in registers."""

from collections import namedtuple
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bulkhead_kernels.cpu.compiler import intrinsic
from bulkhead_kernels.cpu.intrinsics import F32, I32, I64, call
from bulkhead_kernels.cpu.layout import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT16,
    FLOAT32,
    INT8,
    ITEM_BYTES,
    LANES,
    MULTIPLIES_PAIRS,
    PANEL,
    TILE_ROWS,
)

Tile = namedtuple(
    "Tile",
    "rows depth x x_stride panel storage out out_stride scales bias accumulate ahead ahead_step",
)
"""`out[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL] * scales + bias`, all int64.

`scales` and `bias` may be 0, and `accumulate` adds to `out`. The loop prefetches from `ahead`,
moving `ahead_step` bytes a turn, so that the next panel arrives while this one is multiplied.
If the panel holds pairs, `x` holds bfloat16 pairs and `depth` counts pairs.
"""

_VECTOR, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


SYMBOL = "bulkhead_multiply"


@intrinsic
def multiply(typing: Any, tile: Any) -> Any:
    """Calls `multiply_at`, which must have been exported as `SYMBOL`."""

    def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address = builder.ptrtoint(cgutils.alloca_once_value(builder, arguments[0]), I64)
        call(builder, SYMBOL, ir.VoidType(), address)
        return context.get_dummy_value()

    return types.none(tile), lower


def multiply_at(address: int) -> None:
    _multiply_at(address)


@intrinsic
def _multiply_at(typing: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        offsets = range(0, 8 * len(Tile._fields), 8)
        _emit(builder, Tile(*(builder.load(_at(builder, arguments[0], i, I64)) for i in offsets)))
        return context.get_dummy_value()

    return types.none(types.int64), lower


def _emit(builder: Any, tile: Tile) -> None:
    """One unrolled loop for each storage type and number of rows."""
    done = builder.append_basic_block()
    variants = builder.switch(builder.add(builder.shl(tile.storage, I64(4)), tile.rows), done)
    for storage in range(len(ITEM_BYTES) if MULTIPLIES_PAIRS else BFLOAT16_PAIRS):
        for rows in range(1, TILE_ROWS + 1):
            builder.position_at_end(builder.append_basic_block())
            variants.add_case(I64(storage << 4 | rows), builder.block)
            _store(builder, tile, storage, _sum_products(builder, tile, storage, rows))
            builder.branch(done)
    builder.position_at_end(done)


def _sum_products(builder: Any, tile: Tile, storage: int, rows: int) -> list[list[Any]]:
    """Emits the loop over the depth. Returns two vectors for each row."""
    x_rows = [builder.add(tile.x, builder.mul(tile.x_stride, I64(row))) for row in range(rows)]
    x_rows = [builder.inttoptr(address, F32.as_pointer()) for address in x_rows]
    before, loop = builder.block, builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    k = builder.phi(I64)
    sums = [[builder.phi(_VECTOR) for _ in range(2)] for _ in range(rows)]

    ahead = builder.add(tile.ahead, builder.mul(k, tile.ahead_step))
    for line in range(0, PANEL * ITEM_BYTES[storage], 64):
        target = _at(builder, ahead, line, ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(3), I32(1))
    weights = builder.add(tile.panel, builder.mul(k, I64(PANEL * ITEM_BYTES[storage])))
    read, add_product = (_widen, _add_product) if storage < BFLOAT16_PAIRS else (_pairs, _add_dot)
    halves = read(builder, weights, storage)
    updated = []
    for x_row, row_sums in zip(x_rows, sums, strict=True):
        x = builder.insert_element(_VECTOR(None), builder.load(builder.gep(x_row, [k])), I32(0))
        x = _shuffle(builder, x, x, [0] * LANES)
        updated.append(
            [add_product(builder, x, *each) for each in zip(halves, row_sums, strict=True)]
        )
        for total, value in zip(row_sums, updated[-1], strict=True):
            total.add_incoming(_VECTOR(None), before)
            total.add_incoming(value, loop)

    following = builder.add(k, I64(1))
    k.add_incoming(I64(0), before)
    k.add_incoming(following, loop)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", following, tile.depth), loop, after)
    builder.position_at_end(after)
    return updated


def _widen(builder: Any, address: Any, storage: int) -> list[Any]:
    """Loads a panel's row as two float32 vectors: halves, or for bfloat16 evens and odds."""
    if storage == BFLOAT16:  # the upper half of a float32, so one shift and one mask widen it
        words = builder.load(_at(builder, address, 0, _WORDS), align=1)
        evens = builder.shl(words, _WORDS([16] * LANES))
        odds = builder.and_(words, _WORDS([-65536] * LANES))
        return [builder.bitcast(half, _VECTOR) for half in (evens, odds)]
    item = {FLOAT32: F32, FLOAT16: ir.HalfType()}.get(storage, ir.IntType(8))
    halves = [
        builder.load(_at(builder, address, offset, ir.VectorType(item, LANES)), align=1)
        for offset in (0, LANES * ITEM_BYTES[storage])
    ]
    if storage == FLOAT32:
        return halves
    convert = builder.fpext if storage == FLOAT16 else builder.sitofp
    return [convert(half, _VECTOR) for half in halves]


def _add_product(builder: Any, x: Any, weights: Any, total: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, x, weights, total)


def _pairs(builder: Any, address: Any, storage: int) -> list[Any]:
    """One row of a panel as two vectors of bfloat16 pairs. bfloat16 holds any int8 exactly."""
    if storage == BFLOAT16_PAIRS:
        return [builder.load(_at(builder, address, i, _WORDS), align=1) for i in (0, LANES * 4)]
    halves, shorts = [], ir.VectorType(ir.IntType(16), 2 * LANES)
    for offset in (0, LANES * 2):
        low, high = _widen(builder, builder.add(address, I64(offset)), INT8)
        narrow = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", shorts, high, low)
        halves.append(builder.bitcast(narrow, _WORDS))
    return halves


def _add_dot(builder: Any, x: Any, weights: Any, total: Any) -> Any:
    pairs = builder.bitcast(x, _WORDS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, total, weights, pairs)


def _store(builder: Any, tile: Tile, storage: int, sums: list[list[Any]]) -> None:
    if storage == BFLOAT16:
        order = [column // 2 + column % 2 * LANES for column in range(PANEL)]
        sums = [
            [_shuffle(builder, evens, odds, order[i : i + LANES]) for i in (0, LANES)]
            for evens, odds in sums
        ]
    outs = [builder.add(tile.out, builder.mul(tile.out_stride, I64(i))) for i in range(len(sums))]
    for wanted, addresses, combine in (
        (tile.scales, [tile.scales] * len(sums), builder.fmul),
        (tile.bias, [tile.bias] * len(sums), builder.fadd),
        (tile.accumulate, outs, builder.fadd),
    ):
        skipped = builder.block
        with builder.if_then(builder.icmp_signed("!=", wanted, I64(0))):
            taken = builder.block
            combined = [
                [
                    combine(half, builder.load(_at(builder, address, i * LANES * 4), align=1))
                    for i, half in enumerate(row)
                ]
                for address, row in zip(addresses, sums, strict=True)
            ]
        for row, combined_row in zip(sums, combined, strict=True):
            for i in range(2):
                either = builder.phi(_VECTOR)
                either.add_incoming(row[i], skipped)
                either.add_incoming(combined_row[i], taken)
                row[i] = either
    for address, row in zip(outs, sums, strict=True):
        for i, half in enumerate(row):
            builder.store(half, _at(builder, address, i * LANES * 4), align=1)


def _at(builder: Any, address: Any, offset: int, item: Any = _VECTOR) -> Any:
    return builder.inttoptr(builder.add(address, I64(offset)), item.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, _WORDS(lanes))
