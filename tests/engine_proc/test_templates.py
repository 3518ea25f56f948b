"""A sweep over real chat templates: nothing sent is lost, and what a model writes is understood."""

import os
import random

import pytest

from engine_proc.protocol import RequestError
from tests.support.templates import ASK, REAL, Model, past_call, tool

# trl derives the `_training` templates from the checkpoints' own.
NAMES = [pytest.param(n, marks=[pytest.mark.slow] * n.endswith("_training")) for n in REAL]
WEATHER = tool(
    "get_weather",
    ["city"],
    city={"type": "string", "description": "Where."},
    code={"type": "string"},
    days={"type": "integer"},
    metric={"type": "boolean"},
    hours={"type": "array", "items": {"type": "number"}},
    where={
        "type": "object",
        "properties": {"tags": {"type": "array", "items": {"type": "string"}}},
    },
)
TOOLS = [WEATHER, tool("get-time")]
ARGUMENTS = {
    "city": '  São "Paulo",\n\t<b>é</b> it\'s ',
    "code": "007",
    "days": 3,
    "metric": True,
    "hours": [1.5, -2],
    "where": {"tags": ["a", "b c"]},
}
FORMS = {
    "qwen3": "hermes",
    "qwen3_5_think": "qwen3_coder",
    "qwen3_coder": "qwen3_coder",
    "nemotron_3_nano": "qwen3_coder",
    "glm4moe": "glm45",
    "glm5": "glm47",
    "gptoss": "openai",
    "mistral_medium_3_5": "mistral",
    "gemma4": "gemma4",
    "deepseek_r1_distill": "deepseek_v3",
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "deepseekv4_1_flash": "deepseek_v41",
    "llama3_1": "llama3_json",
    "lfm2": "lfm2",
    "lfm2_2_5": "lfm2",
    "olmo3_instruct": "olmo3",
    "phi4_mini": "phi4_mini_json",
    "muse_glimmer": "muse",
    "inkling": "inkling",
    "smollm2": "hermes",
}


@pytest.fixture(scope="module", params=NAMES)
def model(request):
    return Model(REAL[request.param])


def test_nothing_of_an_agents_conversation_is_lost(model):
    calls = [
        past_call(f"call_{city}_{'0' * 20}", "get_weather", city=city) for city in ("Oslo", "Lima")
    ]
    messages = [
        {"role": "system", "content": "First rule."},
        {"role": "system", "content": "Second rule."},
        {"role": "user", "content": "Some context."},
        {"role": "user", "content": "A question."},
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "Hm.",
            "tool_calls": calls,
        },
        {"role": "tool", "tool_call_id": calls[0]["id"], "content": "Frost."},
        {"role": "tool", "tool_call_id": calls[1]["id"], "content": "Mist."},
        {"role": "system", "content": "A reminder."},
        {"role": "assistant", "content": "An answer."},
        {"role": "user", "content": "Thanks."},
    ]
    for count in (7, 8, 10):
        text = model.render(messages[:count], TOOLS)
        wanted = ["Oslo", "Lima", "About get-time.", *(m["content"] for m in messages[:count])]
        assert [each for each in wanted if each not in text] == []


def test_messages_in_any_order_are_neither_refused_nor_dropped(model):
    seeded = random.Random(0)
    for _ in range(int(os.environ.get("CONVERSATIONS", 6))):
        messages, marks = [], []

        def mark(marks=marks):
            marks.append(f"mark{len(marks)}.")
            return marks[-1]

        for role in [*seeded.choices(["system", "user", "assistant", "call"], k=6), "user"]:
            if role != "call":
                messages.append({"role": role, "content": mark()})
                continue
            ids = [f"call_{len(marks)}_{i}" for i in range(seeded.randint(1, 3))]
            calls = [past_call(id, "get_weather", city=mark()) for id in ids]
            text = mark() if seeded.random() < 0.5 else ""
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": id, "content": mark()} for id in ids]
        text = model.render(messages, seeded.choice([TOOLS, []]))
        assert [each for each in marks if each not in text] == [], messages


def own_rendering(model, message, tools):
    """Returns the prompt's end, and what a model would write after it to give `message`."""
    prompt = model.render([ASK], tools)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "RESULT"}
        for call in message.get("tool_calls", ())
    ]
    whole = model.render([ASK, message, *results], tools, add_generation_prompt=False)
    before, after = (text.rpartition(ASK["content"])[2] for text in (prompt, whole))
    shared = next(before[:n] for n in range(len(before), -1, -1) if after.startswith(before[:n]))
    if shared.rfind("<") > shared.rfind(">"):  # they part inside a marker
        shared = shared[: shared.rfind("<")]
    return prompt.removesuffix(before) + shared, after[len(shared) :].partition("RESULT")[0]


def test_a_templates_own_rendering_of_a_call_is_read_back(model):
    calls = [past_call("a" * 9, "get_weather", **ARGUMENTS), past_call("b" * 9, "get-time")]
    message = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    prompt, written = own_rendering(model, message, TOOLS)
    _, reasoning, found = model.reply(written, TOOLS, prompt=prompt)
    expected = [("get_weather", ARGUMENTS), ("get-time", {})]
    assert found == expected[: 1 + ("get-time" in written)]
    assert reasoning == ("Hm." if "Hm." in written else "")


def test_a_templates_own_rendering_of_an_answer_is_read_back(model):
    message = {"role": "assistant", "content": "Yes. END", "reasoning_content": "Hm."}
    prompt, written = own_rendering(model, message, [])
    text, reasoning, _ = model.reply(written.partition(" END")[0], prompt=prompt)
    assert (text.lstrip(), reasoning) == ("Yes.", "Hm." if "Hm." in written else "")


@pytest.mark.parametrize(("name", "form"), FORMS.items())
def test_the_form_is_recognized_from_the_template(name, form):
    assert Model(REAL[name]).markup.form.name == form


def test_a_conversation_that_a_template_takes_is_given_to_it_unchanged():
    call = past_call("call_1", "get_weather", city="Oslo")
    messages = [
        *({"role": role, "content": "Text."} for role in ("system", "system", "user", "user")),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Frost."},
    ]
    model = Model(REAL["qwen3"])
    options = {"tools": TOOLS, "tokenize": False, "add_generation_prompt": True}
    assert model.render(messages, TOOLS) == model.tokenizer.apply_chat_template(messages, **options)


@pytest.mark.parametrize(
    ("name", "asked", "shown"),
    [
        ("mistral_medium_3_5", "low", '"high"'),
        ("gptoss", "max", "Reasoning: high"),
        ("gptoss", "none", "Reasoning: low"),
    ],
)
def test_a_reasoning_effort_becomes_the_nearest_that_the_model_knows(name, asked, shown):
    assert shown in Model(REAL[name]).render([ASK], reasoning_effort=asked)


def test_documents_are_refused_by_a_template_that_would_drop_them():
    with pytest.raises(RequestError, match="takes no documents"):
        Model(REAL["qwen3"]).render([ASK], documents=[{"text": "A fact."}])
