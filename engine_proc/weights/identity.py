"""Names a model's packed weights by everything that decides their bytes."""

from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

import bulkhead_kernels
import engine_proc
from bulkhead_kernels.reference import Kernels
from engine_proc.protocol import EngineSpec


def weights_key(spec: EngineSpec, kernels: Kernels) -> str:
    """Returns "model-version": the first part stays the same when the files or the code change."""
    paths = [Path(each.folder, name) for each in spec.snapshot.all_folders for name in each.stamps]
    settings = (spec.dtype, spec.weight_format, spec.trust_remote_code, spec.kind, spec.unbatched)
    # A copy can keep a file's size and modification time, but not its inode or its change time.
    files = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(Path.stat, paths)]
    return f"{_hash(paths, settings, kernels.weight_layout)}-{_hash(files, code_version())}"


@cache
def code_version() -> str:
    """The fork server calls this as it starts, because an upgrade may then replace the files."""
    folders = (Path(package.__path__[0]) for package in (engine_proc, bulkhead_kernels))
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    return _hash(sources, [version(name) for name in ("torch", "transformers", "gguf")])


def _hash(*values: object) -> str:
    return blake2b(repr(values).encode(), digest_size=12).hexdigest()
