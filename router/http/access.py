"""Checks a request's key, and says who the client is."""

import hmac
import ipaddress
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import SecretStr

from engine_proc.protocol import RequestError
from router.actor.cursor import CLIENT
from router.http.wire import ROUTER

KEY = web.RequestKey("key", SecretStr)
"""The API key of a request, if the server has any."""


@web.middleware
async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Decides by the route that matched, so no spelling of a path gets around it."""
    config, resource = request.app[ROUTER].config, request.match_info.route.resource
    route, key_number = resource.canonical if resource else "", 0
    if route.startswith(("/admin", "/metrics")):
        if config.admin_keys:
            _require_key(request, config.admin_keys)
        elif not _is_local(request):
            message = "With no admin_keys set, admin routes answer only on this machine's loopback."
            raise RequestError(message, status=403, code="admin_not_allowed")
    elif config.api_keys and route != "/" and not route.startswith(("/health", "/dashboard")):
        key_number = _require_key(request, config.api_keys)
        request[KEY] = config.api_keys[key_number - 1]
    CLIENT.set(f"key {key_number} at {request.remote}")
    return await handler(request)


def _require_key(request: web.Request, keys: list[SecretStr]) -> int:
    """Returns the place in `keys`, counted from 1, of the key that the request has."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = [request.headers.get("X-Api-Key", ""), token if scheme.lower() == "bearer" else ""]
    matches = [
        hmac.compare_digest(text.strip().encode(errors="replace"), key.get_secret_value().encode())
        for key in keys
        for text in offered
    ]
    if not any(matches):
        raise RequestError("The API key is missing or wrong.", status=401, code="invalid_api_key")
    return matches.index(True) // len(offered) + 1


def _is_local(request: web.Request) -> bool:
    """Whether it comes from loopback, and not through a proxy or from another origin's page."""
    if "X-Forwarded-For" in request.headers or "Forwarded" in request.headers:
        return False
    if request.headers.get("Origin") not in (None, f"{request.scheme}://{request.host}"):
        return False
    with suppress(ValueError):
        host = request.url.host or ""  # DNS rebinding can point any other name at loopback
        named_here = host in ("localhost", "0.0.0.0") or ipaddress.ip_address(host).is_loopback
        return named_here and ipaddress.ip_address(request.remote or "").is_loopback
    return False
