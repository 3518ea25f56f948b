"""Streams on LoRA adapters of rank 16 that change every linear layer, beside the base's."""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks.harness import SMOL, bulkhead, prompt
from tests.support.adapters import make_adapter

TOKENS = 128
ROWS = ((8, 4), (1, 1), (32, 4))  # streams, and the adapters that they are spread over


async def rate(client, names):
    began = time.perf_counter()
    await asyncio.gather(*(client.stream(name, prompt(TOKENS), TOKENS) for name in names))
    return len(names) * TOKENS / (time.perf_counter() - began)


async def main(model, quantization, rounds):
    with tempfile.TemporaryDirectory() as folder:
        base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        adapters = {f"a{index}": f"{folder}/{index}" for index in range(4)}
        for seed, path in enumerate(adapters.values()):
            make_adapter(Path(path), base, rank=16, seed=seed, size=0.01)
        entry = {"model": model, "adapters": adapters, "quantization": quantization}
        async with bulkhead(m=entry) as client:
            await rate(client, [*adapters, "m"])
            for streams, count in ROWS:
                sides = (["m"] * streams, [f"a{index % count}" for index in range(streams)])
                rates = [[await rate(client, names) for names in sides] for _ in range(rounds)]
                plain, adapted = map(statistics.median, zip(*rates, strict=True))
                print(
                    f"{streams} streams on {count} adapters: {adapted:.1f} tokens/s, and "
                    f"{plain:.1f} on the base; ratio {adapted / plain:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    asyncio.run(main(**vars(parser.parse_args())))
