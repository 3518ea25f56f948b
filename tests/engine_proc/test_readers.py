"""Reasoning and tool calls come apart in the same way however the text is cut into tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_proc.protocol import Conversation
from engine_proc.text.chat import ChatFormat
from engine_proc.text.pieces import finish
from engine_proc.text.readers import MarkupReader
from engine_proc.text.vocabulary import Vocabulary
from tests.support.models import byte_tokenizer

CALL = '{"name": "f", "arguments": {"x": "é}"}}'
F = [("f", {"x": "é}"})]
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}},
}


def read(reader, text, cuts):
    ends = sorted({cut % (len(text) + 1) for cut in cuts} | {len(text)})
    pieces = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    readings = [reader.feed(piece, last=i + 1 == len(pieces)) for i, piece in enumerate(pieces)]
    return (
        "".join(reading.text for reading in readings),
        "".join(reading.reasoning for reading in readings),
        [(c.name, json.loads(c.arguments)) for reading in readings for c in reading.calls],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain <b> text <", (" plain <b> text <", "", [])),
        ("<think>\nhm\n</think>\n\nYes", ("Yes", "hm", [])),
        ("<think>cut off </thi", ("", "cut off </thi", [])),
        ("Use <think> tags", ("Use <think> tags", "", [])),
        (f"One moment.\n<tool_call>\n{CALL}\n</tool_call>", ("One moment.", "", F)),
        (f"<think>hm</think><tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", ("", "hm", F + F)),
        (CALL.replace("arguments", "parameters") + "; " + CALL, ("", "", F + F)),
        ('{"name": "Ada"}', ('{"name": "Ada"}', "", [])),
        ("<tool_call>{broken</tool_call> on", ("<tool_call>{broken</tool_call> on", "", [])),
        ('<tool_call>{"name": "f", "argu', ('<tool_call>{"name": "f", "argu', "", [])),
    ],
)
@given(cuts=st.lists(st.integers(0, 200), max_size=30))
def test_markup_is_split_the_same_way_wherever_the_text_is_cut(text, expected, cuts):
    assert read(MarkupReader(["f"], thinking=False), text, cuts) == expected


def reader_after(prompt, response_template=None):
    vocabulary = Vocabulary(byte_tokenizer())
    vocabulary.tokenizer.response_template = response_template
    conversation = Conversation([], tools=[TOOL], callable_tools=["f"])
    return ChatFormat(vocabulary).readers(conversation, vocabulary.encode(prompt), guided=False)()


def test_reasoning_is_recognized_when_the_template_opens_the_think_tag():
    assert read(reader_after("assistant: <think>\n"), "hm</think>Yes", [4]) == ("Yes", "hm", [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '[why]hm[/why]Yes[do]{"name": "f", "arguments": {"x": "7"}}[/do]',
            ("Yes", "hm", [("f", {"x": 7})]),
        ),
        ("Yes[do]{broken", ("Yes{broken", "", [])),
    ],
)
def test_a_tokenizers_own_response_template_is_followed(text, expected):
    call = {"type": "function", "function": "{content}"}
    fields = {
        "thinking": {"open": "[why]", "close": "[/why]", "content": "text"},
        "tool_calls": {
            "open": "[do]",
            "close": "[/do]",
            "repeats": True,
            "content": "json",
            "transform": call,
        },
        "content": {"content": "text"},
    }
    for cuts in ([], range(len(text))):
        reader = reader_after("assistant:", {"start_anchor": "assistant:", "fields": fields})
        assert read(reader, text, cuts) == expected


def test_tools_reach_a_model_whose_template_leaves_them_out():
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(CALL)}]},
        {"role": "tool", "content": "42"},
    ]
    text = finish(
        ChatFormat(Vocabulary(byte_tokenizer())).render(Conversation(messages, tools=[TOOL]))
    )
    assert json.dumps(TOOL["function"]) in text
    assert f"assistant: <tool_call>\n{CALL}\n</tool_call>\nuser: <tool_response>\n42" in text
