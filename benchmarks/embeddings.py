"""Sentences a second: 32 concurrent one-sentence requests, beside sentence-transformers."""

import asyncio
import random
import statistics
import time

from sentence_transformers import SentenceTransformer

from benchmarks.harness import bulkhead

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, AT_ONCE, ROUNDS = 1024, 32, 3
WORDS = "the a ferry keeper river market opens closes before after winter morning quietly under old bridge children carry letters across town and with".split()  # noqa: E501, SIM905


async def over_http(client, sentences):
    waiting = iter(sentences)

    async def ask():
        for sentence in waiting:
            body = {"model": "m", "input": sentence, "encoding_format": "base64"}
            async with client.session.post(f"{client.url}/v1/embeddings", json=body) as response:
                response.raise_for_status()
                await response.read()

    await asyncio.gather(*(ask() for _ in range(AT_ONCE)))


async def main():
    chance, peer = random.Random(0), SentenceTransformer(MODEL, device="cpu")
    async with bulkhead(m={"model": MODEL, "device": "cpu"}) as client:
        seconds = {
            "Bulkhead": [],
            "peer, batches of 32 as they come": [],
            "peer, all sorted first": [],
        }
        for _ in range(1 + ROUNDS):  # the first warms up
            texts = [
                " ".join(chance.choices(WORDS, k=chance.randint(6, 30))) for _ in range(SENTENCES)
            ]
            marks = [time.perf_counter()]
            await over_http(client, texts)
            marks.append(time.perf_counter())
            for start in range(0, SENTENCES, AT_ONCE):
                peer.encode(texts[start : start + AT_ONCE], batch_size=AT_ONCE)
            marks.append(time.perf_counter())
            peer.encode(texts, batch_size=AT_ONCE)
            marks.append(time.perf_counter())
            for index, times in enumerate(seconds.values()):
                times.append(marks[index + 1] - marks[index])
    rates = {name: SENTENCES / statistics.median(times[1:]) for name, times in seconds.items()}
    for name, rate in rates.items():
        print(f"{name}: {rate:.0f} sentences/s; Bulkhead is at {rates['Bulkhead'] / rate:.2f}")


if __name__ == "__main__":
    asyncio.run(main())
