"""Puts the routes together."""

from aiohttp import web

from router.http import admin, catalog, completions, monitoring, pooling
from router.http.access import check_access
from router.http.dialects import anthropic, responses
from router.http.relay import relay_to_servers
from router.http.tracing import answer_with_id, assign_id
from router.http.wire import MAX_BODY_BYTES, ROUTER, errors_as_json
from router.router import Router


def make_runner(router: Router) -> web.AppRunner:
    app = web.Application(
        middlewares=[assign_id, errors_as_json, check_access, relay_to_servers],
        client_max_size=MAX_BODY_BYTES,
    )
    app[ROUTER] = router
    app.on_response_prepare.append(answer_with_id)
    for module in (completions, pooling, responses, anthropic, catalog, admin, monitoring):
        app.add_routes(module.routes)
    # Cancelling the handler of a client that has left is what stops its generation.
    return web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=2)
