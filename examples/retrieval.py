"""Answers a question from text files: embeddings find passages, a reranker picks, a chat answers.

bulkhead serve examples/retrieval.yaml
python examples/retrieval.py "What happens to a request that crashes the engine?" docs/*.md
"""

import argparse
import json
import os
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

BATCH, CANDIDATES, SOURCES = 256, 12, 2


def post(url, path, **body):
    headers = {"Authorization": f"Bearer {os.environ.get('BULKHEAD_API_KEY')}"}
    return urlopen(Request(f"{url}/v1/{path}", json.dumps(body).encode(), headers))


def read_passages(paths):
    """Each paragraph's file and text."""
    paragraphs = ((path, p) for path in paths for p in path.read_text("utf-8").split("\n\n"))
    return [(path, " ".join(p.split())[:1500]) for path, p in paragraphs if len(p.split()) > 5]


def embed(url, texts):
    for start in range(0, len(texts), BATCH):
        batch = texts[start : start + BATCH]
        with post(url, "embeddings", model="embed", input=batch, truncate=True) as reply:
            yield from (each["embedding"] for each in json.load(reply)["data"])


def retrieve(url, question, passages):
    asked, *vectors = embed(url, [question, *(text for _, text in passages)])
    closeness = [sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors]
    near = [each for _, each in sorted(zip(closeness, passages, strict=True))[-CANDIDATES:]]
    fields = {"query": question, "documents": [text for _, text in near], "top_n": SOURCES}
    with post(url, "rerank", model="rerank", truncate=True, **fields) as reply:
        return [near[result["index"]] for result in json.load(reply)["results"]]


def answer(url, question, sources):
    notes = "\n\n".join(text for _, text in sources)
    messages = [{"role": "user", "content": f"{notes}\n\nAnswer from the text above: {question}"}]
    fields = {"messages": messages, "temperature": 0, "max_tokens": 80, "stream": True}
    with post(url, "chat/completions", model="chat", **fields) as reply:
        for event in (json.loads(line[6:]) for line in reply if line.startswith(b"data: {")):
            if "error" in event:
                sys.exit(event["error"]["message"])
            yield event["choices"][0]["delta"].get("content") or ""


def main(url, question, files):
    if not (passages := read_passages(files)):
        sys.exit("The files have no paragraph of more than five words.")
    sources = retrieve(url, question, passages)
    for piece in answer(url, question, sources):
        print(piece, end="", flush=True)
    print("\n\nSources:", *(f"{path}: {text[:70]}" for path, text in sources), sep="\n  ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("question")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    try:
        main(**vars(parser.parse_args()))
    except HTTPError as error:
        sys.exit(json.load(error)["error"]["message"])
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read a file or reach the server: {error}")
