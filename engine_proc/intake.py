"""Turns a request into sequences. Whatever is wrong with it is found here, before any tensor."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from engine_proc.batching.sequence import Sequence
from engine_proc.checkpoint import Checkpoint
from engine_proc.protocol import (
    Accepted,
    Candidate,
    Conversation,
    Generate,
    Logprob,
    RequestError,
    Sampling,
    Submit,
)
from engine_proc.text.stream import Detokenizer, TextStream
from engine_proc.text.vocabulary import Vocabulary

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_COMPLETION_TOKENS = 16  # OpenAI's default for a plain prompt


class Intake:
    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, vocab_size: int, context: int
    ) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._context = context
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

    def admit(self, submit: Submit) -> tuple[Accepted, list[Sequence]]:
        """Raises `RequestError`."""
        request = submit.request
        unset = {k: v for k, v in self._defaults.items() if getattr(request.sampling, k) is None}
        sampling = replace(request.sampling, **unset)
        prompt = submit.prompt_ids or self._tokenize(request.prompt)
        self._check_ids("prompt", prompt)
        self._check_ids("logit_bias", (token for token, _ in sampling.logit_bias))
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        max_tokens = self._max_tokens(request, len(prompt))
        stop_ids = frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos else self._eos
        )
        sequences = [
            Sequence(
                submit.ticket,
                choice,
                prompt + generated,
                len(prompt),
                sampling,
                submit.seed,
                max_tokens,
                stop_ids,
                self._replay(prompt, generated, sampling),
            )
            for choice, generated in submit.generated
        ]
        if request.echo and sampling.logprobs is not None and not submit.scored:
            first = Candidate(*self._vocabulary.spell(prompt[0]), None)
            sequences[0].prompt_logprobs = [Logprob(first, [])]
        return Accepted(submit.ticket, prompt, self._echo(request, prompt)), sequences

    def _tokenize(self, prompt: str | list[int] | Conversation) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        plain = isinstance(prompt, str)  # a template writes its own special tokens
        text = prompt if isinstance(prompt, str) else self._vocabulary.render(prompt)
        head = 8 * self._context
        while head < len(text):  # so that a text far too long is refused without reading it all
            if (count := len(self._vocabulary.encode(text[:head]))) > self._context + 64:
                raise self._too_long(f"the prompt has more than {count} tokens", plain)
            head *= 4
        return self._vocabulary.encode(text, add_special_tokens=plain)

    def _check_ids(self, param: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{param} holds the token id {token}, but this model's ids run from 0 to "
                    f"{self._vocab_size - 1}.",
                    param=param,
                )

    def _max_tokens(self, request: Generate, prompt_length: int) -> int:
        plain = not isinstance(request.prompt, Conversation)
        if not prompt_length:
            raise RequestError("The prompt is empty.", param="prompt" if plain else "messages")
        room, asked = self._context - prompt_length, request.sampling.max_tokens
        least = max(1, request.sampling.min_tokens) if asked is None else asked
        if least > room:
            raise self._too_long(
                f"the prompt has {prompt_length} tokens and the answer needs {least}", plain
            )
        if asked is not None:
            return asked
        return min(room, max(least, _COMPLETION_TOKENS)) if plain else room

    def _too_long(self, reason: str, plain: bool) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._context} tokens, but {reason}. "
            "Shorten the prompt or lower max_tokens.",
            code="context_length_exceeded",
            param="prompt" if plain else "messages",
        )

    def _replay(self, prompt: list[int], generated: list[int], sampling: Sampling) -> TextStream:
        stream = TextStream(Detokenizer(self._vocabulary.decode, prompt), sampling.stop)
        for count, token in enumerate(generated, 1):
            stream.push(token, may_stop=count > sampling.min_tokens)
        return stream

    def _echo(self, request: Generate, prompt: list[int]) -> str:
        if not request.echo:
            return ""
        if isinstance(request.prompt, str):
            return request.prompt
        return self._vocabulary.decode(prompt, skip_special_tokens=False)
