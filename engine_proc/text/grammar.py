"""Constrains a reply to a JSON Schema, or to a call of a tool."""

import json
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer, hf

from engine_proc.protocol import Conversation, Generate, RequestError

# With free whitespace, a small model can write blank lines until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS = {"x-guidance": {**_LAYOUT, "coerce_one_of": True}}


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos = eos

    @cached_property
    def _tokens(self) -> LLTokenizer:
        """Built at the first use, because that takes about a second."""
        return hf.from_tokenizer(self._tokenizer, self._vocab_size, sorted(self._eos) or None)

    def matcher(self, request: Generate) -> LLMatcher | None:
        """None if the reply is free. Raises `RequestError`."""
        chat = request.prompt if isinstance(request.prompt, Conversation) else Conversation([])
        if request.json_schema is None and not chat.must_call:
            return None
        forms = [] if chat.must_call else [("", request.json_schema or {}, "")]
        for tool in (tool["function"] for tool in chat.tools):
            if tool["name"] in chat.callable_tools:
                arguments = {"type": "object", **tool.get("parameters", {})}
                if not {"allOf", "anyOf", "oneOf", "$ref"} & set(arguments):
                    arguments.setdefault("additionalProperties", False)
                forms.append(
                    (f'{{"name": {json.dumps(tool["name"])}, "arguments": ', arguments, "}")
                )
        matcher = LLMatcher(self._tokens, _lark(forms), log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:300]
            param = "tools" if chat.must_call else "response_format"
            raise RequestError(f"The schema in {param} cannot be used: {cause}", param=param)
        return matcher


def _lark(forms: list[tuple[str, dict[str, Any], str]]) -> str:
    """Any one of the forms: a text, then JSON of a schema, then a text."""
    choices, rules = [], []
    for index, (before, schema, after) in enumerate(forms):
        around = [json.dumps(text) if text else "" for text in (before, after)]
        choices.append(f"{around[0]} value{index} {around[1]}")
        rules.append(f"value{index}: %json {json.dumps(schema | _OPTIONS)}")
    return "\n".join([f"start: {' | '.join(choices)}", *rules])
