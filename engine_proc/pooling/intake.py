"""Turns an embedding or a rerank request into checked token ids."""

from array import array
from dataclasses import dataclass, field

from engine_proc.core.reservations import Reservation, Reservations
from engine_proc.families.base import family_of
from engine_proc.pooling.prompts import MessageFormat, Prompts
from engine_proc.protocol import (
    Accepted,
    Answered,
    Conversation,
    Cut,
    Embed,
    RequestError,
    Rerank,
    Submit,
    TokenizerRequest,
    wrong_kind,
)
from engine_proc.text.pieces import InPieces
from engine_proc.text.special_tokens import SpecialTokens
from engine_proc.text.tokenizing import tokenize
from engine_proc.text.vocabulary import COUNT_LIMIT, Vocabulary
from engine_proc.weights.checkpoint import Checkpoint

_JOB_BYTES = 24 << 20  # for the tokens and the results of the requests that have been accepted


@dataclass(eq=False, slots=True)
class Text:
    ticket: int
    index: int
    ids: "array[int]"
    types: bytes | None
    unpooled: int = 0  # how many of its first tokens are a prompt that the pooling leaves out


@dataclass(eq=False)
class Job:
    """One request: the texts that are still to run, and the results of the others."""

    ticket: int
    reservation: Reservation
    tokens: int
    waiting: list[Text]  # longest first
    dimensions: int | None = None  # how many of a vector's values to keep
    normalizes: bool = False  # after the others have been cut off
    results: dict[int, str] = field(default_factory=dict)  # as `Answered` carries them


