"""Reading another server's JSON and events."""

import json

import pytest

from router import Call, RequestError
from router.backends.external.events import ResponseRewriter, error_of
from router.schemas.relayed import ChoiceReader


def retold(*events):
    rewriter = ResponseRewriter(0, "ours")
    lines = "".join(f": ping\n\ndata: {json.dumps(event)}\n\n" for event in events).encode()
    return rewriter, [p for line in lines.splitlines(True) if (p := rewriter.feed(line))]


def chunk(finish_reason=None, **delta):
    return {"model": "x", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def test_a_stream_is_whole_only_with_an_ending_and_counts_its_tokens():
    rewriter, parts = retold(chunk(role="assistant"), chunk(content="a"), chunk(content="b"))
    assert [part.tokens for part in parts] == [0, 1, 1]
    with pytest.raises(ValueError, match="before its last event"):
        rewriter.end()
    usage = {"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 3}}
    rewriter, parts = retold(chunk(content="ab"), chunk("made up by a client"), usage)
    last = rewriter.end()
    assert (sum(p.tokens for p in parts), last.prompt_tokens, last.finish_reason) == (3, 4, "stop")


def test_an_error_event_is_raised_and_an_odd_event_is_passed_on():
    with pytest.raises(RequestError, match="dead"):
        retold({"error": {"message": "dead", "code": 500}})
    _, parts = retold({"choices": "odd", "message": 7}, [1])
    assert [json.loads(part.data[6:]) for part in parts] == [{"choices": "odd", "message": 7}, [1]]


@pytest.mark.parametrize(
    "body", [b"why", b'{"error": "why"}', b'{"detail": "why"}', b'{"message": "why", "code": 4}']
)
def test_any_form_of_error_keeps_its_message(body):
    error = error_of(body, 422)
    assert (error.message, error.status, error.code) == ("why", 422, None)


def test_python_gets_a_streamed_tool_call_whole_and_logprobs_in_both_forms():
    pieces = [
        {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a"'}},
        {"index": 0, "function": {"arguments": ": 1}"}},
    ]
    _, parts = retold(*(chunk(tool_calls=[piece]) for piece in pieces), chunk("tool_calls"))
    reader = ChoiceReader()
    calls = [choice.tool_calls for part in parts for choice in reader.read(part)]
    assert calls == [[], [], [Call("c", "f", '{"a": 1}')]]

    top = {"token": "a", "logprob": -1.0, "bytes": [97]}
    chat = {"content": [top | {"top_logprobs": [top]}]}
    text = {"tokens": ["a"], "token_logprobs": [-1.0], "top_logprobs": [{"a": -1.0}]}
    _, (part,) = retold({"choices": [{"logprobs": chat}, {"logprobs": text}]})
    one, other = (choice.logprobs for choice in reader.read(part))
    assert (one, one[0].top[0].logprob) == (other, -1.0)
