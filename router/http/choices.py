"""One choice of an answer in OpenAI's two forms, whole or as the chunks of a stream."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from engine_proc.protocol import Candidate, Delta, Logprob
from router.policy.record import RequestRecord
from router.schemas.results import Choice

_FEW_TOKENS = 16

T = TypeVar("T")


class ChatChoice:
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, entry: RequestRecord, index: int, wants_logprobs: bool) -> None:
        self._id = entry.id
        self._index = index
        self._wants_logprobs = wants_logprobs
        self._begun = False
        self._calls = itertools.count()

    def render(self, deltas: Sequence[Delta], *, streamed: bool) -> dict[str, Any]:
        """Returns what the choice's next `deltas` add to the answer."""
        part = Choice.of(self._id, deltas)
        message: dict[str, Any] = {} if self._begun else {"role": "assistant"}
        self._begun = True
        message["content"] = part.text or (None if part.tool_calls else "")
        if part.reasoning:  # some clients read one name, and some the other
            message["reasoning"] = message["reasoning_content"] = part.reasoning
        for call in part.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            place = {"index": next(self._calls)} if streamed else {}
            fields = {**place, "id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(fields)
        return {
            "index": self._index,
            "delta" if streamed else "message": message,
            "logprobs": _chat_logprobs(part.logprobs) if self._wants_logprobs else None,
            "finish_reason": part.finish_reason,
        }


class TextChoice:
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, entry: RequestRecord, index: int, wants_logprobs: bool) -> None:
        self._entry = entry
        self._wants_logprobs = wants_logprobs
        self._index = index
        self._begun = False
        self._offset = 0

    def render(self, deltas: Sequence[Delta], *, streamed: bool) -> dict[str, Any]:
        entry, part = self._entry, Choice.of(self._entry.id, deltas)
        text, logprobs = part.text, part.logprobs
        if not self._begun and entry.accepted:
            text = entry.accepted.prompt_text + text
            logprobs = (entry.prompt_logprobs or []) + logprobs
        self._begun = True
        return {
            "index": self._index,
            "text": text,
            "logprobs": self._text_logprobs(logprobs) if self._wants_logprobs else None,
            "finish_reason": part.finish_reason,
        }

    def _text_logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]:
        lengths = (len(logprob.chosen.text) for logprob in logprobs)
        *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
        tops = (
            None
            if logprob.chosen.logprob is None
            else {each.text: each.logprob for each in (*logprob.top, logprob.chosen)}
            for logprob in logprobs
        )
        columns: dict[str, Iterator[Any]] = {
            "tokens": (logprob.chosen.text for logprob in logprobs),
            "token_logprobs": (logprob.chosen.logprob for logprob in logprobs),
            "top_logprobs": tops,
        }
        lists = {name: _on_demand(column, len(logprobs)) for name, column in columns.items()}
        return lists | {"text_offset": offsets}


def _chat_logprobs(logprobs: list[Logprob]) -> dict[str, Any]:
    def fields(candidate: Candidate) -> dict[str, Any]:
        return {"token": candidate.text, "logprob": candidate.logprob, "bytes": candidate.utf8}

    content = (
        fields(logprob.chosen) | {"top_logprobs": [fields(each) for each in logprob.top]}
        for logprob in logprobs
    )
    return {"content": _on_demand(content, len(logprobs))}


def _on_demand(items: Iterator[T], count: int) -> Iterable[T]:
    """Leaves a long list to be made while it is written. A short one is faster to make now."""
    return items if count > _FEW_TOKENS else list(items)
