"""What sentence-transformers puts around a text: a prompt, and for some models a chat template."""

from functools import partial
from itertools import takewhile
from typing import Any

from engine_proc.protocol import RequestError
from engine_proc.text.pieces import InPieces, finish
from engine_proc.text.rendering import render_in_time
from engine_proc.text.vocabulary import Vocabulary
from engine_proc.weights.checkpoint import Checkpoint
from engine_proc.weights.errors import Unsupported

# The prompts that each `input_type` stands for, in sentence-transformers' order.
_QUERY, _DOCUMENT = ("query",), ("document", "passage", "corpus")
_INPUT_TYPES = dict.fromkeys(("query", "search_query"), _QUERY) | dict.fromkeys(
    ("document", "passage", "search_document"), _DOCUMENT
)


class Prompts:
    def __init__(self, checkpoint: Checkpoint) -> None:
        options = checkpoint.read_json("config_sentence_transformers.json") or {}
        self._prompts: dict[str, str] = options.get("prompts") or {}
        self._default: str = self._prompts.get(options.get("default_prompt_name", "")) or ""

    def choose(self, name: str | None, input_type: str | None) -> str:
        """Queries and documents that have no prompt get the default. Raises `RequestError`."""
        if name is None and input_type in _INPUT_TYPES:
            own = (self._prompts.get(each) for each in _INPUT_TYPES[input_type])
            return next(filter(None, own), self._default)
        if (wanted := input_type if name is None else name) is None:
            return self._default
        if wanted not in self._prompts:
            names = ", ".join(map(repr, self._prompts)) or "none"
            message = f"This model has no prompt named {wanted[:100]!r}. It has {names}."
            raise RequestError(message, param="input_type" if name is None else "prompt_name")
        return self._prompts[wanted] or ""


class MessageFormat:
    """Renders a text, or a query and a document, as a conversation."""

    def __init__(self, vocabulary: Vocabulary, options: dict[str, Any], roles: list[str]) -> None:
        self._tokenizer, self._roles = vocabulary.tokenizer, roles
        self._is_flat = options["modality_config"]["message"].get("format") == "flat"
        self._options = (options.get("processing_kwargs") or {}).get("chat_template", {})
        try:
            texts = (finish(self.render("", [letter] * len(roles))) for letter in "a1")
            ends = [vocabulary.encode(text, add_special_tokens=False)[::-1] for text in texts]
        except RequestError as error:
            raise Unsupported(f"its chat template cannot take a text: {error.message}") from error
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))
        self.suffix: list[int] = [token for token, _ in shared][::-1]  # which a cut text must keep

    @staticmethod
    def of(checkpoint: Checkpoint, vocabulary: Vocabulary) -> "MessageFormat | None":
        """Raises `Unsupported`."""
        options = checkpoint.sentence_options
        if unknown := set(options.get("processing_kwargs") or ()) - {"chat_template"}:
            raise Unsupported(f"its processing_kwargs for {min(unknown)} are not supported")
        if "message" not in options.get("modality_config", ()):
            return None
        roles = ["query", "document"] if checkpoint.kind == "rerank" else ["user"]
        return MessageFormat(vocabulary, options, roles)

    def render(self, prompt: str, texts: list[str]) -> InPieces[str]:
        """Raises `RequestError`."""
        turns = [("system", prompt)] * bool(prompt) + list(zip(self._roles, texts, strict=True))
        messages = [
            {"role": role, "content": text if self._is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        render = self._tokenizer.apply_chat_template
        return render_in_time(partial(render, messages, tokenize=False, **self._options))
