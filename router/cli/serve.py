"""`bulkhead serve`: the router behind a port, until a signal ends it."""

import gc
import os
import resource
import shlex
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
import orjson
import structlog
from aiohttp import web
from anyio.abc import TaskGroup

from router.cli.output import CommandError
from router.cli.starter import starter_text
from router.config.load import load_config
from router.http.app import make_runner
from router.router import Router

log = structlog.get_logger()

_FIRST_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "A greeting", "documents": ["Hello!", "A brick"]}),
}


async def serve_models(models: Sequence[str], host: str | None, port: int | None) -> None:
    """With no file to correct, it ends if none of the models can load."""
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
    with (
        _listen(host or config.host, config.port if port is None else port) as listener,
        anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals,
        anyio.CancelScope() as everything,
        anyio.CancelScope() as hopeless,
    ):
        async with Router.open(path) as router:
            runner = make_runner(router)
            await runner.setup()
            gc.freeze()  # with a journal of many small objects, collections are the largest cost
            gc.set_threshold(20_000)
            try:
                await web.SockSite(runner, listener, backlog=1024).start()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(_announce, router, url_of(*listener.getsockname()[:2]))
                    if needs_a_model:
                        tasks.start_soon(_end_if_all_fail, router, hopeless)
                    await _obey(signals, router, tasks)
                    everything.cancel()  # reached at a second signal, which does not wait
            finally:
                with anyio.CancelScope(shield=True):
                    await runner.cleanup()
    if hopeless.cancel_called:
        raise CommandError("No model could be loaded.")
    log.info("stopped")


def url_of(host: str, port: int) -> str:
    """Where a client on this machine finds a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    """Before any process starts, so that a port in use costs nothing."""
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
    log.info("listening", url=url)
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
        flush=True,
    )
