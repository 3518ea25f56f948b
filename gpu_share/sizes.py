"""Byte counts as people read them."""

MIB = 1 << 20
GIB = 1 << 30


def format_bytes(count: int) -> str:
    return f"{count / GIB:.2f} GiB" if abs(count) >= GIB else f"{count / MIB:.0f} MiB"
