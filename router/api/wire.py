"""JSON in and out, server-sent events, and errors in OpenAI's form."""

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import orjson
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from engine_proc.protocol import RequestError
from router.config.document import ConfigError
from router.router import Router

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64

ROUTER = web.AppKey("router", Router)

Body = TypeVar("Body", bound=BaseModel)

log = structlog.get_logger()


def respond(content: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(content), status=status, content_type="application/json")


async def read_body(request: web.Request, schema: type[Body]) -> Body:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    try:
        fields = orjson.loads(await request.read())
    except (orjson.JSONDecodeError, web.RequestPayloadError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    _check_nesting(fields)
    try:
        return schema.model_validate({k: v for k, v in fields.items() if v is not None})
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest is the one that was meant.
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        same_field = [p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]]
        problem = max(same_field, key=lambda problem: len(problem["loc"]))
        param = _field_path(problem["loc"], fields)
        message = problem["msg"].removeprefix("Value error, ")
        raise RequestError(f"{param}: {message}" if param else message, param=param) from None


def _check_nesting(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        items = (v for node in level for v in (node.values() if type(node) is dict else node))
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return
    raise RequestError(f"The body is nested more than {MAX_NESTING} levels deep.")


def _field_path(location: tuple[str | int, ...], node: Any) -> str | None:
    """`location` without the names that pydantic gives to a union's alternatives."""
    path = []
    for part in location:
        if part in (node if isinstance(node, dict) else range(len(node or ()))):
            node = node[part] if isinstance(node[part], dict | list) else None
        elif not (isinstance(node, dict) and part == location[-1] and str(part).isidentifier()):
            continue
        path.append(str(part)[:64])
    return ".".join(path) or None


def event(content: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


async def stream_events(
    request: web.Request, batches: AsyncIterator[Iterable[bytes]]
) -> web.StreamResponse:
    """Sends each batch in one write. A failure after the headers becomes an error event."""
    response = web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
    )
    with suppress(ConnectionError):  # the client left
        await response.prepare(request)
        try:
            async for batch in batches:
                if data := b"".join(batch):
                    await response.write(data)
        except RequestError as error:
            await response.write(event(error_object(error)))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def error_object(error: RequestError) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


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
        log.exception("internal error", path=request.rel_url.raw_path)
        failure = RequestError("The router met an internal error; see its log.", status=500)
    response = respond(error_object(failure), failure.status)
    if failure.status in (429, 503):
        response.headers["Retry-After"] = "1" if failure.status == 429 else "5"
    return response
