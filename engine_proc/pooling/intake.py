"""Turns an embedding or a rerank request into checked token ids."""

from dataclasses import dataclass, field

from torch import Tensor

from engine_proc.protocol import (
    Accepted,
    Answered,
    Embed,
    RequestError,
    Rerank,
    Submit,
    Tokenize,
    wrong_kind,
)
from engine_proc.text.vocabulary import Vocabulary
from engine_proc.weights.checkpoint import Checkpoint, Unsupported

_CHARACTERS_KEPT = 64  # for each token, of a text that will be truncated anyway


@dataclass(eq=False, slots=True)
class Text:
    job: "Job"
    index: int
    ids: list[int]
    types: list[int] | None


@dataclass(eq=False)
class Job:
    ticket: int
    tokens: int = 0
    waiting: list[Text] = field(default_factory=list)  # longest first
    results: dict[int, Tensor] = field(default_factory=dict)


class PoolingIntake:
    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, vocab_size: int, context: int
    ) -> None:
        self.dimensions = 0  # set by the canary
        self._kind = checkpoint.spec.kind
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._context = context
        options = checkpoint.sentence_options
        if "message" in options.get("modality_config", ()) or options.get("processing_kwargs"):
            raise Unsupported("it puts texts through a chat template or a custom tokenizer call")
        self._lower = options.get("do_lower_case", False)
        options = checkpoint.read_json("config_sentence_transformers.json") or {}
        self._prefix = (options.get("prompts") or {}).get(options.get("default_prompt_name"), "")

    def admit(self, submit: Submit) -> tuple[Accepted | Answered, list[Job]]:
        """Raises `RequestError`."""
        request = submit.request
        if isinstance(request, Tokenize) and isinstance(request.prompt, str):
            self._vocabulary.refuse_if_far_past(request.prompt, self._vocabulary.COUNT_LIMIT)
            ids = self._vocabulary.encode(request.prompt)
            return Answered(submit.ticket, len(ids), ids=ids), []
        if not isinstance(request, Embed | Rerank) or request.kind != self._kind:
            raise wrong_kind(self._kind)
        job = Job(submit.ticket)
        if isinstance(request, Rerank):
            pairs = [(request.query, document) for document in request.documents]
            job.waiting = [self._text(job, *each, request.truncate) for each in enumerate(pairs)]
        elif request.dimensions in (None, self.dimensions):
            texts = [(text.lower() if self._lower else text,) for text in request.inputs]
            job.waiting = [self._text(job, *each, request.truncate) for each in enumerate(texts)]
        else:
            message = (
                f"This model's vectors have {self.dimensions} dimensions, and no other number."
            )
            raise RequestError(message, param="dimensions")
        job.waiting.sort(key=lambda text: -len(text.ids))
        job.tokens = sum(len(text.ids) for text in job.waiting)
        return Accepted(submit.ticket, job.tokens, [], ""), [job]

    def _text(self, job: Job, index: int, parts: tuple[str, ...], truncate: bool) -> Text:
        parts = (self._prefix + parts[0], *parts[1:])
        param = "input" if self._kind == "embed" else "documents"
        if truncate:
            parts = tuple(part[: _CHARACTERS_KEPT * self._context] for part in parts)
        for part in () if truncate else parts:
            self._vocabulary.refuse_if_far_past(part, self._context)
        options = {"truncation": True, "max_length": self._context} if truncate else {}
        encoded = self._vocabulary.tokenizer(*([part] for part in parts), **options, verbose=False)
        ids, types = encoded["input_ids"][0], encoded.get("token_type_ids", [None])[0]
        if len(ids) > self._context:
            raise RequestError(
                f"This model's maximum context length is {self._context} tokens, but {param}"
                f"[{index}] has {len(ids)}. Split it, or send truncate: true.",
                code="context_length_exceeded",
                param=param,
            )
        if not ids or max(ids) >= self._vocab_size:
            raise RequestError(f"{param}[{index}] has no tokens that the model knows.", param=param)
        return Text(job, index, ids, types)
