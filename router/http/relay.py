"""Passes a request on as it came, if its model's engine is another server."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from engine_proc.protocol import Forward, RequestError
from router.http.bodies import FIELDS
from router.http.streaming import stream_events
from router.http.wire import ROUTER, anthropic_error, error_object, responses_error
from router.http.writing import event


@web.middleware
async def relay_to_servers(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Relays only this router's own model routes, so the other server's admin routes stay shut."""
    router, body = request.app[ROUTER], request.get(FIELDS)
    if not isinstance(body, dict) or not isinstance(model := body.get("model"), str):
        return await handler(request)
    while True:
        relays = router.relays(model)
        try:
            if relays:
                assert request.match_info.route.resource is not None
                path = request.match_info.route.resource.canonical
                return await _relay(request, model, Forward(path, body))
            return await handler(request)
        except RequestError:
            with suppress(RequestError):  # the model may be gone
                if router.relays(model) != relays:  # a reload changed it while this waited
                    continue
            raise


async def _relay(request: web.Request, model: str, asked: Forward) -> web.StreamResponse:
    with request.app[ROUTER].submit(model, asked) as cursor:
        batches = cursor.relayed()
        first = await anext(batches)
        if not first[0].streamed:
            return web.Response(text=first[0].data, content_type="application/json")

        async def events() -> AsyncIterator[Iterator[bytes]]:
            yield (part.data.encode() for part in first)
            async for batch in batches:
                yield (part.data.encode() for part in batch)

        end = b"data: [DONE]\n\n" if asked.path.endswith("completions") else b""
        return await stream_events(
            request, cursor, events(), partial(_error_event, asked.path), end=end
        )


def _error_event(path: str, error: RequestError) -> bytes:
    if path.endswith("completions"):
        return event(error_object(error))
    form = anthropic_error if path.endswith("messages") else responses_error
    return b"event: error\n" + event(form(error))
