"""Runs a list of instructions on a team of threads, in one native call."""

from typing import Any

from numba import prange

from bulkhead_kernels.cpu.attention import attention
from bulkhead_kernels.cpu.compiler import entry_point, native
from bulkhead_kernels.cpu.intrinsics import atomic_increment, atomic_read, longs, yield_core
from bulkhead_kernels.cpu.layout import ATTENTION, LINEAR, RMS_NORM, ROTARY_WRITE, SILU_MUL
from bulkhead_kernels.cpu.linear import linear
from bulkhead_kernels.cpu.rowwise import rms_norm, rotary_write, silu_mul
from bulkhead_kernels.cpu.sampling import sample

_SPINS = 20_000  # some microseconds, after which a waiting thread offers its core to others


@entry_point
def execute(program: Any, step: Any, counters: int, threads: int, parts: int) -> None:
    """`counters` is the address of 128 zeroed bytes."""
    for _ in prange(threads):
        _work(program, step, counters, parts)


@native
def _work(program: Any, steps: Any, counters: int, parts: int) -> None:
    """Takes parts of instructions by ticket, each once the instruction before it is complete.

    Unlike a barrier, this never waits for a thread that holds no work: if the router takes one
    of the cores for a while, the other threads do that thread's share.
    """
    taken, finished = longs(counters), longs(counters + 64)
    step = steps[0]
    ticket = atomic_increment(taken)
    while ticket < len(program) * parts:
        op, part = program[ticket // parts], ticket % parts
        spins = 0
        while atomic_read(finished) < ticket - part:
            spins += 1
            if spins > _SPINS:
                yield_core()
        if op.code == LINEAR:
            linear(op, step, part, parts)
        elif op.code == ATTENTION:
            attention(op, step, part, parts)
        else:
            for row in range(step.rows * part // parts, step.rows * (part + 1) // parts):
                if op.code == RMS_NORM:
                    rms_norm(op, row)
                elif op.code == SILU_MUL:
                    silu_mul(op, row)
                elif op.code == ROTARY_WRITE:
                    rotary_write(op, step, row)
                else:
                    sample(op, row)
        atomic_increment(finished)
        ticket = atomic_increment(taken)
