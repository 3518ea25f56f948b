"""Which of a checkpoint's files hold its weights."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

WEIGHTS = "model*.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|(^|[-._])imatrix(_\w+)?\.gguf$|^\.", re.IGNORECASE)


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


def gguf_parts(name: str) -> list[str]:
    """Returns all the parts of the split GGUF that this file belongs to, or just the file."""
    if not (match := _PART.search(name)):
        return [name]
    stem, count, suffix = name[: match.start()], int(match[1]), match[2]
    return [f"{stem}-{part:05}-of-{count:05}{suffix}" for part in range(1, count + 1)] or [name]


def gguf_models(names: Iterable[str]) -> list[str]:
    """Returns the first file of each GGUF model, skipping projectors and importance matrices."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted(
        {gguf_parts(name)[0] for name in files if not _NO_MODEL.search(name.rpartition("/")[2])}
    )


def choose_gguf(names: Iterable[str], tag: str) -> list[str]:
    """Returns the parts of the model whose name ends in `tag`, such as Q4_K_M.

    With no tag, there must be only one model. Raises `LookupError`, which lists the choices.
    """
    stems = {name: _stem(name) for name in gguf_models(names)}
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem(tag))}$", re.IGNORECASE)
    found = [name for name, stem in stems.items() if not tag or ending.search(stem)]
    # Some publishers offer a model both whole and split, or beside a "UD-" variant of its type.
    for is_second_best in (_PART.search, re.compile("[-._/]UD-").search) if tag else ():
        found = [name for name in found if not is_second_best(name)] or found
    if len(found) == 1:
        return gguf_parts(found[0])
    problem = "several GGUF files" if found else "no GGUF file"
    choices = ", ".join(sorted({stems[name] for name in found or stems})[:40])
    advice = f". After a colon, name the end of one of: {choices}" if choices else ""
    raise LookupError(f"it has {problem}{f' for {tag}' if tag else ''}{advice}")


def _stem(name: str) -> str:
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name, flags=re.IGNORECASE)
