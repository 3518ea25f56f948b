"""Opens a checkpoint of either kind."""

from engine_proc.protocol import Headers, ModelSpec
from engine_proc.weights.checkpoint import Checkpoint
from engine_proc.weights.folder import FolderCheckpoint
from engine_proc.weights.gguf.checkpoint import GgufCheckpoint


def open_checkpoint(
    spec: ModelSpec, *, hollow: bool = False, headers: Headers | None = None
) -> Checkpoint:
    """Opens a folder or a GGUF file. Raises `Unsupported`.

    A `hollow` checkpoint gives its tensors on the meta device, for a dry run. `headers` stand in
    for weight files that have not been downloaded.
    """
    if spec.snapshot.is_gguf:
        return GgufCheckpoint(spec, hollow, has_weights=headers is None)
    return FolderCheckpoint(spec, hollow, headers)
