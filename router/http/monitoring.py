"""What operators look at: the metrics, the dashboard, and the dashboard's data."""

import time
from importlib.resources import files

import anyio
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from engine_proc.protocol import RequestError
from router.http import metrics
from router.http.access import QUOTAS
from router.http.wire import ROUTER
from router.http.writing import respond
from router.telemetry.crashes import report_paths

routes = web.RouteTableDef()

_PAGE = files("router") / "dashboard"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@routes.get("/metrics")
async def show_metrics(request: web.Request) -> web.Response:
    body = metrics.render(request.app[ROUTER], request.app[QUOTAS])
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


@routes.get("/")
@routes.get("/dashboard/{name}")
async def page(request: web.Request) -> web.Response:
    """Serves the dashboard's files. They hold no data, so they need no key."""
    name = request.match_info.get("name", "index.html")
    for file in _PAGE.iterdir():
        if file.name == name:
            kind = _TYPES[name.rpartition(".")[2]]
            text = file.read_text("utf-8")
            return web.Response(text=text, content_type=kind, headers=_PAGE_HEADERS)
    raise web.HTTPNotFound


@routes.get("/admin/overview")
async def overview(request: web.Request) -> web.Response:
    router = request.app[ROUTER]
    counts = {
        name: {
            "generation_tokens": tally.generation_tokens,
            "first_tokens": sum(tally.first_token.counts),
            "first_token_seconds": tally.first_token.total,
        }
        for name, tally in router.tallies().items()
    }
    return respond(
        {
            "clock": time.monotonic(),
            "config_error": router.config_error,
            "devices": router.devices(),
            "models": [vars(model) | counts[model.name] for model in router.status()],
            "timeline": router.timeline(),
        }
    )


@routes.get("/admin/crashes/{id}")
async def crash_report(request: web.Request) -> web.Response:
    state_dir, id = request.app[ROUTER].state_dir, request.match_info["id"]

    def read() -> bytes:
        for path in report_paths(state_dir):  # the client's text never becomes a path
            if path.stem == id:
                return path.read_bytes()
        raise RequestError(f"There is no crash report {id[:64]!r}.", status=404)

    return web.Response(body=await anyio.to_thread.run_sync(read), content_type="application/json")
