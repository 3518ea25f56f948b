"""Downloads a checkpoint, in a process that can be stopped and that costs the router no memory.

Its arguments are the lifeline, the hub id, the revision, and the file patterns.

Prints JSON lines: {"done", "total"} in bytes as it goes, then {"folder"} or {"error"}. If the
patterns leave out the weights and the cache lacks them, the last line also has "tensors", read
from their headers on the hub.
"""

import errno
import os
import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import orjson
from huggingface_hub import constants, errors, get_safetensors_metadata, snapshot_download
from tqdm.auto import tqdm

from engine_proc.process.lifeline import tie
from gpu_share.weight_files import WEIGHTS, weight_files


def _report(**fields: object) -> None:
    print(orjson.dumps(fields).decode(), flush=True)


class _Progress(tqdm):  # type: ignore[type-arg]
    _reported_at = time.monotonic()

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options["disable"] = False
        super().__init__(*args, **options)

    def display(self, *_: object, **__: object) -> None:
        if (
            self.unit == "B"
            and self.n
            and self.total
            and time.monotonic() > _Progress._reported_at + 2
        ):
            _Progress._reported_at = time.monotonic()
            _report(done=int(self.n), total=int(self.total))


def fetch(model: str, revision: str, patterns: list[str]) -> None:
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=patterns, tqdm_class=_Progress
        )
        tensors: dict[str, object] = {}
        wanted = any(fnmatch(pattern, WEIGHTS) for pattern in patterns)
        if not wanted and not _has_weights(Path(folder)):
            for file in get_safetensors_metadata(model, revision=revision).files_metadata.values():
                tensors |= {name: (info.dtype, info.shape) for name, info in file.tensors.items()}
        _report(folder=folder, tensors=tensors)
    except Exception as error:
        _report(error=_explain(error, revision))


def _has_weights(folder: Path) -> bool:
    cached = [path.name for path in folder.glob("*")]  # no folder is made if no file matched
    names = weight_files(folder, cached, lambda path: orjson.loads(path.read_bytes()))
    return bool(names) and all((folder / name).exists() for name in names)


def _explain(error: BaseException, revision: str) -> str:
    match error:
        case errors.GatedRepoError():
            return "it is gated. Accept its terms on huggingface.co, and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision!r}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "there is no such folder, and no such model on the hub (or it needs HF_TOKEN)"
        case errors.LocalEntryNotFoundError() if isinstance(error.__cause__, errors.HfHubHTTPError):
            return _explain(error.__cause__, revision)
        case errors.LocalEntryNotFoundError():
            return "the hub cannot be reached, and the model is not in the cache"
        case errors.HfHubHTTPError():
            return f"the hub answered {error.response.status_code}; check the name and HF_TOKEN"
    if os.strerror(errno.ENOSPC) in str(error):  # Xet's downloader raises no OSError for it
        return f"the disk that holds {constants.HF_HUB_CACHE} is full. Free some, or set HF_HOME"
    if any(os.strerror(number) in str(error) for number in (errno.EROFS, errno.EACCES)):
        return f"the hub's cache, {constants.HF_HUB_CACHE}, cannot be written. Set HF_HOME"
    return " ".join(f"{type(error).__name__}: {error}".split())


if __name__ == "__main__":
    tie(int(sys.argv[1]))
    fetch(sys.argv[2], sys.argv[3], sys.argv[4:])
