"""Compiles the CPU kernels ahead of the first engine. Its argument is the lifeline."""

import sys

from engine_proc.process.lifeline import tie

if __name__ == "__main__":
    tie(int(sys.argv[1]))
    from bulkhead_kernels.cpu import build

    build.load()
