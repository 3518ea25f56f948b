"""Turns an embedding or a rerank request into checked token ids."""

from array import array
from dataclasses import dataclass, field

from engine_proc.core.reservations import Reservation, Reservations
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
from engine_proc.text.pieces import InPieces
from engine_proc.text.special_tokens import SpecialTokens
from engine_proc.text.tokenizing import tokenize
from engine_proc.text.vocabulary import COUNT_LIMIT, Vocabulary
from engine_proc.weights.checkpoint import Checkpoint, Unsupported

_JOB_BYTES = 24 << 20  # for the tokens and the results of the requests that have been accepted


@dataclass(eq=False, slots=True)
class Text:
    ticket: int
    index: int
    ids: "array[int]"
    types: bytes | None


@dataclass(eq=False)
class Job:
    """One request: the texts that are still to run, and the results of the others."""

    ticket: int
    reservation: Reservation
    tokens: int
    waiting: list[Text]  # longest first
    results: dict[int, str] = field(default_factory=dict)  # as `Answered` carries them


class PoolingIntake:
    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, vocab_size: int, context: int
    ) -> None:
        self.dimensions = 0  # set by the canary
        self._kind = checkpoint.spec.kind
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._context = context
        self._tokenizer = vocabulary.tokenizer
        self._special = SpecialTokens(self._tokenizer, 2 if self._kind == "rerank" else 1)
        self._jobs = Reservations(_JOB_BYTES)
        options = checkpoint.sentence_options
        if "message" in options.get("modality_config", ()) or options.get("processing_kwargs"):
            raise Unsupported("it puts texts through a chat template or a custom tokenizer call")
        self._lower = options.get("do_lower_case", False)
        options = checkpoint.read_json("config_sentence_transformers.json") or {}
        self._prefix = (options.get("prompts") or {}).get(options.get("default_prompt_name"), "")

    def admit(self, submit: Submit) -> InPieces[tuple[Accepted | Answered, list[Job]]]:
        """Raises `RequestError`."""
        request, ticket = submit.request, submit.ticket
        if isinstance(request, Tokenize) and isinstance(request.prompt, str):
            ids = yield from self._vocabulary.encode_within(request.prompt, COUNT_LIMIT)
            return Answered(ticket, len(ids), ids=ids), []
        if not isinstance(request, Embed | Rerank) or request.kind != self._kind:
            raise wrong_kind(self._kind)
        if isinstance(request, Embed) and request.dimensions not in (None, self.dimensions):
            message = (
                f"This model's vectors have {self.dimensions} dimensions, and no other number."
            )
            raise RequestError(message, param="dimensions")
        reservation = yield from self._jobs.reserve(self._estimate_bytes(request))
        if isinstance(request, Rerank):
            texts = yield from self._pairs(ticket, request)
        else:
            texts = yield from self._singles(ticket, request)
        texts.sort(key=lambda text: -len(text.ids))
        job = Job(ticket, reservation, sum(len(text.ids) for text in texts), texts)
        return Accepted(ticket, job.tokens, [], ""), [job]

    def _estimate_bytes(self, request: Embed | Rerank) -> int:
        """Allows a token for each character, 5 bytes for a token and 6 for a float in base64."""
        query, texts = (
            (request.query, request.documents)
            if isinstance(request, Rerank)
            else ("", request.inputs)
        )
        tokens = sum(min(self._context, len(query) + len(text)) for text in texts)
        return 5 * tokens + 6 * self.dimensions * len(texts)

    def _singles(self, ticket: int, request: Embed) -> InPieces[list[Text]]:
        texts, room = [], self._context - self._special.count
        for index, text in enumerate(request.inputs):
            text = self._prefix + (text.lower() if self._lower else text)
            ids = yield from self._tokenize(text, self._context, request.truncate)
            texts.append(
                self._text(ticket, index, self._cut(ids, room) if request.truncate else ids)
            )
            yield
        return texts

    def _pairs(self, ticket: int, request: Rerank) -> InPieces[list[Text]]:
        """Tokenizes the query once. Truncation must know which text of a pair is the longer."""
        texts, room = [], self._context - self._special.count
        limit = COUNT_LIMIT if request.truncate else self._context
        query = yield from self._tokenize(self._prefix + request.query, limit, request.truncate)
        limit = max(self._context, len(query))
        for index, document in enumerate(request.documents):
            pair = [query, (yield from self._tokenize(document, limit, request.truncate))]
            if request.truncate:
                pair = list(map(self._cut, pair, _longest_first(len(query), len(pair[1]), room)))
            texts.append(self._text(ticket, index, *pair))
            yield
        return texts

    def _tokenize(self, text: str, limit: int, truncate: bool) -> InPieces[list[int]]:
        if truncate and self._tokenizer.truncation_side == "left":  # the end of the text is needed
            return self._vocabulary.encode_within(text, COUNT_LIMIT, add_special_tokens=False)
        return tokenize(self._tokenizer, text, limit, truncate=truncate)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        keeps_end = self._tokenizer.truncation_side == "left"
        return ids[max(0, len(ids) - count) :] if keeps_end else ids[:count]

    def _text(self, ticket: int, index: int, *parts: list[int]) -> Text:
        param = "input" if self._kind == "embed" else "documents"
        ids, types = self._special.add(*parts)
        if len(ids) > self._context:
            raise RequestError(
                f"This model's maximum context length is {self._context} tokens, but {param}"
                f"[{index}] has {len(ids)} or more. Split it, or send truncate: true.",
                code="context_length_exceeded",
                param=param,
            )
        if not ids or max(ids) >= self._vocab_size:
            raise RequestError(f"{param}[{index}] has no tokens that the model knows.", param=param)
        typed = "token_type_ids" in self._tokenizer.model_input_names
        return Text(ticket, index, array("i", ids), bytes(types) if typed else None)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns how many tokens each text of a pair keeps, as the tokenizers library decides it."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
