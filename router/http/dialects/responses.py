"""POST /v1/responses, as OpenAI's. Nothing is stored."""

import itertools
import secrets
import time
from collections.abc import Iterator

from aiohttp import web

from engine_proc.protocol import RequestError
from router.actor.cursor import Cursor
from router.http.bodies import checked, work_on_body
from router.http.dialects.blocks import Block, BlockReply, Event
from router.http.dialects.responses_request import ResponsesBody
from router.http.wire import ROUTER, responses_error
from router.schemas.checking import parse
from router.schemas.generation import ChatBody

routes = web.RouteTableDef()

_STEMS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


@routes.post("/v1/responses")
async def responses(request: web.Request) -> web.StreamResponse:
    router, body = request.app[ROUTER], await checked(request, ResponsesBody)
    chat = await work_on_body(request, lambda: parse(ChatBody, body.as_chat()))
    asked = await chat.request(router.config.allowed_media_domains)
    settings = await work_on_body(request, lambda: body.model_dump(exclude={"input", "stream"}))
    cursor = router.submit(body.model, asked, id=f"resp_{secrets.token_hex(12)}")
    return await _Response(cursor, settings).serve(request, stream=body.stream)


class _Response(BlockReply):
    def __init__(self, cursor: Cursor, settings: Event) -> None:
        """`settings` are the request's own fields, which each response repeats."""
        super().__init__(cursor)
        self._numbers = itertools.count()
        self._head: Event = {
            "id": cursor.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "store": False,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **settings,
        }

    def whole(self) -> Event:
        usage, cut = self.cursor.usage(), self.last.finish_reason == "length"
        reasoning = sum(bool(delta.reasoning) for delta in self.cursor.entries[0].deltas)
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def begin(self) -> Iterator[Event]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._head}

    def open(self, block: Block) -> Iterator[Event]:
        item = self._item(block) | {"status": "in_progress"}
        if not block.call:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._event("response.content_part.added", block, part=_part(block))

    def grow(self, block: Block, piece: str) -> Iterator[Event]:
        yield self._event(f"{_STEMS[block.kind]}.delta", block, delta=piece, logprobs=[])

    def close(self, block: Block) -> Iterator[Event]:
        done = f"{_STEMS[block.kind]}.done"
        if block.call:
            yield self._event(done, block, name=block.call.name, arguments=block.text)
        else:
            yield self._event(done, block, text=block.text, logprobs=[])
            yield self._event("response.content_part.done", block, part=_part(block))
        item = self._item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end(self) -> Iterator[Event]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def failure(self, error: RequestError) -> Event:
        return responses_error(error)

    def frame(self, event: Event) -> bytes:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def _event(self, kind: str, block: Block, **fields: object) -> Event:
        place = {"item_id": self._id(block), "output_index": block.index, "content_index": 0}
        return {"type": kind, **place, **fields}

    def _id(self, block: Block) -> str:
        return f"item_{self.cursor.id.removeprefix('resp_')}_{block.index}"

    def _item(self, block: Block) -> Event:
        item: Event = {"id": self._id(block), "status": "completed"}
        if call := block.call:
            fields = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return item | {"type": "function_call", **fields}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Event:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
