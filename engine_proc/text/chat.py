"""Renders a conversation with the model's chat template, and picks the parser for its reply."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from engine_proc.protocol import Conversation, RequestError
from engine_proc.text.pieces import InPieces
from engine_proc.text.readers import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    MarkupReader,
    Reader,
    TemplateReader,
)
from engine_proc.text.rendering import render_in_time
from engine_proc.text.vocabulary import Vocabulary

_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nTo call one, reply with\n"
    f'{CALL}\n{{{{"name": <its name>, "arguments": <a JSON object>}}}}\n{END_CALL}'
)


class ChatFormat:
    def __init__(self, vocabulary: Vocabulary, parts_template: Any = None) -> None:
        """A vision model's `parts_template` takes each content as a list of parts."""
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._takes_parts = bool(parts_template)
        self._template = tokenizer.chat_template = parts_template or tokenizer.chat_template
        self._response_template = getattr(tokenizer, "response_template", None)
        markers = (
            str(self._response_template).replace("\\", "") + THINK + END_THINK + CALL + END_CALL
        )
        self._hidden = {
            id
            for id, token in tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in markers
        }

    def render(self, conversation: Conversation) -> InPieces[str]:
        """Returns the prompt's text. Raises `RequestError`."""
        if not self._template:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or set chat_template.",
                param="messages",
            )
        messages, tools = conversation.messages, conversation.tools
        if not re.search(r"\{[{%][^}]*\btool(s|_calls)\b", str(self._template)):
            messages = _spell_out_tools(messages, tools)
        if self._takes_parts:
            messages = [message | {"content": _parts(message["content"])} for message in messages]
        render = partial(
            self._tokenizer.apply_chat_template,
            messages,
            tools=tools or None,
            tokenize=False,
            **{"add_generation_prompt": True, **conversation.template_options},
        )
        return (yield from render_in_time(render))

    def decode(self, ids: list[int]) -> str:
        """Skips special tokens, except the markers that a reader looks for."""
        shown = [token for token in ids if token not in self._hidden]
        return self._vocabulary.decode(shown, skip_special_tokens=False)

    def readers(
        self, conversation: Conversation, prompt: list[int], *, guided: bool
    ) -> Callable[[], Reader]:
        """Returns a function that makes a reader for one choice.

        A `guided` reply follows a grammar, so it is JSON whatever the model's own markup.
        """
        names = conversation.callable_tools
        if guided:
            return partial(MarkupReader, names, thinking=False)
        prefix = self._vocabulary.decode(prompt, skip_special_tokens=False)
        if self._response_template:
            parser = partial(self._tokenizer.get_response_parser, tools=conversation.tools or None)
            return lambda: TemplateReader(parser(prefix=prefix))
        return partial(MarkupReader, names, thinking=prefix.rstrip().endswith(THINK))


def _parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _spell_out_tools(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Writes tools and calls into the messages, for a template that would leave them out."""
    spelt = []
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            written = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            content = (content + "".join(f"\n{CALL}\n{c}\n{END_CALL}" for c in written)).lstrip()
        if role == "tool" and isinstance(content, str):
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        spelt.append(message | {"role": role, "content": content})
    if not tools:
        return spelt
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _TOOL_INSTRUCTIONS.format(tools=listing)
    if spelt[0]["role"] == "system":
        instructions = f"{spelt.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *spelt]
