"""Speaks HTTP to another server on loopback: its canary, its health, and clients' requests."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import anyio
import orjson

from engine_proc.protocol import Forward, Relayed, RequestError
from gpu_share.footprint import Kind
from router.backends.external.events import ResponseRewriter, error_of

_CANARIES: list[tuple[Kind, str, dict[str, Any]]] = [
    (
        "generate",
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2},
    ),
    ("generate", "/v1/completions", {"prompt": "Hello", "max_tokens": 2}),
    ("embed", "/v1/embeddings", {"input": "Hello"}),
    ("rerank", "/v1/rerank", {"query": "Hello", "documents": ["Hello"]}),
]
_POLL_SECONDS = 0.2
_LONGEST_EVENT = 16 << 20


class Broken(Exception):
    """The connection failed, or the answer stopped short or was not of the protocol."""


class Upstream:
    def __init__(self, port: int, model: str) -> None:
        self._model = model
        self._canary = _CANARIES[0]
        # A kept connection that the server has just closed would look like its crash.
        self.session = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_LONGEST_EVENT // 2,
        )

    async def first_canary(self) -> Kind:
        """Waits for the server to load. Raises `RequestError` if it refuses every canary."""
        refusals: list[RequestError] = []
        while len(refusals) < len(_CANARIES):
            self._canary = _CANARIES[len(refusals)]
            try:
                await self._sing()
                return self._canary[0]
            except Broken:
                pass
            except RequestError as error:
                if error.status != 503:  # which says that it is still loading
                    refusals.append(error)
                    continue
            await anyio.sleep(_POLL_SECONDS)
        raise refusals[0]

    async def passes_canary(self) -> bool:
        try:
            await self._sing()
        except Broken:
            return False
        except RequestError as error:
            return error.status == 429
        return True

    async def is_healthy(self) -> bool:
        """Asks the health route. A server that has none is healthy if it answers at all."""
        try:
            async with self.session.get("/health", allow_redirects=False) as response:
                return response.status < 500
        except aiohttp.ClientError:
            return False

    async def relay(self, ticket: int, asked: Forward, request_id: str) -> AsyncIterator[Relayed]:
        """Raises `Broken`, or `RequestError` with the server's own error."""
        rewriter = ResponseRewriter(ticket, asked.body.get("model"))
        try:
            async with self.session.post(
                asked.path,
                data=orjson.dumps(asked.body | {"model": self._model}),
                headers={"Content-Type": "application/json", "X-Request-Id": request_id},
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise error_of(await response.read(), response.status)
                if response.content_type != "text/event-stream":
                    yield rewriter.whole(await response.read())
                    return
                async for line in response.content:
                    if part := rewriter.feed(line):
                        yield part
                yield rewriter.end()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
            raise Broken(f"{type(error).__name__}: {error}"[:300]) from error

    async def _sing(self) -> None:
        _, path, body = self._canary
        async for _part in self.relay(-1, Forward(path, body), "canary"):
            pass
