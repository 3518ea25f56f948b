"""Everything about an open request that must outlive an engine."""

import secrets
from collections.abc import Callable
from hashlib import sha256

import orjson

from engine_proc.protocol import (
    MAX_FRAME_BYTES,
    Accepted,
    Answered,
    Delta,
    Generate,
    Logprob,
    ProtocolError,
    Request,
    RequestError,
    Submit,
)
from router.supervision.generation import Generation


class Entry:
    """Only the model's actor writes to an entry. Its client reads it through a cursor."""

    def __init__(self, id: str, request: Request, on_change: Callable[[], None]) -> None:
        """Raises `RequestError` for a request that could not be sent to an engine."""
        try:
            encoded = orjson.dumps(request)
        except TypeError as error:
            raise RequestError(f"The request is not valid JSON: {error}") from None
        if len(encoded) > MAX_FRAME_BYTES * 3 // 4:
            raise RequestError("The request is too large.", status=413)
        self.fingerprint = sha256(encoded).digest()
        seed, choices = (
            (request.sampling.seed, request.n) if isinstance(request, Generate) else (0, 1)
        )
        self.id = id
        self.request = request
        self.seed = secrets.randbits(63) if seed is None else seed
        self.number = 0  # in order of arrival at the model
        self.waiting_since = 0.0
        self.strikes = 0  # faults that it was present at
        self.kills = 0  # outside kills that it has lived through

        self.generation: Generation | None = None
        self.accepted: Accepted | None = None
        self.prompt_logprobs: list[Logprob] | None = None
        self.deltas: list[Delta] = []
        self.tokens: list[list[int]] = [[] for _ in range(choices)]
        self.open_choices = set(range(choices))
        self.answer: Answered | None = None
        self.error: RequestError | None = None
        self._on_change = on_change

    @property
    def ended(self) -> bool:
        return self.error is not None or not self.open_choices

    @property
    def prompt_tokens(self) -> int | None:
        """None until an engine has read the request."""
        news = self.answer or self.accepted
        return news.prompt_tokens if news else None

    def deltas_by_choice(self) -> list[list[Delta]]:
        choices: list[list[Delta]] = [[] for _ in self.tokens]
        for delta in self.deltas:
            choices[delta.choice].append(delta)
        return choices

    def bind(self, generation: Generation) -> bool:
        """Gives the request to a generation. False if it began on one that answers otherwise."""
        if self.generation is None or not self.generation.answers_like(generation):
            if self.deltas:
                return False
            self.accepted = self.prompt_logprobs = None
        if not self.deltas:
            self.generation = generation
        return True

    def submission(self, ticket: int) -> Submit:
        return Submit(
            ticket,
            self.request,
            self.seed,
            self.accepted.prompt_ids if self.accepted else None,
            [(choice, list(self.tokens[choice])) for choice in sorted(self.open_choices)],
            scored=self.prompt_logprobs is not None,
        )

    def accept(self, accepted: Accepted) -> None:
        self.accepted = accepted
        self._on_change()

    def append(self, delta: Delta) -> None:
        """Raises `ProtocolError` for anything but the next token of an open choice."""
        is_open = self.accepted is not None and delta.choice in self.open_choices
        if not is_open or delta.index != len(self.tokens[delta.choice]):
            raise ProtocolError(f"token {delta.index} of choice {delta.choice} out of order")
        if self.error is None:  # if not, the engine has yet to hear of the abort
            self.deltas.append(delta)
        if delta.token is not None:
            self.tokens[delta.choice].append(delta.token)
        if delta.finish_reason:
            self.open_choices.remove(delta.choice)
        self._on_change()

    def finish(self, answer: Answered) -> None:
        """Raises `ProtocolError` if the request is one to generate."""
        if isinstance(self.request, Generate):
            raise ProtocolError("a whole answer where tokens were due")
        self.answer = answer
        self.open_choices.clear()
        self._on_change()

    def fail(self, error: RequestError) -> None:
        """Does nothing to a request that has ended."""
        if not self.ended:
            self.error = error
            self._on_change()


def unavailable(message: str) -> RequestError:
    return RequestError(message, status=503, code="model_unavailable")
