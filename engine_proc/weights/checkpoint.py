"""Reads a checkpoint's folder: config, tokenizer, defaults and tensors."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from engine_proc.protocol import EngineSpec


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
        raise Unsupported(f"cannot load {what}: {' '.join(str(error).split())[:600]}") from error


class Checkpoint:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.folder = Path(spec.snapshot.folder)
        self.options: dict[str, Any] = {
            "trust_remote_code": spec.trust_remote_code,
            "local_files_only": True,
        }
        with refusing("config.json"):
            self.config: Any = AutoConfig.from_pretrained(self.folder, **self.options)
        self.text_config: Any = self.config.get_text_config(decoder=True)
        self.generation_defaults = self.read_json("generation_config.json") or {}
        if getattr(self.config, "quantization_config", None):
            raise Unsupported(
                "pre-quantized checkpoints are not supported; use the original weights, "
                "with quantization: int8 if memory is short"
            )

    def read_json(self, name: str) -> Any:
        """None if the checkpoint has no such file."""
        if name not in self.spec.snapshot.stamps:
            return None
        with refusing(name):
            return orjson.loads((self.folder / name).read_bytes())

    @cached_property
    def sentence_options(self) -> dict[str, Any]:
        """Returns sentence-transformers' options for preparing a text."""
        return self.read_json("sentence_bert_config.json") or {}

    def load_tokenizer(self) -> Any:
        with refusing("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, config=self.config, **self.options
            )
        if tokenizer.vocab_size <= len(
            tokenizer.all_special_tokens
        ):  # transformers made an empty one
            raise Unsupported("the folder has no tokenizer files")
        if self.spec.chat_template is not None:
            tokenizer.chat_template = self.spec.chat_template
        return tokenizer

    def context_length(self) -> int:
        own: int | None = getattr(self.text_config, "max_position_embeddings", None)
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this, its frequencies change for the batch
            own = rope["original_max_position_embeddings"]
        footprint = self.spec.footprint
        if not footprint.context_is_fixed:
            return own or footprint.context
        if own and footprint.context > own:
            raise Unsupported(f"max_model_len is {footprint.context}, but the model takes {own}")
        return footprint.context

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for name in self.spec.snapshot.stamps:
            if name.endswith(".safetensors") and "/" not in name:
                with refusing(name), safe_open(self.folder / name, "pt") as file:
                    files |= dict.fromkeys(file.keys(), self.folder / name)
        return files

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        """The tensors under `prefix`. They map their file, which may be rewritten: copy them."""
        paths = {name: path for name, path in self.tensor_files.items() if name.startswith(prefix)}
        found: dict[str, Tensor] = {}
        for path in set(paths.values()):
            with refusing(path.name), safe_open(path, "pt") as file:
                names = (name for name in paths if paths[name] == path)
                found |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        return found
