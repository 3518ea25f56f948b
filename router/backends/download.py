"""Downloads a checkpoint from the hub, in a child process."""

import glob
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
import orjson
from anyio.streams.buffered import BufferedByteReceiveStream
from structlog.typing import FilteringBoundLogger

from engine_proc.protocol import Snapshot, stamp
from gpu_share.sizes import format_bytes
from router.backends.helper import run_helper


class LoadFailed(Exception):
    """A model could not be loaded. The message says why."""


async def fetch_copy(
    other: Snapshot, env: Mapping[str, str], log: FilteringBoundLogger
) -> Snapshot:
    """Downloads here what another machine has from the hub. Raises `LoadFailed`."""
    adapter = other.adapter and await fetch_copy(other.adapter, env, log)
    draft = other.draft and await fetch_copy(other.draft, env, log)
    other = replace(other, adapter=adapter, draft=draft)
    if other.hub_id is None:
        return other
    answer = await fetch(
        other.hub_id, Path(other.folder).name, [*map(glob.escape, other.stamps)], env, log
    )
    stamps = {name: stamp(Path(answer["folder"], name)) for name in other.stamps}
    return replace(other, folder=answer["folder"], stamps=stamps)


async def fetch(
    hub_id: str,
    revision: str,
    patterns: list[str],
    env: Mapping[str, str],
    log: FilteringBoundLogger,
) -> dict[str, Any]:
    arguments = [hub_id, revision, *patterns]
    module = "engine_proc.process.fetch"
    async with run_helper(module, arguments, env=env, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        lines = BufferedByteReceiveStream(process.stdout)
        while True:
            try:
                news: dict[str, Any] = orjson.loads(await lines.receive_until(b"\n", 64 << 20))
            except anyio.IncompleteRead:
                news = {"error": "the download was interrupted"}
            if "error" in news:
                raise LoadFailed(f"cannot fetch {hub_id}: {news['error']}")
            if "folder" in news:
                return news
            done, total = format_bytes(news["done"]), format_bytes(news["total"])
            log.info("downloading", progress=f"{done} of {total}")
