"""The CUDA rows, on random weights and with no network. Needs about 20 GB of disk."""

import argparse
import asyncio
import gc
import random
import statistics
import tempfile
import time
from pathlib import Path

import pynvml
import torch
import transformers
from tokenizers import Tokenizer, models

from benchmarks.harness import bulkhead, prompt
from benchmarks.throughput import decode

SHAPES = {  # width, inner width, layers, heads, key heads
    "8B": (4096, 14336, 32, 32, 8),
    "1B": (2048, 8192, 16, 32, 8),
}
VOCABULARY = 128256


def build(shape):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip((*names, "num_key_value_heads"), SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=4096, **sizes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def word_tokenizer():
    """Every id has a text, so that each token of a stream is a chunk that can be timed."""
    words = models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def peer_rate(model, jobs):
    """Output tokens a second from transformers' continuous batching, in this process."""
    config = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=1024)
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        began = time.perf_counter()
        for ids, tokens in jobs:
            manager.add_request(ids, max_new_tokens=tokens)
        results = [manager.get_result(timeout=600) for _ in jobs]
        return sum(len(each.generated_tokens) for each in results) / (time.perf_counter() - began)


async def our_rate(client, name, jobs):
    began = time.perf_counter()
    await asyncio.gather(*(client.stream(name, ids, tokens) for ids, tokens in jobs))
    return sum(tokens for _, tokens in jobs) / (time.perf_counter() - began)


def used_bytes():
    """By the driver's count, for the whole card: in a container it shows no usable pids."""
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used


async def shares(folder, jobs):
    """Loads three engines in turn and fills each, so that the card's growth is that engine's."""
    entry = {"model": str(folder), "memory_fraction": 0.3, "on_demand": True}
    async with bulkhead(a=entry, b=entry, c=entry) as client:
        for name in "abc":
            before = used_bytes()
            await our_rate(client, name, jobs)
            budget = (await client.model(name))["engines"][0]["memory_budget_bytes"]
            print(f"engine {name}: {(used_bytes() - before) / budget:.1%} of its share")


async def main(options, root):
    pynvml.nvmlInit()
    chance = random.Random(0)
    jobs = [(prompt(chance.randint(100, 1024)), chance.randint(100, 1024)) for _ in range(256)]
    print(torch.cuda.get_device_name())
    for shape in options.shapes:
        model, folder = build(shape), root / shape
        read = 2 * (model.num_parameters() - model.get_input_embeddings().weight.numel())
        limit = options.bandwidth / read
        model.save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)
        theirs = peer_rate(model, jobs)
        del model
        gc.collect()
        torch.cuda.empty_cache()
        async with bulkhead(m={"model": str(folder), "memory_fraction": 0.85}) as client:
            alone = statistics.median([await decode(client, "m", [prompt(128)]) for _ in range(3)])
            ours = await our_rate(client, "m", jobs)
        print(f"{shape}, one stream: {alone:.0f} tokens/s, {alone / limit:.0%} of the limit")
        print(f"{shape}, 256 requests: {ours:.0f} tokens/s, {ours / theirs:.2f} of transformers'")
    await shares(folder, jobs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--bandwidth", type=float, default=3.0e12, help="bytes/s; an H100's")
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(parser.parse_args(), Path(name)))
