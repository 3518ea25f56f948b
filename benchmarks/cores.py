"""The time that two CPU models take when busy together, over the time of the two in turn."""

import asyncio
import statistics
import time

from benchmarks.harness import SMOL, bulkhead, prompt


async def seconds(client, names, streams):
    began = time.perf_counter()
    await asyncio.gather(
        *(client.stream(n, prompt(128), 128) for n in names for _ in range(streams))
    )
    return time.perf_counter() - began


async def main():
    async with bulkhead(a={"model": SMOL}, b={"model": SMOL}) as client:
        for streams in (1, 8):
            ratios = []
            for _ in range(3):
                in_turn = sum([await seconds(client, name, streams) for name in "ab"])
                ratios.append(await seconds(client, "ab", streams) / in_turn)
            print(f"{streams} stream(s) each: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    asyncio.run(main())
