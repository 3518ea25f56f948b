"""How a checkpoint is refused."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError


class Unsupported(Exception):
    """The checkpoint cannot be served with these settings. Says why."""


def explain_cache_error(error: OSError) -> str | None:
    """Returns advice if the error comes from a cache that is full or cannot be written."""
    if error.errno == errno.ENOSPC:
        return f"the disk that holds {error.filename or 'its caches'} is full"
    path = Path(str(error.filename))
    for variable in ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "HF_MODULES_CACHE"):
        folder = os.environ.get(variable)
        if folder and (path.is_relative_to(folder) or Path(folder).is_relative_to(path)):
            return (
                f"it cannot write its cache in {folder}: {error.strerror}. "
                "Set state_dir to a folder that can be written"
            )
    return None


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns the errors by which libraries reject a file into `Unsupported`."""
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        if isinstance(error, OSError) and (problem := explain_cache_error(error)):
            raise Unsupported(problem) from error
        raise Unsupported(f"cannot load {what}: {' '.join(str(error).split())[:300]}") from error
