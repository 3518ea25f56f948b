"""Everything about an open request that must outlive an engine."""

import secrets
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from typing import Literal

import orjson

from engine_proc.protocol import (
    MAX_FRAME_BYTES,
    Accepted,
    Answered,
    Delta,
    Forward,
    Generate,
    Logprob,
    ProtocolError,
    Relayed,
    Request,
    RequestError,
    Scored,
    Submit,
)
from router.planning.spec import ReplicaSpec
from router.policy.prefixes import prefix_marks


class RequestRecord:
    """Only the model's actor writes to a record. Its client reads it through a cursor."""

    def __init__(
        self, id: str, request: Request, on_change: Callable[[], None], request_id: str = ""
    ) -> None:
        """Raises `RequestError` for a request that could not be sent to an engine."""
        try:
            encoded = orjson.dumps(request)
        except TypeError as error:
            raise RequestError(f"The request is not valid JSON: {error}") from None
        if len(encoded) > MAX_FRAME_BYTES * 3 // 4:
            raise RequestError("The request is too large.", status=413)
        seed, choices = (
            (request.sampling.seed, request.n) if isinstance(request, Generate) else (0, 1)
        )
        self.id = id
        self.request_id = request_id or id  # in the logs
        self.request = request
        self.seed = secrets.randbits(63) if seed is None else seed
        self.number = 0  # in order of arrival at the model
        self.ticket = -1  # in the engine that last held it
        self.arrived_at = self.waiting_since = 0.0
        self.first_token_at: float | None = None
        self.stage: Literal["new", "submitted", "interrupted"] = "new"
        self.suspected_at: int | None = None  # the replica at whose fault it was present
        self.strikes = 0  # faults that it was present at
        self.kills = 0  # outside kills that it has lived through

        self.generation: ReplicaSpec | None = None
        self.accepted: Accepted | None = None
        self.prompt_logprobs: list[Logprob] | None = None
        self._scores: list[Logprob] = []
        self.deltas: list[Delta] = []
        self.tokens: list[list[int]] = [[] for _ in range(choices)]
        self.open_choices = set(range(choices))
        self.answer: Answered | None = None
        self.relayed: list[Relayed] = []
        self.error: RequestError | None = None
        self._on_change = on_change

    @property
    def ended(self) -> bool:
        return self.error is not None or not self.open_choices

    @property
    def prompt_tokens(self) -> int | None:
        """None until an engine has read the request."""
        news = self.relayed[-1] if self.relayed else self.answer or self.accepted
        return news.prompt_tokens if news else None

    @property
    def generated_tokens(self) -> int:
        return sum(map(len, self.tokens)) + sum(part.tokens for part in self.relayed)

    @cached_property
    def fingerprint(self) -> bytes:
        return sha256(orjson.dumps(self.request)).digest()

    @cached_property
    def marks(self) -> list[int]:
        return prefix_marks(self.request)

    def deltas_by_choice(self) -> list[list[Delta]]:
        choices: list[list[Delta]] = [[] for _ in self.tokens]
        for delta in self.deltas:
            choices[delta.choice].append(delta)
        return choices

    def can_run_on(self, generation: ReplicaSpec) -> bool:
        """False if it began on one that answers otherwise, or is for the other kind of engine."""
        if self.deltas and self.generation:
            return self.generation.answers_like(generation)
        return generation.is_command == isinstance(self.request, Forward)

    def bind(self, generation: ReplicaSpec) -> bool:
        """Gives the request to a generation, if it can run on that."""
        if not self.can_run_on(generation):
            return False
        if not self.deltas:
            if self.generation and not self.generation.answers_like(generation):
                self.accepted = self.prompt_logprobs = None
            self.generation = generation
        return True

    def interrupt(self) -> None:
        """Its engine has ended. Another server's answer cannot be taken up where it broke off."""
        self.stage = "interrupted"
        if self.relayed:
            self.fail(unavailable("The model's server ended during this answer. Send it again."))

    def submission(self, ticket: int) -> Submit:
        self._scores = []
        return Submit(
            ticket,
            self.request,
            self.seed,
            self.accepted.prompt_ids if self.accepted else None,
            [(choice, list(self.tokens[choice])) for choice in sorted(self.open_choices)],
            scored=self.prompt_logprobs is not None,
            request_id=self.request_id,
        )

    def accept(self, accepted: Accepted) -> None:
        self.accepted = accepted
        self._on_change()

    def score(self, part: Scored) -> None:
        self._scores += part.prompt_logprobs
        if part.is_last:
            self.prompt_logprobs, self._scores = self._scores, []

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

    def relay(self, part: Relayed) -> None:
        if self.error is None:
            self.relayed.append(part)
        if part.finish_reason:
            self.open_choices.clear()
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