class PoolingIntake:
    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, vocab_size: int, context: int
    ) -> None:
        self.dimensions = 0  # set by the canary
        self._kind = checkpoint.kind
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self.context = context
        self._tokenizer = vocabulary.tokenizer
        self._special = SpecialTokens(self._tokenizer, 2 if self._kind == "rerank" else 1)
        self._jobs = Reservations(_JOB_BYTES)
        self._lower = checkpoint.sentence_options.get("do_lower_case", False)
        self._prompts, self._messages = (
            Prompts(checkpoint),
            MessageFormat.of(checkpoint, vocabulary),
        )
        modules, config = dict(checkpoint.modules), checkpoint.config
        pooling = checkpoint.read_json(f"{modules.get('Pooling')}/config.json") or {}
        self._pools_prompt = pooling.get("include_prompt", True)
        self._normalizes = "Normalize" in modules
        options = checkpoint.read_json("config_sentence_transformers.json") or {}
        self._saved_dimensions: int | None = options.get("truncate_dim")
        self._trained_dimensions: list[int] | None = getattr(config, "matryoshka_dimensions", None)
        is_stated = self._saved_dimensions or getattr(config, "is_matryoshka", False)
        self._is_matryoshka = bool(is_stated or family_of(config).matryoshka)

    def admit(self, submit: Submit) -> InPieces[tuple[Accepted | Answered, list[Job]]]:
        """Raises `RequestError`."""
        request, ticket = submit.request, submit.ticket
        is_chat = isinstance(getattr(request, "prompt", None), Conversation)
        if isinstance(request, TokenizerRequest) and not is_chat:
            return (yield from self._vocabulary.answer(ticket, request)), []
        if not isinstance(request, Embed | Rerank) or request.kind != self._kind:
            raise wrong_kind(self._kind)
        embed = request if isinstance(request, Embed) else Embed([])
        self._check_dimensions(embed.dimensions)
        prompt = self._prompts.choose(request.prompt_name, embed.input_type)
        reservation = yield from self._jobs.reserve(self._estimate_bytes(request))
        if self._messages:
            texts = yield from self._conversations(ticket, request, prompt, self._messages)
        elif isinstance(request, Rerank):
            texts = yield from self._pairs(ticket, request, prompt)
        else:
            texts = yield from self._singles(ticket, request, prompt)
        texts.sort(key=lambda text: -len(text.ids))
        job = Job(ticket, reservation, sum(len(text.ids) for text in texts), texts)
        job.dimensions = embed.dimensions or self._saved_dimensions
        job.normalizes = self._normalizes and embed.dimensions is not None
        return Accepted(ticket, job.tokens, [], ""), [job]

    def _check_dimensions(self, wanted: int | None) -> None:
        if wanted is None or wanted in (self.dimensions, *(self._trained_dimensions or ())):
            return
        if self._trained_dimensions:
            message = f"This model's vectors can be cut only to {self._trained_dimensions}."
        elif not self._is_matryoshka:
            message = (
                f"This model's vectors have {self.dimensions} dimensions, and no other number. If "
                "it was trained for shorter ones, add is_matryoshka: true to its config.json."
            )
        elif wanted > self.dimensions:
            message = f"This model's vectors have at most {self.dimensions} dimensions."
        else:
            return
        raise RequestError(message, param="dimensions")

    def _estimate_bytes(self, request: Embed | Rerank) -> int:
        """Allows a token for each character, 5 bytes for a token and 6 for a float in base64."""
        query, texts = (
            (request.query, request.documents)
            if isinstance(request, Rerank)
            else ("", request.inputs)
        )
        tokens = sum(min(self.context, len(query) + len(text)) for text in texts)
        return 5 * tokens + 6 * self.dimensions * len(texts)

    def _singles(self, ticket: int, request: Embed, prompt: str) -> InPieces[list[Text]]:
        texts, room, unpooled = [], self._room(request.cut), 0
        if prompt and not self._pools_prompt:
            alone = self._vocabulary.encode(prompt)
            unpooled = len(alone) - (alone[-1] in self._tokenizer.all_special_ids)
        for index, text in enumerate(request.inputs):
            text = (prompt + text).lower() if self._lower else prompt + text
            ids = yield from self._tokenize(text, self.context, request.cut)
            ids = self._shorten(ids, room, request.cut) if request.cut else ids
            texts.append(self._text(ticket, index, *self._special.add(ids)))
            texts[-1].unpooled = min(unpooled, len(texts[-1].ids) - 1)
            yield
        return texts

    def _conversations(
        self, ticket: int, request: Embed | Rerank, prompt: str, messages: MessageFormat
    ) -> InPieces[list[Text]]:
        """A text that is cut keeps the template's end, at which the model gives its answer."""
        query, items = (
            ([request.query], request.documents)
            if isinstance(request, Rerank)
            else ([], request.inputs)
        )
        texts = []
        for index, item in enumerate(items):
            text = yield from messages.render(prompt, [*query, item])
            cut, most = request.cut, self._room(request.cut) + self._special.count
            ids = yield from self._tokenize(
                text, self.context, cut and Cut(side=cut.side or "right")
            )
            if cut and cut.side == "left":
                ids = ids[-most:]
            elif cut and len(ids) > most:
                ids = ids[: max(0, most - len(messages.suffix))] + messages.suffix
            texts.append(self._text(ticket, index, ids, [0] * len(ids)))
            yield
        return texts

    def _pairs(self, ticket: int, request: Rerank, prompt: str) -> InPieces[list[Text]]:
        """Tokenizes the query once. Truncation must know which text of a pair is the longer."""
        texts, cut, room = [], request.cut, self._room(request.cut)
        limit = COUNT_LIMIT if cut else self.context
        query = yield from self._tokenize(prompt + request.query, limit, cut)
        limit = max(self.context, len(query))
        for index, document in enumerate(request.documents):
            pair = [query, (yield from self._tokenize(document, limit, cut))]
            if cut:
                counts = _longest_first(len(query), len(pair[1]), room)
                pair = [self._shorten(*each, cut) for each in zip(pair, counts, strict=True)]
            texts.append(self._text(ticket, index, *self._special.add(*pair)))
            yield
        return texts

    def _room(self, cut: Cut | None) -> int:
        """How many tokens an input's own text may keep."""
        most = min(self.context, (cut and cut.tokens) or self.context)
        return max(0, most - self._special.count)

    def _keeps_end(self, cut: Cut) -> bool:
        return (cut.side or self._tokenizer.truncation_side) == "left"

    def _tokenize(self, text: str, limit: int, cut: Cut | None) -> InPieces[list[int]]:
        if cut and self._keeps_end(cut):
            return self._vocabulary.encode_within(text, COUNT_LIMIT, add_special_tokens=False)
        return tokenize(self._tokenizer, text, limit, truncate=cut is not None)

    def _shorten(self, ids: list[int], count: int, cut: Cut) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self._keeps_end(cut) else ids[:count]

    def _text(self, ticket: int, index: int, ids: list[int], types: list[int]) -> Text:
        param = "input" if self._kind == "embed" else "documents"
        if len(ids) > self.context:
            raise RequestError(
                f"This model's maximum context length is {self.context} tokens, but {param}"
                f"[{index}] has {len(ids)} or more. Split it, or set truncate: true in the "
                "request or in the model's config.",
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
