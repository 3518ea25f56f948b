"""JSON in and out, server-sent events, and errors in the form that each client expects."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any

import orjson
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from engine_proc.protocol import RequestError
from router.actor.cursor import REQUEST_ID
from router.config.document import ConfigError
from router.router import Router

MAX_BODY_BYTES = 32 << 20

ROUTER = web.AppKey("router", Router)
_BODY = web.RequestKey("body", object)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

log = structlog.get_logger()


def respond(content: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(content), status=status, content_type="application/json")


async def read_json(request: web.Request) -> object:
    """Parses the body once, however often it is asked for."""
    if _BODY in request:
        return request[_BODY]
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    try:
        request[_BODY] = orjson.loads(await request.read())
    except (orjson.JSONDecodeError, web.RequestPayloadError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    return request[_BODY]


def event(content: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


async def stream_events(
    request: web.Request,
    batches: AsyncIterator[Iterable[bytes]],
    on_error: Callable[[RequestError], bytes],
    *,
    end: bytes,
    is_complete: Callable[[], bool] = lambda: False,
) -> web.StreamResponse:
    """Sends each batch in one write. A failure after the headers becomes an error event.

    Once `is_complete`, the batches that remain need no waiting, and go in one write with `end`.
    """
    if is_complete():
        events = [data async for batch in batches for data in batch]
        return web.Response(body=b"".join([*events, end]), headers=_STREAM_HEADERS)
    response, unsent = web.StreamResponse(headers=_STREAM_HEADERS), b""
    with suppress(ConnectionError):  # the client left
        await response.prepare(request)
        try:
            async for batch in batches:
                unsent += b"".join(batch)
                if unsent and not is_complete():
                    await response.write(unsent)
                    unsent = b""
        except RequestError as error:
            unsent += on_error(error)
        await response.write_eof(unsent + end)
    return response


def error_object(error: RequestError) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    fields = error_object(error)["error"]
    kinds = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "api_error"}
    return {"type": "error", "error": fields | {"type": kinds.get(error.status, fields["type"])}}


def responses_error(error: RequestError) -> dict[str, Any]:
    fields = error_object(error)  # the openai client raises only for an `error` key
    return {**fields["error"], **fields, "type": "error"}


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        failure = error.fresh()
    except ConfigError as error:
        failure = RequestError(str(error), code="invalid_config")
    except web.HTTPRequestEntityTooLarge:
        failure = RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)
    except web.HTTPException as error:
        message = f"{error.reason}: {request.method} {request.rel_url.raw_path[:200]}"
        failure = RequestError(message, status=error.status)
    except Exception:
        log.exception("internal error", path=request.rel_url.raw_path, request_id=REQUEST_ID.get())
        failure = RequestError("The router met an internal error; see its log.", status=500)
    if request.method == "POST":  # not the message, which may quote the request
        path, status = request.rel_url.raw_path[:200], failure.status
        log.info(
            "refused", request_id=REQUEST_ID.get(), path=path, status=status, code=failure.code
        )
    form = anthropic_error if request.path.startswith("/v1/messages") else error_object
    response = respond(form(failure), failure.status)
    if failure.status in (429, 503):
        response.headers["Retry-After"] = "1" if failure.status == 429 else "5"
    return response
