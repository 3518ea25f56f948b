"""Turns a request into sequences. Whatever is wrong with it is found here, before any tensor."""

from base64 import b64decode
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from engine_proc.cache.sequence import Sequence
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
    wrong_kind,
)
from engine_proc.text.chat import ChatFormat
from engine_proc.text.grammar import Grammars
from engine_proc.text.penalties import Penalties
from engine_proc.text.stream import Detokenizer, TextStream
from engine_proc.text.vocabulary import Vocabulary
from engine_proc.text.writer import Writer
from engine_proc.weights.checkpoint import Checkpoint

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_COMPLETION_TOKENS = 16  # OpenAI's default for a plain prompt


class Intake:
    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: Vocabulary,
        image_encoder: ImageEncoder | None,
        vocab_size: int,
        context: int,
    ) -> None:
        self._vocabulary = vocabulary
        self._image_encoder = image_encoder
        self._vocab_size = vocab_size
        self._context = context
        parts_template = (
            (checkpoint.spec.chat_template or image_encoder.chat_template)
            if image_encoder
            else None
        )
        self._chat = ChatFormat(vocabulary, parts_template)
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

    def admit(self, submit: Submit) -> tuple[Accepted | Answered, list[Sequence]]:
        """Raises `RequestError`."""
        request = submit.request
        if isinstance(request, Tokenize):
            ids = self._read(request.prompt, None, self._vocabulary.COUNT_LIMIT).prompt
            return Answered(submit.ticket, len(ids), ids=ids), []
        if not isinstance(request, Generate):
            raise wrong_kind("generate")
        unset = {k: v for k, v in self._defaults.items() if getattr(request.sampling, k) is None}
        sampling = replace(request.sampling, **unset)
        self._check_ids("logit_bias", (token for token, _ in sampling.logit_bias))
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        tokenized = self._read(request.prompt, submit.prompt_ids, self._context)
        prompt = tokenized.prompt
        writers = self._writers(request, sampling, prompt, len(submit.generated))
        sequences = []
        for (choice, generated), writer in zip(submit.generated, writers, strict=True):
            for token in generated:
                writer.push(token)
            tokens, tiles = prompt + generated, [replace(tile) for tile in tokenized.tiles]
            sequences.append(
                Sequence(
                    *(submit.ticket, choice, tokens, len(prompt), sampling, submit.seed, writer),
                    tiles=tiles,
                    image_inputs=tokenized.image_inputs,
                )
            )
        if request.echo and sampling.logprobs is not None and not submit.scored:
            first = Candidate(*self._vocabulary.spell(prompt[0]), None)
            sequences[0].prompt_logprobs, sequences[0].scored = [Logprob(first, [])], 1
        news = [] if isinstance(request.prompt, list) else prompt
        return Accepted(submit.ticket, len(prompt), news, self._echo(request, prompt)), sequences

    def _read(
        self, prompt: str | list[int] | Conversation, known: list[int] | None, limit: int
    ) -> TokenizedPrompt:
        if isinstance(prompt, Conversation) and prompt.images:
            if self._image_encoder is None:
                raise RequestError("This model cannot be given images here.", param="messages")
            text = "" if known else self._chat.render(prompt)
            self._vocabulary.refuse_if_far_past(text, limit)
            tokenized = self._image_encoder.tokenize(
                text, [b64decode(each) for each in prompt.images], known, limit
            )
            self._check_ids("prompt", set(tokenized.prompt) - {self._image_encoder.image_token})
            return tokenized
        if not known and not isinstance(prompt, list):
            plain = isinstance(prompt, str)  # a template writes its own special tokens
            text = prompt if isinstance(prompt, str) else self._chat.render(prompt)
            self._vocabulary.refuse_if_far_past(text, limit)
            known = self._vocabulary.encode(text, add_special_tokens=plain)
        ids = known or (prompt if isinstance(prompt, list) else [])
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
        self, request: Generate, sampling: Sampling, prompt: list[int], count: int
    ) -> list[Writer]:
        max_tokens = self._max_tokens(request, len(prompt))
        grammar = self._grammars.matcher(request)
        stop_ids = frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos else self._eos
        )
        chat = request.prompt if isinstance(request.prompt, Conversation) else None
        decode = self._chat.decode if chat else self._vocabulary.decode
        needs_context = self._vocabulary.needs_context
        penalized = Penalties.apply_to(sampling)
        # An image's placeholder may have no logit.
        seen = {token for token in prompt if token < self._vocab_size} if penalized else set()
        return [
            Writer(
                TextStream(Detokenizer(decode, prompt, needs_context=needs_context), sampling.stop),
                max_tokens,
                sampling.min_tokens,
                stop_ids,
                reader=self._chat.reader(chat, prompt, guided=grammar is not None)
                if chat
                else None,
                grammar=grammar and grammar.deep_copy(),
                penalties=Penalties(sampling, seen, stop_ids) if penalized else None,
                one_call=chat is not None and not chat.parallel_calls,
            )
            for _ in range(count)
        ]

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
