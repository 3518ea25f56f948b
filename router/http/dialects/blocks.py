"""Serves a reply that is a list of blocks: reasoning, text and tool calls."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson
from aiohttp import web

from engine_proc.protocol import Delta, RequestError
from router.actor.cursor import Cursor
from router.http.writing import respond_in_pieces, stream_events
from router.schemas.pacing import for_each
from router.schemas.results import Call, Choice

Event = dict[str, Any]


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: Call | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """A dialect says which events open, grow and close a block, and what the whole looks like."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.blocks: list[Block] = []

    @abstractmethod
    def whole(self) -> Event: ...

    @abstractmethod
    def begin(self) -> Iterator[Event]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def grow(self, block: Block, piece: str) -> Iterator[Event]: ...

    @abstractmethod
    def close(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def end(self) -> Iterator[Event]: ...

    @abstractmethod
    def failure(self, error: RequestError) -> Event: ...

    def frame(self, event: Event) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))

    @property
    def last(self) -> Delta:
        return self.cursor.entries[0].deltas[-1]

    async def serve(self, request: web.Request, *, stream: bool) -> web.StreamResponse:
        with self.cursor:
            if stream:
                await self.cursor.accepted()
                return await stream_events(
                    request, self._frames(), lambda error: self.frame(self.failure(error)), end=b""
                )
            await self.cursor.finished()
        await for_each(self.cursor.entries[0].deltas, lambda delta: list(self._add(delta)))
        return await respond_in_pieces(request, self.whole())

    async def _frames(self) -> AsyncIterator[Iterator[bytes]]:
        yield map(self.frame, self.begin())
        async for batch in self.cursor.batches():
            yield (self.frame(event) for _, delta in batch for event in self._add(delta))
        yield map(self.frame, self.end())

    def _add(self, delta: Delta) -> Iterator[Event]:
        part = Choice.of(self.cursor.id, [delta])
        if part.reasoning:
            yield from self._write(Block(len(self.blocks), "reasoning"), part.reasoning)
        if part.text:
            yield from self._write(Block(len(self.blocks), "text"), part.text)
        for call in part.tool_calls:
            yield from self._write(Block(len(self.blocks), "call", call), call.arguments)
        if part.finish_reason and self.blocks:
            yield from self.close(self.blocks[-1])

    def _write(self, new: Block, piece: str) -> Iterator[Event]:
        if not self.blocks or new.call or self.blocks[-1].kind != new.kind:
            if self.blocks:
                yield from self.close(self.blocks[-1])
            self.blocks.append(new)
            yield from self.open(new)
        self.blocks[-1].pieces.append(piece)
        yield from self.grow(self.blocks[-1], piece)
