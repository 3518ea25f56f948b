"""Reads a checkpoint's folder: config, tokenizer, defaults and tensors."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from engine_proc.protocol import Headers, ModelSpec
from engine_proc.weights.headers import TYPES, main_dtype, read_header
from gpu_share.footprint import Kind

_UNSTATED_CONTEXT = 2048
_QUANTIZED = (
    "pre-quantized checkpoints are not supported ({}); use the original weights, "
    "with quantization: int8 if memory is short"
)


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


class Checkpoint:
    def __init__(
        self, spec: ModelSpec, *, hollow: bool = False, headers: Headers | None = None
    ) -> None:
        """A `hollow` one has its tensors on the meta device. `headers` stand in for absent files.

        Raises `Unsupported`.
        """
        self.spec = spec
        self.is_hollow = hollow
        self.folder = Path(spec.snapshot.folder)
        self.options: dict[str, Any] = {
            "trust_remote_code": spec.trust_remote_code,
            "local_files_only": True,
        }
        self._files: dict[str, Path] = {}
        self.headers = headers or self._read_headers()
        self.stated: dict[str, Any] = self.read_json("config.json")
        if not isinstance(self.stated, dict):
            raise Unsupported(f"{self.folder / 'config.json'} is missing, or is not a JSON object")
        self._refuse_quantized()
        self.has_own_code = spec.trust_remote_code and bool(self.stated.get("auto_map"))
        self.stored_dtype = main_dtype(self.headers)
        self.dtype: torch.dtype = (
            self.stored_dtype if spec.dtype == "auto" else getattr(torch, spec.dtype)
        )
        self.generation_defaults = self.read_json("generation_config.json") or {}

    @cached_property
    def config(self) -> Any:
        with refusing("config.json"):
            return AutoConfig.from_pretrained(self.folder, **self.options)

    @cached_property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each module of a sentence-transformers pipeline."""
        stated = self.read_json("modules.json") or ()
        return [(module["type"].rpartition(".")[2], module["path"]) for module in stated]

    @cached_property
    def kind(self) -> Kind:
        architecture = str((self.stated.get("architectures") or [""])[0])
        if architecture.endswith("ForSequenceClassification") or "LogitScore" in dict(self.modules):
            return "rerank"
        bare = architecture.endswith("Model") and "LMHead" not in architecture
        has_head = "AutoModelForCausalLM" in self.stated.get("auto_map", ())
        return "embed" if self.modules or (bare and not has_head) else "generate"

    def read_json(self, name: str) -> Any:
        """None if the checkpoint has no such file."""
        if name not in self.spec.snapshot.stamps:
            return None
        with refusing(name):
            return json.loads(
                (self.folder / name).read_bytes()
            )  # as Python writes it, with Infinity

    @cached_property
    def sentence_options(self) -> dict[str, Any]:
        """Returns sentence-transformers' options for preparing a text."""
        return self.read_json("sentence_bert_config.json") or {}

    @property
    def has_chat_template(self) -> bool:
        stated = (self.read_json("tokenizer_config.json") or {}).get("chat_template")
        has_file = any(name.startswith("chat_template.") for name in self.spec.snapshot.stamps)
        return bool(self.spec.chat_template or stated or has_file)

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

    def context_length(self, limit: int | None = None) -> int:
        """Returns `max_model_len`, or else all that the positions allow. Raises `Unsupported`."""
        own: int | None = getattr(self.text_config, "max_position_embeddings", None)
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if own and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            trained = (
                rope.get("original_max_position_embeddings") if rope["rope_type"] == "yarn" else own
            )
            own = max(own, int((trained or own) * (rope.get("factor") or 1)))
        own = min(own, limit) if own and limit else own
        wanted = self.spec.max_model_len
        if own and wanted and wanted > own:
            raise Unsupported(f"max_model_len is {wanted}, but the model takes {own}")
        context: int = wanted or own or self.stated.get("max_seq_len") or _UNSTATED_CONTEXT
        if context < 4:
            raise Unsupported(f"a context of {context} tokens is too short; raise max_model_len")
        return context

    @cached_property
    def rope_threshold(self) -> int | None:
        """The length past which the rotary frequencies depend on the length, if there is one."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return (
            self.text_config.max_position_embeddings if rope.get("rope_type") == "dynamic" else None
        )

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        """The tensors under `prefix`. They map their file, which may be rewritten: copy them."""
        names = [name for name in self.headers if name.startswith(prefix)]
        if self.is_hollow:
            return {name.removeprefix(prefix): _hollow(*self.headers[name]) for name in names}
        found: dict[str, Tensor] = {}
        for path in {self._files[name] for name in names}:
            with refusing(path.name), safe_open(path, "pt") as file:
                own = (name for name in names if self._files[name] == path)
                found |= {name.removeprefix(prefix): file.get_tensor(name) for name in own}
        return found

    def _read_headers(self) -> Headers:
        headers: Headers = {}
        for name in self.spec.snapshot.stamps:
            if name.endswith(".safetensors") and "/" not in name and "adapter" not in name:
                with refusing("the weights"):
                    headers |= (own := read_header(self.folder / name))
                self._files |= dict.fromkeys(own, self.folder / name)
        if not headers:
            raise Unsupported(
                f"{self.folder} has no model.safetensors; GGUF and .bin files are not read"
            )
        return headers

    def _refuse_quantized(self) -> None:
        for config in (self.stated, self.stated.get("text_config") or {}):
            if stated := config.get("quantization_config"):
                raise Unsupported(
                    _QUANTIZED.format(stated.get("quant_method", "quantization_config"))
                )
        if (
            algorithm := (self.read_json("hf_quant_config.json") or {})
            .get("quantization", {})
            .get("quant_algo")
        ):
            raise Unsupported(_QUANTIZED.format(f"ModelOpt's {algorithm}, by hf_quant_config.json"))
        for name, (stored, _) in self.headers.items():
            is_packed = name.endswith("weight") and stored in ("U8", "I32")
            if is_packed or stored not in TYPES:
                raise Unsupported(_QUANTIZED.format(f"{name} is stored as {stored}"))


def _hollow(stored: str, shape: list[int]) -> Tensor:
    return torch.empty(shape, dtype=TYPES[stored], device="meta")
