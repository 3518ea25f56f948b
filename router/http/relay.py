"""Passes a request on as it came, if its model's engine is another server."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from engine_proc.protocol import Forward, RequestError
from router.http.wire import (
    ROUTER,
    anthropic_error,
    error_object,
    event,
    read_json,
    responses_error,
    stream_events,
)
from router.schemas.checking import check_nesting


@web.middleware
async def relay_to_servers(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Only for the routes that this router has itself, so a server's own admin routes stay shut."""
    resource = request.match_info.route.resource
    if request.method != "POST" or resource is None or resource.canonical.startswith("/admin"):
        return await handler(request)
    router, body = request.app[ROUTER], await read_json(request)
    if not isinstance(body, dict) or not isinstance(model := body.get("model"), str):
        return await handler(request)
    while True:
        relays = router.relays(model)
        try:
            if relays:
                return await _relay(request, model, Forward(resource.canonical, body))
            return await handler(request)
        except RequestError:
            with suppress(RequestError):  # the model may be gone
                if router.relays(model) != relays:  # a reload changed it while this waited
                    continue
            raise


async def _relay(request: web.Request, model: str, asked: Forward) -> web.StreamResponse:
    check_nesting(asked.body)
    with request.app[ROUTER].submit(model, asked) as cursor:
        batches = cursor.relayed()
        first = await anext(batches)
        if not first[0].streamed:
            return web.Response(text=first[0].data, content_type="application/json")

        async def events() -> AsyncIterator[list[bytes]]:
            yield [part.data.encode() for part in first]
            async for batch in batches:
                yield [part.data.encode() for part in batch]

        end = b"data: [DONE]\n\n" if asked.path.endswith("completions") else b""
        return await stream_events(request, events(), partial(_error_event, asked.path), end=end)


def _error_event(path: str, error: RequestError) -> bytes:
    if path.endswith("completions"):
        return event(error_object(error))
    form = anthropic_error if path.endswith("messages") else responses_error
    return b"event: error\n" + event(form(error))
