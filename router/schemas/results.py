"""Answers as plain objects, put together from what the engine sent."""

import struct
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from engine_proc.protocol import Answered, Delta, Logprob
from router.schemas.pacing import for_each


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Choice:
    """A whole choice, or in a stream the part of it that is new."""

    index: int
    text: str
    reasoning: str
    tool_calls: list[Call]
    logprobs: list[Logprob]
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None until the last part

    @staticmethod
    def of(request_id: str, deltas: Sequence[Delta]) -> "Choice":
        """Joins consecutive deltas of one choice."""
        return Choice(
            deltas[0].choice,
            "".join(delta.text for delta in deltas),
            "".join(delta.reasoning for delta in deltas),
            [call for delta in deltas if delta.calls for call in _calls(request_id, delta)],
            [delta.logprob for delta in deltas if delta.logprob],
            deltas[-1].finish_reason,
        )


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    completion_tokens: int


@dataclass(frozen=True)
class Completion:
    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text


@dataclass(frozen=True)
class Ranked:
    index: int  # among the documents
    score: float


async def by_choice(prompts: Sequence[Sequence[Delta]], choices: int) -> list[list[Delta]]:
    """Sorts each prompt's deltas into its `choices` lists, and returns all the lists in order."""
    lists: list[list[Delta]] = [[] for _ in range(len(prompts) * choices)]
    placed = (
        (lists[index * choices + delta.choice], delta)
        for index, deltas in enumerate(prompts)
        for delta in deltas
    )
    await for_each(placed, lambda pair: pair[0].append(pair[1]))
    return lists


def is_worth_sending(delta: Delta) -> bool:
    """False for a token whose text is held back, unless it is the first."""
    news = delta.text or delta.reasoning or delta.calls or delta.logprob or delta.finish_reason
    return bool(news or not delta.index)


def floats(vector: str) -> list[float]:
    data = b64decode(vector)
    return list(struct.unpack(f"<{len(data) // 4}f", data))


def ranking(answer: Answered) -> list[Ranked]:
    """Returns the documents' scores, best first."""
    scored = (Ranked(index, floats(vector)[0]) for index, vector in enumerate(answer.vectors))
    return sorted(scored, key=lambda ranked: -ranked.score)


def _calls(request_id: str, delta: Delta) -> list[Call]:
    stem = sha256(f"{request_id} {delta.choice} {delta.index}".encode()).hexdigest()[:22]
    return [
        Call(f"call_{stem}{i}", call.name, call.arguments) for i, call in enumerate(delta.calls)
    ]
