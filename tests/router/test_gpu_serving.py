"""A real router with its engines on the GPU."""

import json
import os
import signal
import string
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from gpu_share.nvml import installed_gpus, memory_by_process
from tests.support import other_server
from tests.support.models import FaultyModel, byte_tokenizer, make_model
from tests.support.server import Server, bulkhead, wait_for

pytestmark = pytest.mark.gpu

POISON = "a <poison> b"
TOKENIZER = byte_tokenizer()
LETTERS = TOKENIZER.encode(string.ascii_lowercase)
# Only letters can be chosen, so that a text shows its tokens.
FIELDS = {"logit_bias": dict.fromkeys(map(str, LETTERS), 100), "logprobs": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    defaults = {"device": "cuda", "memory": "2GiB", "max_num_batched_tokens": 64}
    with Server(tmp_path_factory.mktemp("gpu"), {}, defaults=defaults) as one:
        yield one


def assert_greedy_as_transformers(folder, prompt, stream):
    tokens = TOKENIZER.encode(stream.text())
    ids = torch.tensor([TOKENIZER.encode(prompt) + tokens[:-1]])
    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -len(tokens) :]
    expected = logits.log_softmax(-1)
    got = [p for event in stream.events for p in event["choices"][0]["logprobs"]["token_logprobs"]]
    for wanted in (expected[range(len(tokens)), tokens], expected[:, LETTERS].amax(1)):
        torch.testing.assert_close(torch.tensor(got), wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize("victim", ["fused", "transformers"])
def test_two_models_stream_as_transformers_does_while_one_is_killed(server, tmp_path, tiny, victim):
    folders = {"fused": tiny, "transformers": make_model(tmp_path, "gpt2")}
    server.use(**{name: {"model": folder} for name, folder in folders.items()})
    pid, prompts = server.pid(victim), ["A", "a prompt of more than one step. " * 3]
    streams = {
        (name, prompt): server.stream(name, prompt, max_tokens=700, **FIELDS)
        for name in sorted(folders, key=victim.__eq__)
        for prompt in prompts
    }
    streams[victim, prompts[1]].started()
    os.kill(pid, signal.SIGKILL)
    for (name, prompt), stream in streams.items():
        assert_greedy_as_transformers(folders[name], prompt, stream)
    assert server.reports(victim)[0]["requests"]
    for name in folders:
        (engine,) = server.model(name)["engines"]
        assert (engine["device"], engine["runner"], engine["warnings"]) == ("cuda:0", name, [])
        assert 0 < engine["memory_used_bytes"] <= engine["memory_budget_bytes"]
        assert server.model(name)["restarts"] == (name == victim)


@pytest.mark.parametrize("form", ["illegal_access", "device_assert"])
def test_a_cuda_fault_in_one_engine_costs_its_neighbour_no_token(server, tmp_path, form):
    bad, good = FaultyModel(tmp_path / "bad"), FaultyModel(tmp_path / "good")
    server.use(bad=bad.entry(), good=good.entry())
    expected = server.complete("good", max_tokens=300).text
    bad.plan(stage="prefill", form=form, poison=True)
    good.plan(delay=0.02)
    stream = server.stream("good", max_tokens=300).started()
    assert server.complete("bad", POISON).status == 422
    assert server.complete("bad").status == 200
    assert stream.text() == expected
    assert [server.model(name)["restarts"] for name in ("bad", "good")] == [2, 0]
    assert "CUDA" in server.reports("bad")[0]["cause"]


def test_logits_that_are_not_finite_end_the_engine_and_the_stream_goes_on(server, faulty):
    server.use(m=faulty.entry())
    expected = server.complete("m", max_tokens=30).text
    faulty.plan(stage="decode", form="nan", skip=5, times=1)
    assert server.stream("m", max_tokens=30).text() == expected
    assert "not finite" in server.reports("m")[0]["cause"]


def test_parts_that_bring_an_engine_down_are_left_out_of_the_next(server, tiny, simulated):
    defects = {"silu_mul": "abort", "rms_norm": "illegal_access", "graphs": "error"}
    server.use(m={"model": tiny, "env": {"SIMULATED_GPU": json.dumps({"defects": defects})}})
    assert_greedy_as_transformers(tiny, "A", server.stream("m", "A", **FIELDS))
    norm, silu, graphs = warnings = server.model("m")["engines"][0]["warnings"]
    assert "rms_norm kernel brought the engine down" in norm
    assert "illegal memory access" in norm
    assert "silu_mul kernel brought the engine down (it died of SIGABRT" in silu
    assert "without CUDA graphs" in graphs
    assert [record["note"] for record in server.logs("note")][-3:] == warnings
    assert f"m: warning: {silu}" in bulkhead("status", "--url", server.url).stdout

    server.signal("m")
    assert server.complete("m").status == 200
    assert server.model("m")["engines"][0]["warnings"] == warnings
    assert [report["while_loading"] for report in server.reports("m")] == [True] * 3 + [False]


HOLDS_A_GIB = """
import subprocess, sys
from tests.simulated_gpu import card
if card.is_installed():
    card.hold(1 << 30)
else:
    import torch
    held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
subprocess.run([sys.executable, *sys.argv[1:]])
"""


def test_what_a_commands_descendant_holds_of_the_card_is_measured(tmp_path):
    command = ["sh", "-c", 'cd "$0"; "$@"; exit', Path(__file__).parents[2], sys.executable]
    command += ["-c", HOLDS_A_GIB, other_server.__file__, "127.0.0.1", "{port}"]
    entry = {"model": other_server.NAME, "command": command, "device": "cuda", "memory": "512MiB"}
    with Server(tmp_path, {"m": entry}) as server:
        (engine,) = server.until("m", state="ready")["engines"]
        listed = memory_by_process(installed_gpus()[0].uuid)
        if not listed.keys() & set(server.descendants()):  # as in many containers
            assert "is not watched" in engine["warnings"][0]
            pytest.skip("the driver does not list this container's pids")
        (warning,) = wait_for(lambda: server.model("m")["engines"][0]["warnings"], "a warning")
        assert warning.endswith("of cuda:0, past its share of 512 MiB")
        assert 1 << 30 <= server.model("m")["engines"][0]["memory_used_bytes"] < 2 << 30
