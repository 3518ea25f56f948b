"""Valid bodies of every route, damaged at random, get an answer or a 400 and restart nothing."""

import copy
import json
import random

import pytest

from tests.support.models import EMBEDDER, RERANKER

ROUNDS = 200
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
SAMPLING = {
    "model": "m",
    "max_tokens": 2,
    "min_tokens": 1,
    "n": 2,
    "seed": 1,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 1,
    "logit_bias": {"7": 1},
    "stop": ["x"],
    "stop_token_ids": [3],
    "stream": False,
    "stream_options": {"include_usage": True},
}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "n"},
    {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "b"},
]
CHAT = SAMPLING | {
    "messages": MESSAGES,
    "logprobs": True,
    "top_logprobs": 2,
    "reasoning_effort": "low",
    "chat_template_kwargs": {"a": 1},
    "continue_final_message": False,
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "required",
    "prompt_logprobs": 1,
    "truncate_prompt_tokens": 500,
    "truncation_side": "left",
    "thinking_token_budget": 1,
    "cache_salt": "s",
    "priority": 1,
    "structured_outputs": {"choice": ["a"]},
}
ANTHROPIC = {
    "model": "m",
    "max_tokens": 2,
    "stream": False,
    "stop_sequences": ["x"],
    "top_k": 3,
    "system": [{"type": "text", "text": "s"}],
    "thinking": {"type": "enabled"},
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "messages": [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "b"}]},
        {
            "role": "user",
            "content": [
                {
                    "type": "document",
                    "source": {"type": "content", "content": [{"type": "text", "text": "t"}]},
                },
                {
                    "type": "tool_addition",
                    "tool": {"definition": {"name": "g", "input_schema": {}}},
                },
                {"type": "web_search_tool_result", "content": [{"title": "t"}]},
            ],
        },
    ],
}
BODIES = {
    "/v1/completions": SAMPLING
    | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 2}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "/v1/chat/completions": CHAT,
    "/v1/messages": ANTHROPIC,
    "/v1/messages/count_tokens": ANTHROPIC,
    "/v1/responses": {
        "model": "m",
        "max_output_tokens": 2,
        "instructions": "s",
        "stream": False,
        "metadata": {"a": "b"},
        "reasoning": {"effort": "low"},
        "tools": [
            {"type": "function", **FUNCTION},
            {
                "type": "namespace",
                "name": "n",
                "tools": [
                    {
                        "type": "custom",
                        "name": "c",
                        "format": {"syntax": "regex", "definition": "a"},
                    }
                ],
            },
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "f"}]},
        "truncation": "auto",
        "chat_template_kwargs": {"a": 1},
        "text": {"format": {"type": "text"}},
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "r"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {
                "type": "custom_tool_call",
                "call_id": "d",
                "name": "c",
                "namespace": "n",
                "input": "i",
            },
            {"type": "function_call_output", "call_id": "c", "output": "b"},
        ],
    },
    "/v1/embeddings": {"model": "embed", "input": ["a", "b"], "dimensions": 384, "truncate": True},
    "/v1/rerank": {"model": "rerank", "query": "q", "documents": ["a", {"text": "b"}], "top_n": 1},
    "/detokenize": {"model": "m", "tokens": [1, 2]},
    "/tokenize": {"model": "m", "prompt": "a", "add_special_tokens": True},
}
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 257, 258, 2**31, 2**63, 2**64, -(2**63), 10**400),
    *(0.5, 1e-45, 1e308, -1e308, float("nan"), "", " ", "\0", "\ud800", "🙂", "<eos>", "{{ x }}"),
    *(
        "x" * 3000,
        "text",
        "assistant",
        "m",
        "embed",
        "rerank",
        [],
        {},
        [[]],
        [None],
        [""],
        {"": {}},
    ),
    *(json.loads("[" * depth + "]" * depth) for depth in (55, 300)),
    *("[" * 60 + "]" * 60, '"\\ud800"', "1e999", {"$ref": "#"}),
    {"type": "image_url", "image_url": "data:;base64,%"},
]


@pytest.fixture(scope="module")
def server(server, tiny):
    server.use(m={"model": tiny, "max_model_len": 1024}, embed=EMBEDDER, rerank=RERANKER)
    return server


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def damaged(body, chance):
    body = json.loads(json.dumps(body))
    for parent, key in chance.sample(list(places(body)), chance.choice([1, 1, 2])):
        parent[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return body


def send(server, path, body):
    connection = server.connect()
    connection.request("POST", path, json.dumps(body))
    with connection.getresponse() as response:
        result = response.status, response.read()
    connection.close()
    return result


@pytest.mark.parametrize("path", BODIES)
def test_no_damaged_body_gives_a_500_or_a_restart(server, path):
    assert send(server, path, BODIES[path])[0] == 200
    chance = random.Random(path)
    for _ in range(ROUNDS):
        body = damaged(BODIES[path], chance)
        status, answer = send(server, path, body)
        assert status in (200, 400, 404), (json.dumps(body), answer)
        assert b'"server_error"' not in answer, (json.dumps(body), answer)
    assert [model["restarts"] for model in server.get("/admin/models").json["models"]] == [0] * 3
