"""Builds a tokenizer from a GGUF file's vocabulary.

transformers' own builder adds special tokens that a model may not have, and loses those that are
not ASCII, such as DeepSeek's. Its patterns and its way to find merges are used here.
"""

from typing import Any

from gguf.constants import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as _QWEN2
from transformers.tokenization_utils_base import generate_merges

from engine_proc.weights.errors import Unsupported
from engine_proc.weights.gguf.file import GgufFile

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPLITS: dict[str, tuple[str, ...]] = {
    **{
        name: (p,)
        for name, p in getattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS", {}).items()
    },
    **dict.fromkeys(("default", "gpt-2", "phi-2", "mpt", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("qwen2", "stablelm2"), (_QWEN2,)),
    **dict.fromkeys(
        ("bloom", "poro-chat"), (r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",)
    ),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "deepseek-coder": (
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        r"[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}",
    ),
}
"""The patterns that cut a text, in turn, by the name in `tokenizer.ggml.pre`."""

# These take a piece that is a token as it is, and start with BOS unless the file says otherwise.
_LIKE_LLAMA3 = {
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "falcon-h1",
    "pixtral",
    "lfm2",
    "tekken",
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
_ENDS |= {"<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}
_SPACE = "\u2581"


def read_tokenizer(file: GgufFile) -> Any:
    """Raises `Unsupported`."""
    kind, tokens, pre = (
        file.metadata["tokenizer.ggml.model"],
        _get(file, "tokens"),
        _get(file, "pre", "default"),
    )
    vocabulary = {token: index for index, token in enumerate(tokens or ())}
    if kind == "gpt2":
        backend = _byte_level(file, vocabulary, pre)
    elif kind in ("llama", "gemma4"):
        backend = _sentencepiece(file, vocabulary)
    else:
        raise Unsupported(f"its kind of tokenizer, {kind!r:.60}, is not supported")
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=own in _SPECIAL)
            for token, own in zip(tokens, _get(file, "token_type", ()), strict=False)
            if own in _SPECIAL or own == TokenType.USER_DEFINED
        ]
    )
    ids = {role: _get(file, f"{key}_token_id") for role, key in _ROLES.items()}
    roles = {
        role: tokens[id] for role, id in ids.items() if id is not None and 0 <= id < len(tokens)
    }
    first = ["bos_token"] * _get(file, "add_bos_token", kind != "gpt2" or pre in _LIKE_LLAMA3)
    last = ["eos_token"] * _get(file, "add_eos_token", False)
    first, last = ([role for role in each if role in roles] for each in (first, last))
    added = [{"id": role, "ids": [ids[role]], "tokens": [roles[role]]} for role in first + last]
    single = [*first, "$A", *last]
    backend.post_processor = processors.TemplateProcessing(
        single, [*single, *first, "$B", *last], added
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=chat_templates(file), **roles
    )


def chat_templates(file: GgufFile) -> str | dict[str, str] | None:
    default: str | None = file.metadata.get("tokenizer.chat_template")
    for_tools = file.metadata.get("tokenizer.chat_template.tool_use")
    return {"default": default, "tool_use": for_tools} if default and for_tools else default


def end_tokens(file: GgufFile) -> list[int]:
    """A file names one of its model's ends of turn, or few. llama.cpp knows the others by text."""
    stated = {_get(file, f"{key}_token_id") for key in ("eos", "eot", "eom")} - {None}
    found = {token: index for index, token in enumerate(_get(file, "tokens", ())) if token in _ENDS}
    if "<|return|>" in found:  # gpt-oss ends each channel with this, and goes on
        found.pop("<|end|>", None)
    return sorted({*stated, *found.values()})


def _get(file: GgufFile, key: str, default: Any = None) -> Any:
    return file.metadata.get(f"tokenizer.ggml.{key}", default)


def _merges(file: GgufFile) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in _get(file, "merges", ()))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _byte_level(file: GgufFile, vocabulary: dict[str, int], pre: str) -> Tokenizer:
    if pre not in _SPLITS:
        raise Unsupported(f"its pre-tokenizer, {pre!r:.60}, is not supported")
    backend = Tokenizer(_bpe(vocabulary, _merges(file), ignore_merges=pre in _LIKE_LLAMA3))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([*splits, letters]),
        decoders.ByteLevel(),
    )
    return backend


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    if not (merges := _merges(file)):
        scores = dict(
            zip(_get(file, "tokens"), file.metadata["tokenizer.ggml.scores"], strict=True)
        )
        merges = generate_merges(vocabulary, scores)
    unknown = "<unk>" if "<unk>" in vocabulary else None
    backend = Tokenizer(
        _bpe(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    spaces = normalizers.Replace(" ", _SPACE)
    if not _get(file, "add_space_prefix", _get(file, "model") == "llama"):
        backend.normalizer, backend.decoder = spaces, decoders.Sequence(steps)
        return backend
    if file.architecture == "phi3":  # it puts a space after each special token too
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), spaces])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return backend


def _bpe(vocabulary: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> Any:
    try:
        return models.BPE(vocabulary, merges, **options)
    except Exception as error:  # the library raises no narrower kind
        raise Unsupported(f"its vocabulary is corrupt: {error!s:.200}") from error
