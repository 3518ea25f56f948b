"""Perplexity in float32, in the checkpoint's type and in int8, on a text's first 8,192 tokens."""

import argparse
import asyncio
import math
import statistics
from pathlib import Path

from benchmarks.harness import SMOL, bulkhead

TOKENS, WINDOW = 8192, 1024


async def post(client, path, **body):
    async with client.session.post(client.url + path, json=body, raise_for_status=True) as response:
        return await response.json()


async def main(options):
    text = options.text.read_text("utf-8-sig")[: 10 * TOKENS]
    entry, results = {"model": options.model}, {}
    variants = {"float32": {"dtype": "float32"}, "plain": {}, "int8": {"quantization": "int8"}}
    async with bulkhead(**{name: entry | keys for name, keys in variants.items()}) as client:
        ids = (await post(client, "/tokenize", model="plain", prompt=text))["tokens"][:TOKENS]
        windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
        scoring = {"prompt": windows, "echo": True, "logprobs": 0, "max_tokens": 0}
        for name in variants:
            choices = (await post(client, "/v1/completions", model=name, **scoring))["choices"]
            logprobs = [value for c in choices for value in c["logprobs"]["token_logprobs"][1:]]
            results[name] = math.exp(-statistics.fmean(logprobs))
    print(f"{results}: int8 is {results['int8'] / results['plain'] - 1:+.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMOL)
    asyncio.run(main(parser.parse_args()))
