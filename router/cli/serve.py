"""`bulkhead serve`: the router behind a port, until a signal ends it."""

import os
import resource
import shlex
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
import orjson
import structlog
from anyio.abc import TaskGroup

from router.cli.collector import collect_garbage
from router.cli.output import CommandError
from router.cli.starter import starter_text
from router.config.keys import exposure_warning
from router.config.load import load_config
from router.http.app import serve_http
from router.http.connections import connection_limit
from router.router import Router

log = structlog.get_logger()

_FIRST_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "A greeting", "documents": ["Hello!", "A brick"]}),
}


async def serve_models(models: Sequence[str], host: str | None, port: int | None) -> None:
    """Serves models with no config file. It ends if none loads, since no edit could fix that."""
    with tempfile.TemporaryDirectory(prefix="bulkhead-") as folder:
        path = Path(folder, "models.yaml")
        path.write_text(starter_text(models), "utf-8")
        await serve(path, host, port, needs_a_model=True)


async def serve(
    path: Path, host: str | None, port: int | None, *, needs_a_model: bool = False
) -> None:
    config, _ = load_config(path)
    with suppress(ValueError):  # each stream is a descriptor, and the usual soft limit is 1,024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(0.001)  # the event loop waits this long for a busy thread's GIL
    with (
        _listen(host or config.host, config.port if port is None else port) as listener,
        anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals,
        anyio.CancelScope() as everything,
        anyio.CancelScope() as hopeless,
    ):
        address = listener.getsockname()[:2]
        if warning := exposure_warning(config, address[0]):
            log.warning("open to the network", cause=warning)
        async with Router.open(path) as router, anyio.create_task_group() as tasks:
            tasks.start_soon(serve_http, router, listener)
            tasks.start_soon(collect_garbage)
            tasks.start_soon(_announce, router, url_of(*address))
            if needs_a_model:
                tasks.start_soon(_end_if_all_fail, router, hopeless)
            await _obey(signals, router, tasks)
            everything.cancel()  # reached at a second signal, which does not wait
    if hopeless.cancel_called:
        raise CommandError("No model could be loaded.")
    log.info("stopped")


def url_of(host: str, port: int) -> str:
    """Returns the URL at which a client on this machine finds a server on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    """Binds the port before any engine starts, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise CommandError(f"Cannot listen on {host}:{port}: {reason}.") from error


async def _obey(signals: AsyncIterator[int], router: Router, tasks: TaskGroup) -> None:
    async def drain() -> None:
        await router.drain()
        tasks.cancel_scope.cancel()

    draining = False
    async for number in signals:
        if number == signal.SIGHUP:
            router.reload_soon()
        elif draining:
            return
        else:
            draining = True
            log.info("draining; a second signal stops at once")
            tasks.start_soon(drain)


async def _end_if_all_fail(router: Router, scope: anyio.CancelScope) -> None:
    await router.started()
    if all(model.state == "failed" for model in router.status()) and not router.is_draining:
        scope.cancel()


async def _announce(router: Router, url: str) -> None:
    log.info("listening", url=url, max_connections=connection_limit())
    await router.started()
    usable = [model for model in router.status() if model.state != "failed"]
    if not usable or router.is_draining:
        return
    first = min(usable, key=lambda model: model.kind != "generate")
    route, fields = _FIRST_REQUESTS[first.kind or "generate"]
    body = {"model": first.name, **fields}
    key = ' -H "Authorization: Bearer $API_KEY"' if router.config.api_keys else ""
    print(
        f"\nReady at {url}/v1 with {', '.join(model.name for model in usable)}. Try:\n\n"
        f"  curl {url}/v1/{route}{key} -d {shlex.quote(orjson.dumps(body).decode())}\n\n"
        f"The dashboard is at {url}/\n",
    )
