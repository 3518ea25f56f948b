"""What the router costs another server: its throughput through Bulkhead, over that without.

Both go to the same process, in alternating rounds.
"""

import argparse
import asyncio
import statistics
import time

import psutil

from benchmarks.harness import bulkhead, command_entry, connect, words

STREAMS = (1, 8, 32)
PROMPT_TOKENS, TOKENS = 32, 128


async def rate(client, streams):
    began = time.perf_counter()
    await asyncio.gather(
        *(client.stream("m", words(PROMPT_TOKENS), TOKENS) for _ in range(streams))
    )
    return streams * TOKENS / (time.perf_counter() - began)


async def main(command, rounds):
    async with bulkhead(m=command_entry(command, max_num_seqs=max(STREAMS))) as relayed:
        server = psutil.Process((await relayed.model("m"))["engines"][0]["pid"])
        (port,) = {each.laddr.port for each in server.net_connections() if each.status == "LISTEN"}
        async with connect(f"http://127.0.0.1:{port}") as direct:
            await rate(direct, max(STREAMS))
            for streams in STREAMS:
                rates = {"direct": [], "relayed": []}
                order = [("direct", direct), ("relayed", relayed)]
                for _ in range(rounds):
                    for name, client in order:
                        rates[name].append(await rate(client, streams))
                    order.reverse()
                ratios = [b / a for a, b in zip(*rates.values(), strict=True)]
                alone, through = map(statistics.median, rates.values())
                print(
                    f"{streams} streams: direct {alone:.0f} tokens/s, relayed {through:.0f},",
                    f"ratio {statistics.median(ratios):.3f}",
                    f"({min(ratios):.2f} to {max(ratios):.2f})",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", help="the server's command line, with {port}")
    parser.add_argument("--rounds", type=int, default=9)
    asyncio.run(main(**vars(parser.parse_args())))
