"""Turns tracing on if the standard `OTEL_*` variables ask for it."""

import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
import structlog

from router.telemetry.requests import Summary

Trace = Callable[[Summary], None]

_FLUSH_SECONDS = 2.0

log = structlog.get_logger()


@asynccontextmanager
async def open_tracing() -> AsyncIterator[Trace | None]:
    """Yields the function that traces a request, or None if tracing is off.

    A bad setting is logged and not raised, because a cluster may set `OTEL_*` for every process.
    """
    sender = None
    try:
        if exporters := _wanted_exporters():
            from router.telemetry.spans import SpanSender

            sender = SpanSender(exporters)
            log.info("tracing", exporters=exporters)
    except ImportError:
        log.error("no tracing", cause="it needs an extra: pip install 'bulkhead-router[tracing]'")
    except Exception as error:
        log.error("no tracing", cause=str(error))
    try:
        yield sender.send if sender else None
    finally:
        if sender:
            (flush := threading.Thread(target=sender.close, daemon=True)).start()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(flush.join, _FLUSH_SECONDS)


def _wanted_exporters() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    endpoints = (os.environ.get(f"OTEL_EXPORTER_OTLP_{part}ENDPOINT") for part in ("TRACES_", ""))
    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if any(endpoints) else "none")
    return [name for name in map(str.strip, names.lower().split(",")) if name != "none"]
