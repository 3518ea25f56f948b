"""Gives each request the id by which the logs of both processes know it."""

import re
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

from router.actor.cursor import REQUEST_ID

_HEADER = "X-Request-Id"
_USABLE = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


@web.middleware
async def assign_id(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A client's own id is kept if it is plain enough for a log line and a header."""
    given = request.headers.get(_HEADER, "")
    REQUEST_ID.set(given if _USABLE.fullmatch(given) else secrets.token_hex(12))
    return await handler(request)


async def answer_with_id(_: web.Request, response: web.StreamResponse) -> None:
    if request_id := REQUEST_ID.get():
        response.headers[_HEADER] = request_id
