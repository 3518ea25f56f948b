"""Passes a request on as it came, if its model's engine is another server."""

import base64
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from urllib.parse import unquote_plus

from aiohttp import web
from aiohttp.typedefs import Handler

from engine_proc.protocol import Forward, Relayed, RequestError
from router.http.bodies import FIELDS, MULTIPART, work_on_body
from router.http.streaming import stream_events
from router.http.wire import ROUTER, anthropic_error, error_object, responses_error
from router.http.writing import event

_END_WITH_DONE = ("/v1/completions", "/v1/chat/completions")


@web.middleware
async def relay_to_servers(request: web.Request, handler: Handler) -> web.StreamResponse:
    router, body = request.app[ROUTER], request.get(FIELDS)
    if not isinstance(body, dict) or not isinstance(model := body.get("model"), str):
        return await handler(request)
    own = request.match_info.route.resource
    path = own.canonical if own else request.rel_url.raw_path
    while True:
        relays = router.relays(model)
        try:
            if relays and (own or router.may_relay(path, model)):
                form, query = request.get(MULTIPART), _query(request)
                upload = await work_on_body(request, form.upload) if form else None
                return await _relay(request, model, Forward(path, body, upload=upload, query=query))
            return await handler(request)
        except RequestError:
            with suppress(RequestError):  # the model may be gone
                if router.relays(model) != relays:  # a reload changed it while this waited
                    continue
            raise


def _query(request: web.Request) -> str:
    """The body has chosen the model, so the query may not name another."""
    pairs = request.rel_url.raw_query_string.split("&")
    return "&".join(pair for pair in pairs if unquote_plus(pair.partition("=")[0]) != "model")


async def _relay(request: web.Request, model: str, asked: Forward) -> web.StreamResponse:
    with request.app[ROUTER].submit(model, asked) as cursor:
        batches = cursor.relayed()
        first = await anext(batches)
        if not first[-1].streamed:
            return _whole(first[-1])

        async def events() -> AsyncIterator[Iterator[bytes]]:
            yield (part.data.encode() for part in first)
            async for batch in batches:
                yield (part.data.encode() for part in batch)

        end = b"data: [DONE]\n\n" if asked.path in _END_WITH_DONE else b""
        return await stream_events(
            request, cursor, events(), partial(_error_event, asked.path), end=end
        )


def _whole(answer: Relayed) -> web.Response:
    if answer.media_type is None:
        return web.Response(text=answer.data, status=answer.status, content_type="application/json")
    headers = {  # a browser must not run it with the dashboard's origin
        "Content-Type": answer.media_type,
        "Content-Security-Policy": "sandbox",
        "X-Content-Type-Options": "nosniff",
    }
    return web.Response(body=base64.b64decode(answer.data), status=answer.status, headers=headers)


def _error_event(path: str, error: RequestError) -> bytes:
    if form := {"/v1/messages": anthropic_error, "/v1/responses": responses_error}.get(path):
        return b"event: error\n" + event(form(error))
    return event(error_object(error))
