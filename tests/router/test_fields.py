"""The keys `sampling` and `truncate`, vLLM's request fields, and logprobs that match their text."""

import math

import pytest
import torch
import transformers

from router import ConfigError
from router.config.load import load_config
from tests.support.models import EMBEDDER, make_reciter
from tests.support.server import Stream

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Hi"}]
CONTEXT = 256


@pytest.fixture(scope="module")
def server(server, tiny, tmp_path_factory):
    # The tokens of "é" are its two bytes, and <poison> is a special token.
    folder = make_reciter(
        tmp_path_factory.mktemp("reciter"), ["ab", "<poison>", b"\xc3", b"\xa9", "cd", "ef"]
    )
    server.use(
        m={"model": tiny, "max_model_len": CONTEXT},
        reciter={"model": folder},
        embed={"model": EMBEDDER},
    )
    return server


@pytest.fixture
def configure(server):
    """Changes a model's keys for one test, which must not restart it."""
    before, pid = server.models, server.pid("m")
    yield lambda name, **keys: server.apply(before | {name: before[name] | keys})
    assert (server.apply(before).status, server.pid("m")) == (200, pid)


def chat(server, messages=ASK, **fields):
    return server.post(CHAT, {"model": "m", "messages": messages, "ignore_eos": True} | fields)


def prompt_of(server, messages, **fields):
    """Returns the text that the model was given."""
    scores = chat(server, messages, prompt_logprobs=0, **fields).json["prompt_logprobs"]
    return "".join(each["decoded_token"] for place in scores[1:] for each in place.values())


def test_sampling_sets_defaults_that_a_request_overrides(server, configure):
    def answer(**fields):
        return chat(server, **fields).json["choices"][0]["message"]["content"]

    plain = {"temperature": 0, "max_tokens": 30}
    greedy, penalized = answer(**plain), answer(presence_penalty=2, **plain)
    assert greedy != penalized
    configure("m", sampling=plain | {"presence_penalty": 2})
    assert (answer(), answer(presence_penalty=0)) == (penalized, greedy)
    assert chat(server, max_tokens=3).json["usage"]["completion_tokens"] == 3
    configure("m", sampling={"max_tokens": 9999})
    assert chat(server).json["usage"]["total_tokens"] == CONTEXT


def test_a_models_sampling_is_merged_over_the_defaults_and_a_misplaced_key_is_explained(tmp_path):
    path = tmp_path / "models.yaml"
    start = "defaults: {sampling: {top_p: 0.5, seed: 1}}\nmodels:\n  m:\n    model: a/b\n    "
    path.write_text(start + "sampling: {seed: 2, stop: END}")
    merged = load_config(path)[0].models["m"].sampling
    assert (merged.top_p, merged.seed, merged.stop) == (0.5, 2, ["END"])
    for line, advice in (("sampling: {max_token: 3}", "'max_tokens'"), ("top_k: 3", "'sampling'")):
        path.write_text(start + line)
        with pytest.raises(ConfigError, match=advice):
            load_config(path)


def test_truncate_drops_the_oldest_turns_and_keeps_the_system_message(server, configure):
    turns = [
        {"role": role, "content": f"{role} {n}."}
        for n in range(30)
        for role in ("user", "assistant")
    ]
    messages = [{"role": "system", "content": "The rule."}, *turns[:-1]]
    assert chat(server, messages).code == "context_length_exceeded"
    configure("m", truncate=True)
    prompt = prompt_of(server, messages, max_tokens=20)
    assert prompt.startswith("ystem: The rule.\nuser: user 2")
    assert prompt.endswith("assistant 28.\nuser: user 29.\nassistant:")
    assert chat(server, messages, max_tokens=9999).json["usage"]["total_tokens"] == CONTEXT
    assert (
        prompt_of(server, turns[:3], max_tokens=9999).count("user: ") == 1
    )  # and the first, unscored


def test_truncate_keeps_an_agents_task_and_cuts_a_text_that_is_too_long_alone(server, configure):
    configure("m", truncate=True)
    rounds = [
        message
        for n in range(9)
        for message in (
            {"role": "assistant", "tool_calls": [{"function": {"name": f"f{n}"}}]},
            {"role": "tool", "content": f"r{n}"},
        )
    ]
    prompt = prompt_of(server, [{"role": "user", "content": "The task."}, *rounds], max_tokens=1)
    assert [each in prompt for each in ("The task.", "f8", "r8", "f0", "r0")] == [True] * 3 + [
        False
    ] * 2
    prompt = prompt_of(
        server, [{"role": "user", "content": "Start" + "x" * 20_000 + "End"}], max_tokens=1
    )
    assert [each in prompt for each in ("Start", "[...]", "End")] == [True] * 3
    assert (
        chat(server, [{"role": "system", "content": "x" * 300}, *ASK]).code
        == "context_length_exceeded"
    )
    echoed = server.complete("m", "x" * 999 + "End", echo=True, max_tokens=0).text
    assert (len(echoed), echoed[-3:]) == (CONTEXT, "End")


def test_truncate_cuts_an_embedding(server, configure):
    def embed(text, **fields):
        return server.post("/v1/embeddings", {"model": "embed", "input": text} | fields)

    long = "one two three " * 300
    asked = embed(long, truncate=True).json["data"]
    assert embed(long).code == "context_length_exceeded"
    for side, kept in (("right", "one two"), ("left", "two three")):
        assert (
            embed(long, truncate_prompt_tokens=4, truncation_side=side).json["data"]
            == embed(kept).json["data"]
        )
    configure("embed", truncate=True)
    assert embed(long).json["data"] == asked


