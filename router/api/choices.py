"""One choice of an answer in OpenAI's two forms, whole or as the chunks of a stream."""

from collections.abc import Sequence
from typing import Any

from engine_proc.protocol import Candidate, Delta, Logprob
from router.supervision.journal import Entry


class ChatChoice:
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, entry: Entry, index: int) -> None:
        self._index = index
        self._has_logprobs = entry.request.sampling.logprobs is not None
        self._begun = False

    def render(self, deltas: Sequence[Delta], *, streamed: bool) -> dict[str, Any]:
        """The part that `deltas`, the next ones of this choice, add."""
        message = {} if self._begun else {"role": "assistant"}
        self._begun = True
        message["content"] = "".join(delta.text for delta in deltas)
        return {
            "index": self._index,
            "delta" if streamed else "message": message,
            "logprobs": _chat_logprobs(_logprobs(deltas)) if self._has_logprobs else None,
            "finish_reason": deltas[-1].finish_reason,
        }


class TextChoice:
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, entry: Entry, index: int) -> None:
        self._entry = entry
        self._index = index
        self._begun = False
        self._offset = 0

    def render(self, deltas: Sequence[Delta], *, streamed: bool) -> dict[str, Any]:
        entry = self._entry
        text, logprobs = "".join(delta.text for delta in deltas), _logprobs(deltas)
        if not self._begun and entry.accepted:
            text = entry.accepted.prompt_text + text
            logprobs = (entry.prompt_logprobs or []) + logprobs
        self._begun = True
        wanted = entry.request.sampling.logprobs is not None
        return {
            "index": self._index,
            "text": text,
            "logprobs": self._text_logprobs(logprobs) if wanted else None,
            "finish_reason": deltas[-1].finish_reason,
        }

    def _text_logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]:
        offsets = []
        for logprob in logprobs:
            offsets.append(self._offset)
            self._offset += len(logprob.chosen.text)
        return {
            "tokens": [logprob.chosen.text for logprob in logprobs],
            "token_logprobs": [logprob.chosen.logprob for logprob in logprobs],
            "top_logprobs": [
                None
                if logprob.chosen.logprob is None
                else {each.text: each.logprob for each in (*logprob.top, logprob.chosen)}
                for logprob in logprobs
            ],
            "text_offset": offsets,
        }


def _logprobs(deltas: Sequence[Delta]) -> list[Logprob]:
    return [delta.logprob for delta in deltas if delta.logprob]


def _chat_logprobs(logprobs: list[Logprob]) -> dict[str, Any]:
    def fields(candidate: Candidate) -> dict[str, Any]:
        return {"token": candidate.text, "logprob": candidate.logprob, "bytes": candidate.utf8}

    return {
        "content": [
            fields(logprob.chosen) | {"top_logprobs": [fields(each) for each in logprob.top]}
            for logprob in logprobs
        ]
    }
