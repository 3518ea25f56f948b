"""Finds a model's files, in a folder or on the hub, and reads their headers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import anyio
import orjson
from structlog.typing import FilteringBoundLogger

from engine_proc.protocol import Snapshot, stamp
from gpu_share.footprint import Tensors
from gpu_share.weight_files import WEIGHTS, weight_files
from router.backends.download import LoadFailed, fetch
from router.config.schema import ModelConfig

_DESCRIPTIONS = (
    *("*config*.json", "model.safetensors.index.json", "chat_template.j*", "modules.json"),
    *("tokenizer*.json", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)
_MODULES = ("[0-9]_*/config.json", "[0-9]_*/model.safetensors")  # of sentence-transformers
_LARGEST_HEADER = 100 << 20


@dataclass(frozen=True)
class Files:
    snapshot: Snapshot
    config: dict[str, Any]
    tensors: Tensors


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
    folder, tensors, hub_id = base / os.path.expanduser(entry.model), {}, None
    if not os.path.exists(folder):
        if entry.model.startswith((".", "/", "~")):
            raise LoadFailed(f"the folder {os.path.normpath(folder)} does not exist")
        hub_id, wanted = entry.model, patterns + [WEIGHTS, *_MODULES] * weights
        answer = await fetch(hub_id, entry.revision or "main", wanted, env, log)
        folder, tensors = Path(answer["folder"]), answer["tensors"]
    files = await anyio.to_thread.run_sync(_read, folder, [*patterns, WEIGHTS], tensors)
    return replace(files, snapshot=replace(files.snapshot, hub_id=hub_id))


def _read(folder: Path, patterns: list[str], tensors: Tensors) -> Files:
    # Resolved, so that pointing a link at another version leaves this generation's files intact.
    folder = folder.resolve()
    try:
        if not folder.is_dir():
            raise LoadFailed(f"{folder} is a file; name a folder with config.json and safetensors")
        names = sorted(n for n in os.listdir(folder) if any(fnmatch(n, p) for p in patterns))
        weights = weight_files(folder, names, _json_object)
        names = [name for name in names if not name.endswith(".safetensors")] + weights
        names += sorted(str(p.relative_to(folder)) for each in _MODULES for p in folder.glob(each))
        snapshot = Snapshot(str(folder), {name: stamp(folder / name) for name in names})
        config = _json_object(folder / "config.json")
        tensors = tensors or {k: v for name in weights for k, v in _header(folder / name).items()}
    except OSError as error:
        raise LoadFailed(f"cannot read {error.filename}: {error.strerror}") from error
    if not tensors:
        raise LoadFailed(f"{folder} has no model.safetensors; GGUF and .bin files are not read")
    return Files(snapshot, config, tensors)


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(orjson.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise LoadFailed(f"{path} is not a JSON object: {error}") from error


def _header(path: Path) -> Tensors:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = orjson.loads(file.read(length if length < _LARGEST_HEADER else 0))
            header.pop("__metadata__", None)
            end = max(tensor["data_offsets"][1] for tensor in header.values())
            tensors = {name: (tensor["dtype"], tensor["shape"]) for name, tensor in header.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise LoadFailed(f"{path} is not a safetensors file") from error
    if path.stat().st_size < 8 + length + end:
        raise LoadFailed(f"{path} is cut short; it may still be being copied")
    return tensors
