"""The routes that say which models there are, and whether they work."""

import time
from typing import Any

from aiohttp import web

from router.http.wire import ROUTER
from router.http.writing import respond
from router.policy.record import unavailable
from router.status import ModelStatus

routes = web.RouteTableDef()

_STARTED = int(time.time())


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    router = request.app[ROUTER]
    owners = {name: each for each in router.status() for name in each.names}
    cards = [_card(name, owners[name]) for name in router.model_names()]
    return respond({"object": "list", "data": cards})


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    return respond(_card(name, request.app[ROUTER].model_status(name)))


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    """Answers 200 in any state, so that a probe does not restart all models because one failed."""
    states = {model.name: model.state for model in request.app[ROUTER].status()}
    return respond({"status": "ok", "models": states})


@routes.get("/health/{name:.+}")
async def model_health(request: web.Request) -> web.Response:
    model = request.app[ROUTER].model_status(request.match_info["name"])
    if not any(engine.state in ("ready", "draining") for engine in model.engines):
        raise unavailable(f"The model {model.name!r} is {model.state}.")
    return respond({"status": "ok", "state": model.state})


def _card(name: str, model: ModelStatus) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "bulkhead",
        "max_model_len": model.engines[0].max_model_len if model.engines else None,
        "parent": model.name if name in model.adapters else None,
    }
