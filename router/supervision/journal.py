"""Everything about an open request that must outlive an engine."""

import secrets
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256

import orjson

from engine_proc.protocol import (
    Accepted,
    Delta,
    Generate,
    Logprob,
    ProtocolError,
    RequestError,
    Submit,
)
from router.supervision.generation import Generation


class Entry:
    """Only the model's actor writes to an entry. Its client reads it through a cursor."""

    def __init__(self, id: str, request: Generate, on_change: Callable[[], None]) -> None:
        self.id = id
        self.request = request
        self.seed = secrets.randbits(63) if request.sampling.seed is None else request.sampling.seed
        self.number = 0  # in order of arrival at the model
        self.waiting_since = 0.0
        self.strikes = 0  # faults that it was present at
        self.kills = 0  # outside kills that it has lived through

        self.generation: Generation | None = None
        self.accepted: Accepted | None = None
        self.prompt_logprobs: list[Logprob] | None = None
        self.deltas: list[Delta] = []
        self.tokens: list[list[int]] = [[] for _ in range(request.n)]
        self.open_choices = set(range(request.n))
        self.error: RequestError | None = None
        self._on_change = on_change

    @property
    def ended(self) -> bool:
        return self.error is not None or not self.open_choices

    @cached_property
    def fingerprint(self) -> bytes:
        return sha256(orjson.dumps(self.request)).digest()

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

    def fail(self, error: RequestError) -> None:
        """Does nothing to a request that has ended."""
        if not self.ended:
            self.error = error
            self._on_change()


def unavailable(message: str) -> RequestError:
    return RequestError(message, status=503, code="model_unavailable")
