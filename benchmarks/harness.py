"""What the benchmarks share: servers on loopback, and a timed streaming client."""

import asyncio
import contextlib
import json
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import orjson

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_random = random.Random(0)


def prompt(tokens):
    """Token ids, so that all servers read the same count. No two prompts share a prefix."""
    return [_random.randrange(1000, 30000) for _ in range(tokens)]


def words(tokens):
    """For a peer that takes no token ids. Each word is one token in GPT-2's vocabulary."""
    return "".join(_random.choices([" the", " old", " river", " and", " town", " was"], k=tokens))


@dataclass
class Answer:
    began: float
    times: list = field(default_factory=list)  # of each chunk that carried a choice
    text: str = ""
    usage: dict = field(default_factory=dict)


@dataclass
class Client:
    session: aiohttp.ClientSession
    url: str
    pid: int | None = None
    takes_ignore_eos: bool = True

    async def stream(self, model, ids, tokens, answer=None, **fields):
        """Greedy, with `ignore_eos`. Raises unless exactly `tokens` tokens arrive."""
        body = {
            "model": model,
            "prompt": ids,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if not self.takes_ignore_eos:
            del body["ignore_eos"]
        answer = answer or Answer(time.perf_counter())
        async with self.session.post(f"{self.url}/v1/completions", json=body | fields) as response:
            if response.status != 200:
                raise RuntimeError(await response.text())
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = orjson.loads(line[6:])
                    if "error" in event:
                        raise RuntimeError(event["error"])
                    answer.usage = event.get("usage") or answer.usage
                    if event["choices"]:
                        answer.times.append(time.perf_counter())
                        answer.text += event["choices"][0]["text"]
        if answer.usage["completion_tokens"] != tokens * fields.get("n", 1):
            raise RuntimeError(f"asked for {tokens} tokens and got {answer.usage}")
        return answer

    async def model(self, name):
        async with self.session.get(f"{self.url}/admin/models") as response:
            return next(m for m in (await response.json())["models"] if m["name"] == name)


@contextlib.asynccontextmanager
async def connect(url, pid=None, *, keep_alive=True):
    timeout = aiohttp.ClientTimeout(total=None)
    connector = aiohttp.TCPConnector(limit=0, force_close=not keep_alive)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
        yield Client(session, url, pid)


@contextlib.asynccontextmanager
async def launch(command, health=("/health",)):
    """Runs a server from a command line with `{port}` in it, and waits until it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = shlex.split(command.replace("{port}", str(port)))
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log)
        try:
            async with connect(f"http://127.0.0.1:{port}", process.pid) as client:
                for path in health:
                    while not await _is_healthy(client, path) and process.poll() is None:
                        await asyncio.sleep(0.2)
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{log.read().decode()[-2000:]}")
                yield client
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):  # llama-server may hang here
                process.wait(20)
            process.kill()
            process.wait()


async def _is_healthy(client, path):
    with contextlib.suppress(aiohttp.ClientError):
        async with client.session.get(client.url + path) as response:
            if b"is failed" in await response.read():
                raise RuntimeError(await client.model(path.removeprefix("/health/")))
            return response.status == 200
    return False


def command_entry(command, **settings):
    return {"model": "m", "command": shlex.split(command), "memory_fraction": 0.3} | settings


@contextlib.asynccontextmanager
async def bulkhead(settings=(), /, **models):
    """Speculation is off unless a model asks for it, because the peers run without."""
    settings = {"defaults": {"speculation": False}} | dict(settings)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "models.yaml")
        path.write_text(json.dumps({"state_dir": folder, "models": models} | settings))
        command = shlex.join(
            [sys.executable, "-m", "router", "serve", str(path), "--port", "{port}"]
        )
        async with launch(
            command,
            [f"/health/{name}" for name, entry in models.items() if not entry.get("on_demand")]
            or ["/health"],
        ) as client:
            yield client
