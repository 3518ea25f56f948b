"""The sizes and records that Python and the native code agree on."""

import numpy as np
from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_AVX512 = "+avx512f" in _FEATURES

MULTIPLIES_PAIRS = "+avx512bf16" in _FEATURES and "+sse4a" in _FEATURES
"""Whether to use `vdpbf16ps`. It beats float32 only on AMD, and only AMD CPUs have SSE4a."""

LANES = 16 if _AVX512 else 8
PANEL = 2 * LANES
"""Outputs in a panel. A packed matrix is [outputs / PANEL][inputs][PANEL]."""

TILE_ROWS = 12 if _AVX512 else 6
"""Rows multiplied at once: with two vectors a row, as many as the registers hold."""

BLOCK = PANEL
"""Tokens in a cache block, which makes one head's keys in a block a panel: [head_dim][BLOCK].

Its values are panels too: [head_dim / PANEL][BLOCK][PANEL].
"""

FLOAT32, BFLOAT16, FLOAT16, INT8, BFLOAT16_PAIRS, INT8_PAIRS = range(6)
"""A pair is one output's weights for two neighbouring inputs, and is packed as one item."""

ITEM_BYTES = (4, 2, 2, 1, 4, 2)

LINEAR, GROUPED_LINEAR, ATTENTION, CONVOLVE, SCAN = range(5)
RMS_NORM, SILU_MUL, ROTARY_WRITE, WRITE_CACHE, SAMPLE = range(5, 10)
ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, GREATER, COPY_WHERE = range(10, 17)
SWISH, GELU, SIGMOID, SOFTPLUS, RSQRT, EXP, LOG, TANH, FLOOR = range(17, 26)
SUM, LAYER_NORM, GROUP_RMS_NORM, SOFTMAX, TOP_K, GATHER, SCATTER = range(26, 33)
"""An instruction's code. Each line is a kind, and native code tells the kinds by their ranges."""

# Addresses and strides are in bytes, and steps in floats. Unused fields are zero.
_INTEGERS = (
    *("code", "x", "x_stride", "out", "out_stride", "inputs", "outputs"),
    *("weight", "storage", "bias", "scales", "accumulate", "matrices"),
    *("keys", "values", "table", "heads", "kv_heads", "head_dim", "value_dim"),
    *("window", "chunked", "sees_images", "sinks"),
    *("cos_sin", "cos_sin_stride", "query_norm", "key_norm", "settings"),
    *("states", "taps", "delta_rule", "keys_stride", "values_stride"),
    *("decays", "decays_stride", "decay_dim"),
    *("y", "y_stride", "groups", "x_group", "y_group", "out_group", "x_step", "y_step", "out_step"),
)
INSTRUCTION = np.dtype(
    [(name, np.int64) for name in _INTEGERS]
    + [(name, np.float32) for name in ("eps", "scale", "softcap", "cubic")],
    align=True,
)

STEP = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("rows", "sequences", "query_starts", "context_lens", "state_slots", "ends"),
            *("tables", "program", "length", "parts", "counters"),
        )
    ]
)
"""One run of a list of instructions. `counters` is the address of 128 zeroed bytes."""

TABLE = np.dtype([(name, np.int64) for name in ("slots", "blocks", "width")])
"""One block table. A step's `tables` is the address of an array of these."""