def test_truncate_prompt_tokens_keeps_the_end_unless_told_otherwise(server):
    def text(prompt, **fields):
        return server.complete("m", prompt, echo=True, **fields).text

    assert text("abcdef", truncate_prompt_tokens=2) == text("ef")
    assert text("abcdef", truncate_prompt_tokens=2, truncation_side="right") == text("ab")
    assert (
        server.complete("m", "x" * 999, truncate_prompt_tokens=-1).json["usage"]["total_tokens"]
        == CONTEXT
    )
    assert chat(server, truncate_prompt_tokens=5, max_tokens=1).json["usage"]["prompt_tokens"] == 5


def test_only_requests_with_the_same_cache_salt_share_a_prefix(server):
    replies = [
        server.complete("m", "Salted. " * 20, cache_salt=salt) for salt in ("a", "b", None, "a")
    ]
    cached = [reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert [count > 0 for count in cached] == [False, False, False, True]
    assert len({reply.text for reply in replies}) == 1


def test_prompt_logprobs_equal_transformers(server, tiny):
    ids = [5, 80, 17, 200, 3]
    with torch.inference_mode():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([ids])).logits
    (choice,) = server.complete("m", ids, prompt_logprobs=2).json["choices"]
    assert (choice["logprobs"], choice["prompt_logprobs"][0]) == (None, None)
    for row, token, found in zip(
        logits[0].log_softmax(-1)[:-1], ids[1:], choice["prompt_logprobs"][1:], strict=True
    ):
        order = row.argsort(descending=True).tolist()
        assert {int(id): each["rank"] for id, each in found.items()} == {
            id: order.index(id) + 1 for id in (token, *order[:2])
        }
        assert math.isclose(found[str(token)]["logprob"], row[token], abs_tol=1e-4)


@pytest.mark.parametrize(
    ("stop", "text"),
    [([], "abécdef"), (["de"], "abéc"), (["<poison>"], "ab"), (["éX", "fX"], "abécdef")],
)
def test_logprobs_and_their_offsets_spell_the_text(server, stop, text):
    prompt, fields = "é🙂<poison>:", {"stop": stop, "ignore_eos": False, "max_tokens": 20}
    whole = server.complete("reciter", prompt, echo=True, logprobs=1, **fields).json["choices"]
    stream = server.stream("reciter", prompt, echo=True, logprobs=1, **fields).join()
    for parts in (whole, [event["choices"][0] for event in stream.events]):
        tokens, offsets = (
            [each for part in parts for each in part["logprobs"][key]]
            for key in ("tokens", "text_offset")
        )
        assert "".join(tokens) == "".join(part["text"] for part in parts) == prompt + text
        assert offsets == [len("".join(tokens[:index])) for index in range(len(tokens))]
    body = {"model": "reciter", "messages": ASK, "logprobs": True, **fields}
    events = Stream(server, body, CHAT).join().events
    for parts in (
        server.post(CHAT, body).json["choices"],
        [event["choices"][0] for event in events],
    ):
        entries = [entry for part in parts for entry in part["logprobs"]["content"]]
        assert "".join(entry["token"] for entry in entries) == text
        assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == text


@pytest.mark.parametrize(
    ("outputs", "allowed"),
    [
        ({"choice": ["yes", "no"]}, {"yes", "no"}),
        ({"regex": "a[12]"}, {"a1", "a2"}),
        ({"grammar": 'root ::= "x" | "y"'}, {"x", "y"}),
        ({"json": '{"enum": [1, true]}'}, {"1", "true"}),
    ],
)
def test_structured_outputs(server, outputs, allowed):
    assert server.complete("m", structured_outputs=outputs).text in allowed
    assert (
        chat(server, structured_outputs=outputs).json["choices"][0]["message"]["content"] in allowed
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"structured_outputs": {"regex": "("}}, "grammar in structured_outputs cannot be used"),
        (
            {"structured_outputs": {"grammar": "root ::= ("}},
            "grammar in structured_outputs cannot be used",
        ),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one of"),
        ({"guided_regex": "a"}, "Use structured_outputs"),
        ({"return_token_ids": True}, "return_token_ids is not supported"),
        ({"truncate_prompt_tokens": 0}, "at least 1"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_in_every_dialect(server, fields, words):
    for path, key in ((CHAT, "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input")):
        reply = server.post(path, {"model": "m", key: ASK} | fields)
        assert (reply.status, words in reply.message) == (400, True), reply.message


def test_fields_that_change_nothing_are_still_accepted(server):
    harmless = {
        "user": "u",
        "store": True,
        "service_tier": "auto",
        "verbosity": "low",
        "prompt_cache_key": "k",
    }
    neutral = {"return_token_ids": False, "mm_processor_kwargs": {}, "prediction": {"content": "x"}}
    usual = chat(server, max_tokens=5, seed=1).json["choices"]
    assert chat(server, max_tokens=5, seed=1, **harmless, **neutral).json["choices"] == usual


def test_the_tokenizers_routes(server):
    def tokens(**fields):
        return server.post("/tokenize", {"model": "embed", "prompt": "a cat"} | fields).json[
            "tokens"
        ]

    assert tokens(add_special_tokens=False) == tokens()[1:-1]
    assert server.post("/detokenize", {"model": "embed", "tokens": tokens()}).json == {
        "prompt": "[CLS] a cat [SEP]"
    }
    assert "ids run from 0" in server.post("/detokenize", {"model": "m", "tokens": [258]}).message
    assert "model is required" in server.get("/tokenizer_info").message
    server.apply({"m": server.models["m"]})  # lm-eval names no model
    assert server.get("/tokenizer_info").json["eos_token"] == "<eos>"
    ids = server.post("/tokenize", {"prompt": "é", "add_special_tokens": False}).json["tokens"]
    assert server.post("/detokenize", {"tokens": ids}).json["prompt"] == "é"
