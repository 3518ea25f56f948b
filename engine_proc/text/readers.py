"""Separates a chat model's text into its answer, its reasoning and its tool calls."""

from collections.abc import Collection
from dataclasses import dataclass, field
from json import JSONDecoder
from typing import Any, Protocol

import orjson

from engine_proc.protocol import ToolCall
from engine_proc.text.stream import split_at

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"


@dataclass(slots=True)
class Reading:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Reader(Protocol):
    def feed(self, text: str, *, last: bool) -> Reading:
        """Returns what can be classified so far. After the `last` text, nothing is held back."""


class MarkupReader:
    """Reads `<think>`, Hermes's `<tool_call>` and Llama 3's bare JSON calls.

    Whatever looks like a call but is none comes out as text.
    """

    def __init__(self, tools: Collection[str], *, thinking: bool) -> None:
        self._tools = tools
        self._state = self._before_thought if thinking else self._start
        self._held = ""
        self._last = False

    def feed(self, text: str, *, last: bool) -> Reading:
        self._held, self._last, reading = self._held + text, last, Reading()
        while self._state(reading):
            pass
        return reading

    # Each state takes what it can from `_held`, and returns whether the state has changed.

    def _start(self, reading: Reading) -> bool:
        head = self._held.lstrip()
        if head.startswith(THINK):
            self._held, self._state = head.removeprefix(THINK), self._before_thought
        elif THINK.startswith(head) and not self._last:
            return False
        elif self._tools and head.startswith("{"):
            self._state = self._bare_json
        else:
            self._state = self._answer
        return True

    def _before_thought(self, reading: Reading) -> bool:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._thought
        return bool(self._held)

    def _thought(self, reading: Reading) -> bool:
        text, marker, self._held = split_at(self._held, [f"\n{END_THINK}", END_THINK], self._last)
        reading.reasoning += text
        if marker:
            self._state = self._gap
        return bool(marker)

    def _gap(self, reading: Reading) -> bool:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._start
        return bool(self._held)

    def _answer(self, reading: Reading) -> bool:
        markers = [f"\n{CALL}", CALL] if self._tools else []
        text, marker, self._held = split_at(self._held, markers, self._last)
        reading.text += text
        if marker:
            self._state = self._call
        return bool(marker)

    def _call(self, reading: Reading) -> bool:
        body, marker, rest = self._held.partition(END_CALL)
        if not marker and not self._last:
            return False
        if calls := self._parse(body):
            reading.calls += calls
        else:
            reading.text += CALL + body + marker
        self._held, self._state = rest, self._gap if calls else self._answer
        return True

    def _bare_json(self, reading: Reading) -> bool:
        if not self._last:
            return False
        if calls := self._parse(self._held):
            reading.calls += calls
            self._held = ""
        self._state = self._answer
        return True

    def _parse(self, text: str) -> list[ToolCall]:
        """Returns the calls in `text`, or none if it holds anything else."""
        calls = []
        while text := text.lstrip(" \t\r\n;"):
            try:
                value, end = JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                return []
            if (call := as_call(value)) is None or call.name not in self._tools:
                return []
            calls.append(call)
            text = text[end:]
        return calls


class TemplateReader:
    """Reads by the tokenizer's own `response_template`, through transformers' parser."""

    def __init__(self, parser: Any) -> None:
        self._parser = parser
        self._unparsed = ""  # the text of a structured region that is still open

    def feed(self, text: str, *, last: bool) -> Reading:
        reading = Reading()
        if self._parser is None:
            return Reading(text)
        try:
            self._read(self._parser.feed(text), reading)
            text = ""
            if last:
                self._read(self._parser.finalize()[1], reading)
        except Exception:  # the model broke its own form: the rest is plain text
            reading.text += self._unparsed + text
            self._parser = None
        return reading

    def _read(self, events: list[dict[str, Any]], reading: Reading) -> None:
        for event in events:
            if event["type"] == "region_chunk" and event["field"] == "tool_calls":
                self._unparsed += event["text"]
            elif event["type"] == "region_chunk" and event["field"] == "content":
                reading.text += event["text"]
            elif event["type"] == "region_chunk":
                reading.reasoning += event["text"]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                calls = [call for value in values if (call := as_call(value))]
                reading.calls += calls
                reading.text += "" if calls else self._unparsed
                self._unparsed = ""


def as_call(value: Any) -> ToolCall | None:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    try:
        arguments = orjson.loads(arguments) if isinstance(arguments, str) else arguments
        name, encoded = value["name"].encode().decode(), orjson.dumps(arguments).decode()
    except (ValueError, TypeError):  # not JSON, or half of a surrogate pair
        return None
    return ToolCall(name, encoded) if isinstance(arguments, dict) else None
