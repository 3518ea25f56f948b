"""Opens a checkpoint of either kind."""

from engine_proc.protocol import Headers, ModelSpec
from engine_proc.weights.checkpoint import Checkpoint
from engine_proc.weights.folder import FolderCheckpoint
from engine_proc.weights.gguf.checkpoint import GgufCheckpoint


def open_checkpoint(
    spec: ModelSpec, *, hollow: bool = False, headers: Headers | None = None
) -> Checkpoint:
    """A `hollow` one has no values in its tensors. `headers` stand in for absent files.

    Raises `Unsupported`.
    """
    if spec.snapshot.is_gguf:
        return GgufCheckpoint(spec, hollow, has_weights=headers is None)
    return FolderCheckpoint(spec, hollow, headers)
