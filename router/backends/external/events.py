"""Parses another server's answers, and rewrites them for the client. This does no I/O."""

from contextlib import suppress
from typing import Any

import orjson

from engine_proc.protocol import Relayed, RequestError

_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_FINISH_REASONS = ("stop", "length", "tool_calls")  # these become metric labels


class ResponseRewriter:
    """Rewrites one answer so that it has the model's name as the client gave it.

    Methods raise `ValueError` for what is not of the protocol, and `RequestError` for an error.
    """

    def __init__(self, ticket: int, model: object) -> None:
        self._ticket = ticket
        self._model = model
        self._name = b""
        self._data: list[bytes] = []
        self._finish_reason: str | None = None
        self._tokens = self._prompt_tokens = 0

    def whole(self, body: bytes) -> Relayed:
        data, tokens = self._read(body)
        reason = self._finish_reason or "stop"
        return Relayed(self._ticket, data.decode(), False, tokens, self._prompt_tokens, reason)

    def feed(self, line: bytes) -> Relayed | None:
        """Takes a line of a stream. Only whole events come out, so a cut leaves no half of one."""
        if not line.endswith(b"\n") and b"[DONE]" not in line:
            raise ValueError("the stream stops inside an event")
        field, _, value = line.strip().partition(b":")
        if value.strip() == b"[DONE]":
            self._finish_reason = self._finish_reason or "stop"
        elif field == b"data":
            self._data.append(value)
        elif field == b"event":
            self._name = b"event: %b\n" % value.strip()
        elif not line.strip() and self._data:
            data, tokens = self._read(b"\n".join(self._data))
            event, self._name, self._data = b"%bdata: %b\n\n" % (self._name, data), b"", []
            return Relayed(self._ticket, event.decode(), True, tokens, self._prompt_tokens)
        return None

    def end(self) -> Relayed:
        if self._finish_reason is None:
            raise ValueError("the stream stops before its last event")
        return Relayed(self._ticket, "", True, 0, self._prompt_tokens, self._finish_reason)

    def _read(self, data: bytes) -> tuple[bytes, int]:
        """Returns the JSON to send on, and the number of tokens that it adds."""
        fields = orjson.loads(data)
        if not isinstance(fields, dict):
            return data, 0
        if fields.get("error") or fields.get("type") == "error":
            raise error_of(data, 502)
        before = self._tokens
        with suppress(AttributeError, TypeError):  # the counts are only for metrics
            self._note(fields)
        return orjson.dumps(fields), self._tokens - before

    def _note(self, fields: dict[str, Any]) -> None:
        inner = fields.get("message") or fields.get("response") or fields
        if "model" in inner:
            inner["model"] = self._model
        if fields.get("type") in _LAST_EVENTS:
            self._finish_reason = "stop"
        self._tokens += fields.get("type", "").endswith("delta")
        for choice in fields.get("choices") or ():
            if reason := choice.get("finish_reason"):
                self._finish_reason = reason if reason in _FINISH_REASONS else "stop"
            news = choice.get("delta") or {"text": choice.get("text")}
            self._tokens += any(value for key, value in news.items() if key != "role")
        usage = inner.get("usage") or {}
        prompt = usage.get("prompt_tokens") or usage.get("input_tokens") or 0
        answer = usage.get("completion_tokens") or usage.get("output_tokens") or 0
        self._prompt_tokens = max(self._prompt_tokens, prompt)
        self._tokens = max(self._tokens, answer)


def error_of(body: bytes, status: int) -> RequestError:
    """Puts the server's error in OpenAI's terms, whatever form it had."""
    fields: Any = body.decode(errors="replace")
    with suppress(orjson.JSONDecodeError):
        fields = orjson.loads(body)
    if isinstance(fields, dict):
        fields = fields.get("error") or fields.get("detail") or fields
    if not isinstance(fields, dict):
        fields = {"message": fields}
    code, param = (
        v if isinstance(v := fields.get(key), str) else None for key in ("code", "param")
    )
    message = str(fields.get("message") or f"The model's server answered with status {status}.")
    status = status if 400 <= status < 600 else 502
    return RequestError(message[:2000], status=status, code=code, param=param)
