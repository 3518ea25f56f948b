"""POST /v1/chat/completions and /v1/completions."""

import secrets
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

import orjson
from aiohttp import web

from engine_proc.protocol import Delta, Generate
from router.actor.cursor import Cursor
from router.http.choices import ChatChoice, TextChoice
from router.http.wire import ROUTER, error_object, event, read_json, respond, stream_events
from router.schemas.checking import parse
from router.schemas.generation import ChatBody, CompletionBody
from router.schemas.results import is_worth_sending

routes = web.RouteTableDef()


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    body = parse(ChatBody, await read_json(request))
    asked = await body.request(request.app[ROUTER].config.allowed_media_domains)
    return await _answer(request, body, [asked], ChatChoice)


@routes.post("/v1/completions")
async def complete(request: web.Request) -> web.StreamResponse:
    body = parse(CompletionBody, await read_json(request))
    return await _answer(request, body, body.requests(), TextChoice)


async def _answer(
    request: web.Request,
    body: ChatBody | CompletionBody,
    asked: list[Generate],
    form: type[ChatChoice | TextChoice],
) -> web.StreamResponse:
    id = f"{form.prefix}-{secrets.token_hex(12)}"
    with request.app[ROUTER].submit(body.model, *asked, id=id) as cursor:
        answer = _Answer(cursor, body, form)
        if body.stream:
            await cursor.accepted()
            return await stream_events(
                request,
                answer.chunks(),
                lambda error: event(error_object(error)),
                end=b"data: [DONE]\n\n",
                is_complete=cursor.is_complete,
            )
        await cursor.finished()
        return respond(answer.whole())


class _Answer:
    def __init__(
        self, cursor: Cursor, body: ChatBody | CompletionBody, form: type[ChatChoice | TextChoice]
    ) -> None:
        self._cursor = cursor
        self._body = body
        self._form = form
        self._created = int(time.time())
        self._templates: dict[ChatChoice | TextChoice, tuple[bytes, bytes]] = {}
        self._choices = [
            [form(entry, index * body.n + choice, body.wants_logprobs) for choice in range(body.n)]
            for index, entry in enumerate(cursor.entries)
        ]

    def whole(self) -> dict[str, Any]:
        choices = []
        for entry, forms in zip(self._cursor.entries, self._choices, strict=True):
            for form, deltas in zip(forms, entry.deltas_by_choice(), strict=True):
                choices.append(form.render(deltas, streamed=False))
        return self._envelope(self._form.whole, choices) | {"usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Iterable[bytes]]:
        async for batch in self._cursor.batches():
            yield [self._event(index, delta) for index, delta in batch if is_worth_sending(delta)]
        if self._body.stream_options.include_usage:
            yield [event(self._envelope(self._form.chunk, []) | {"usage": self._usage()})]

    def _event(self, index: int, delta: Delta) -> bytes:
        """Most chunks of a choice differ only in their text, and are cut from one template."""
        form = self._choices[index][delta.choice]
        if (
            not delta.index
            or delta.finish_reason
            or delta.logprob
            or delta.reasoning
            or delta.calls
        ):
            return self._rendered(form, delta)
        if form not in self._templates:
            marked = self._rendered(form, delta._replace(text=self._cursor.id))
            before, _, after = marked.rpartition(orjson.dumps(self._cursor.id))
            self._templates[form] = (before, after)
        return orjson.dumps(delta.text).join(self._templates[form])

    def _rendered(self, form: ChatChoice | TextChoice, delta: Delta) -> bytes:
        chunk = self._envelope(self._form.chunk, [form.render([delta], streamed=True)])
        return event(chunk | {"usage": None} if self._body.stream_options.include_usage else chunk)

    def _envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        generation = self._cursor.entries[0].generation
        return {
            "id": self._cursor.id,
            "object": kind,
            "created": self._created,
            "model": self._body.model,
            "system_fingerprint": generation and f"generation-{generation.number}",
            "choices": choices,
        }

    def _usage(self) -> dict[str, Any]:
        usage = self._cursor.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
