"""The time from SIGKILL until each of four short streams has its next token."""

import asyncio
import os
import signal
import statistics
import time

from benchmarks.harness import SMOL, Answer, bulkhead, prompt

ROUNDS = 7


async def pause(client):
    answers = [Answer(time.perf_counter()) for _ in range(4)]
    streams = asyncio.gather(*(client.stream("m", prompt(32), 64, answer) for answer in answers))
    pid = (await client.model("m"))["engines"][0]["pid"]
    while min(len(answer.times) for answer in answers) < 16:
        await asyncio.sleep(0.002)
    killed = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    await streams
    # A token that was already on its way does not count as the next one.
    return max(next(t for t in answer.times if t > killed + 0.1) for answer in answers) - killed


async def main():
    async with bulkhead(m={"model": SMOL}) as client:
        pauses = [await pause(client) for _ in range(ROUNDS)]
    print(f"median {statistics.median(pauses):.2f} s, worst {max(pauses):.2f} s, of {ROUNDS} kills")


if __name__ == "__main__":
    asyncio.run(main())
