"""The longest pause in any of four short streams when an engine gets SIGKILL."""

import argparse
import asyncio
import os
import signal
import statistics
import time
from itertools import pairwise

from benchmarks.harness import SMOL, Answer, bulkhead, prompt

ROUNDS = 7


async def ready_engines(client):
    """A replica that waits to be restarted has no engine in the list."""
    return sum(engine["state"] == "ready" for engine in (await client.model("m"))["engines"])


async def pause(client, replicas):
    while await ready_engines(client) < replicas:
        await asyncio.sleep(0.1)
    answers = [Answer(time.perf_counter()) for _ in range(4)]
    streams = asyncio.gather(*(client.stream("m", prompt(32), 64, answer) for answer in answers))
    pid = (await client.model("m"))["engines"][0]["pid"]
    while min(len(answer.times) for answer in answers) < 16:
        await asyncio.sleep(0.002)
    killed = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    await streams
    gaps = (pair for answer in answers for pair in pairwise(answer.times))
    return max(later - earlier for earlier, later in gaps if later > killed)


async def main(replicas):
    async with bulkhead(m={"model": SMOL, "replicas": replicas}) as client:
        pauses = [await pause(client, replicas) for _ in range(ROUNDS)]
    print(f"median {statistics.median(pauses):.2f} s, worst {max(pauses):.2f} s, of {ROUNDS} kills")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=1)
    asyncio.run(main(parser.parse_args().replicas))
