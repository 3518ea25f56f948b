"""Finds a model's files, in a folder or on the hub."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import anyio
import orjson
from structlog.typing import FilteringBoundLogger

from engine_proc.protocol import Headers, Snapshot, stamp
from gpu_share.weight_files import WEIGHTS, weight_files
from router.backends.download import LoadFailed, fetch
from router.config.schema import ModelConfig

_DESCRIPTIONS = (
    *("*config*.json", "model.safetensors.index.json", "chat_template.j*", "modules.json"),
    *("tokenizer*.json", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    "adapter_model.safetensors",
)
# In folders of their own: sentence-transformers' modules, and further chat templates.
_NESTED = ("[0-9]_*/config.json", "[0-9]_*/model.safetensors", "additional_chat_templates/*.jinja")


@dataclass(frozen=True)
class Files:
    snapshot: Snapshot
    headers: Headers | None  # from the hub, if the weights have not been downloaded


async def find_files(
    entry: ModelConfig,
    base: Path,
    env: Mapping[str, str],
    log: FilteringBoundLogger,
    *,
    weights: bool = True,
) -> Files:
    """Downloads what is missing; without `weights`, only their headers. Raises `LoadFailed`."""
    patterns = [*_DESCRIPTIONS, *["*.py"] * entry.trust_remote_code]
    folder, headers, hub_id = base / os.path.expanduser(entry.model), None, None
    if not os.path.exists(folder):
        if entry.model.startswith((".", "/", "~")):
            raise LoadFailed(f"the folder {os.path.normpath(folder)} does not exist")
        hub_id, wanted = entry.model, [*patterns, *_NESTED, *[WEIGHTS] * weights]
        answer = await fetch(hub_id, entry.revision or "main", wanted, env, log)
        folder, headers = Path(answer["folder"]), answer["tensors"] or None
    snapshot = await anyio.to_thread.run_sync(_list, folder, [*patterns, WEIGHTS])
    return Files(replace(snapshot, hub_id=hub_id), headers)


def _list(folder: Path, patterns: list[str]) -> Snapshot:
    # Resolved, so that pointing a link at another version leaves this generation's files intact.
    folder = folder.resolve()
    try:
        if not folder.is_dir():
            raise LoadFailed(f"{folder} is a file; name a folder with config.json and safetensors")
        names = sorted(n for n in os.listdir(folder) if any(fnmatch(n, p) for p in patterns))
        weights = weight_files(folder, names, _json_object)
        names = [name for name in names if not fnmatch(name, WEIGHTS)] + weights
        names += sorted(str(p.relative_to(folder)) for each in _NESTED for p in folder.glob(each))
        return Snapshot(str(folder), {name: stamp(folder / name) for name in names})
    except OSError as error:
        raise LoadFailed(f"cannot read {error.filename}: {error.strerror}") from error


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(orjson.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise LoadFailed(f"{path} is not a JSON object: {error}") from error
