"""Validates and tokenizes a request, and turns it into sequences, before any step sees it."""

from array import array
from base64 import b64decode
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from engine_proc.cache.sequence import Sequence
from engine_proc.core.reservations import Reservations
from engine_proc.media.image_encoder import ImageEncoder, TokenizedPrompt
from engine_proc.protocol import (
    Accepted,
    Answered,
    Candidate,
    Conversation,
    Generate,
    Logprob,
    RequestError,
    Sampling,
    Submit,
    Tokenize,
    no_images,
    wrong_kind,
)
from engine_proc.text.chat import ChatFormat
from engine_proc.text.grammar import Grammars, Matcher
from engine_proc.text.penalties import Penalties
from engine_proc.text.pieces import InPieces
from engine_proc.text.stream import Detokenizer, TextStream
from engine_proc.text.vocabulary import COUNT_LIMIT, Vocabulary
from engine_proc.text.writer import Writer
from engine_proc.weights.checkpoint import Checkpoint

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_COMPLETION_TOKENS = 16  # OpenAI's default for a plain prompt
_IMAGE_FILE_BYTES = 128 << 20  # the most that accepted requests hold together


class Intake:
    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: Vocabulary,
        image_encoder: ImageEncoder | None,
        vocab_size: int,
        context: int,
        report_progress: Callable[[int], None],
    ) -> None:
        self._report_progress = report_progress
        self._image_files = Reservations(_IMAGE_FILE_BYTES)
        self._vocabulary = vocabulary
        self._image_encoder = image_encoder
        self._vocab_size = vocab_size
        self._context = context
        own_template = checkpoint.spec.chat_template or (
            image_encoder and image_encoder.chat_template
        )
        self._chat = ChatFormat(vocabulary, own_template if image_encoder else None)
        stated = checkpoint.generation_defaults
        self._defaults: dict[str, Any] = {
            name: neutral if stated.get(name) is None else stated[name]
            for name, neutral in _NEUTRAL.items()
        }
        ends = (
            stated.get("eos_token_id", getattr(checkpoint.text_config, "eos_token_id", None)),
            vocabulary.tokenizer.eos_token_id,
        )
        self._eos = frozenset(
            token
            for end in ends
            for token in (end if isinstance(end, list) else [end])
            if token is not None and 0 <= token < vocab_size
        )
        self._grammars = Grammars(vocabulary.tokenizer, vocab_size, self._eos)

    def admit(self, submit: Submit) -> InPieces[tuple[Accepted | Answered, list[Sequence]]]:
        """Raises `RequestError`."""
        request, on_progress = submit.request, partial(self._report_progress, submit.ticket)
        if isinstance(request, Tokenize):
            ids = (yield from self._tokenize(request.prompt, None, COUNT_LIMIT, on_progress)).ids
            return Answered(submit.ticket, len(ids), ids=ids), []
        if not isinstance(request, Generate):
            raise wrong_kind("generate")
        unset = {k: v for k, v in self._defaults.items() if getattr(request.sampling, k) is None}
        sampling = replace(request.sampling, **unset)
        self._check_ids("logit_bias", (token for token, _ in sampling.logit_bias))
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        images = request.prompt.images if isinstance(request.prompt, Conversation) else []
        reservation = yield from self._image_files.reserve(sum(map(len, images)))
        prompt = yield from self._tokenize(
            request.prompt, submit.prompt_ids, self._context, on_progress
        )
        ids = prompt.ids
        max_tokens = self._max_tokens(request, len(ids))
        grammar = yield from self._grammars.compile(request, on_progress)
        new_writer = self._writers(request, sampling, ids, max_tokens, grammar)
        sequences, packed = list[Sequence](), array("i", ids)
        for choice, generated in submit.generated:
            if sequences:
                yield
            writer, tokens = new_writer(choice), packed + array("i", generated)
            for token in generated:
                writer.push(token)
                yield
            sequences.append(
                Sequence(
                    *(submit.ticket, choice, tokens, len(ids), sampling, submit.seed, writer),
                    tiles=[replace(tile) for tile in prompt.tiles],
                    image_positions=prompt.image_positions,
                    reservation=reservation,
                )
            )
        if request.echo and sampling.logprobs is not None and not submit.scored:
            first = Candidate(*self._vocabulary.spell(ids[0]), None)
            sequences[0].prompt_logprobs, sequences[0].scored = [Logprob(first, [])], 1
        new_ids = [] if isinstance(request.prompt, list) else ids
        return Accepted(submit.ticket, len(ids), new_ids, self._echo(request, ids)), sequences

    def _tokenize(
        self,
        prompt: str | list[int] | Conversation,
        known: list[int] | None,
        limit: int,
        on_progress: Callable[[], None],
    ) -> InPieces[TokenizedPrompt]:
        """`known` holds the prompt's ids if an earlier engine has already accepted the request."""
        if isinstance(prompt, Conversation) and prompt.images:
            if (encoder := self._image_encoder) is None:
                raise no_images()
            text = "" if known else (yield from self._chat.render(prompt))
            # This refuses a text that is far too long, before any image is decoded.
            yield from self._vocabulary.encode_within(text, limit, add_special_tokens=False)
            files = [b64decode(each) for each in prompt.images]
            tokenized = yield from encoder.tokenize(text, files, known, limit, on_progress)
            self._check_ids("prompt", set(tokenized.ids) - {encoder.image_token})
            return tokenized
        if isinstance(prompt, list):
            ids = prompt
        elif known:
            ids = known
        elif isinstance(prompt, str):
            ids = yield from self._vocabulary.encode_within(prompt, limit)
        else:  # a template writes its own special tokens
            text = yield from self._chat.render(prompt)
            ids = yield from self._vocabulary.encode_within(text, limit, add_special_tokens=False)
        self._check_ids("prompt", ids)
        return TokenizedPrompt(ids)

    def _check_ids(self, param: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{param} holds the token id {token}, but this model's ids run from 0 to "
                    f"{self._vocab_size - 1}.",
                    param=param,
                )

    def _writers(
        self,
        request: Generate,
        sampling: Sampling,
        prompt: list[int],
        max_tokens: int,
        grammar: Matcher | None,
    ) -> Callable[[int], Writer]:
        """Does the work that the choices share, and returns a function that makes one's writer."""
        stop_ids = frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos else self._eos
        )
        chat = request.prompt if isinstance(request.prompt, Conversation) else None
        new_reader = self._chat.readers(chat, prompt, guided=grammar is not None) if chat else None
        decode = self._chat.decode if chat else self._vocabulary.decode
        needs_context = self._vocabulary.needs_context
        penalties = None
        if Penalties.apply_to(sampling):
            seen = (token for token in prompt if token < self._vocab_size)  # an image has no logit
            penalties = Penalties(sampling, seen, stop_ids)
        return lambda choice: Writer(
            TextStream(Detokenizer(decode, prompt, needs_context=needs_context), sampling.stop),
            max_tokens,
            sampling.min_tokens,
            stop_ids,
            reader=new_reader() if new_reader else None,
            grammar=grammar and replace(grammar, choice=choice),
            penalties=penalties and penalties.fork(),
            one_call=chat is not None and not chat.parallel_calls,
        )

    def _max_tokens(self, request: Generate, prompt_length: int) -> int:
        plain = not isinstance(request.prompt, Conversation)
        param = "prompt" if plain else "messages"
        if not prompt_length:
            raise RequestError("The prompt is empty.", param=param)
        room, asked = self._context - prompt_length, request.sampling.max_tokens
        least = max(1, request.sampling.min_tokens) if asked is None else asked
        if least > room:
            raise RequestError(
                f"This model's maximum context length is {self._context} tokens, but the prompt "
                f"has {prompt_length} tokens and the answer needs {least}. "
                "Shorten the prompt or lower max_tokens.",
                code="context_length_exceeded",
                param=param,
            )
        if asked is not None:
            return asked
        return min(room, max(least, _COMPLETION_TOKENS)) if plain else room

    def _echo(self, request: Generate, prompt: list[int]) -> str:
        if not request.echo:
            return ""
        if isinstance(request.prompt, str):
            return request.prompt
        return self._vocabulary.decode(prompt, skip_special_tokens=False)
