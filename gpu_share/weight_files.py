"""Which of a checkpoint's files hold its weights."""

from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

WEIGHTS = "model*.safetensors"


def weight_files(
    folder: Path, names: Collection[str], read_json: Callable[[Path], Mapping[str, Any]]
) -> list[str]:
    """As transformers chooses them: the single file, or else the shards that the index lists."""
    if "model.safetensors" in names:
        return ["model.safetensors"]
    if "model.safetensors.index.json" not in names or not any(fnmatch(n, WEIGHTS) for n in names):
        return []
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    return sorted(set(shards.values()))
