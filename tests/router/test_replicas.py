"""Replicas on the real server. The shared server's device has 10 GiB."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import FaultyModel, make_model
from tests.support.server import Traffic, is_gone, wait_for


def engines(server, name="m"):
    return server.model(name)["engines"]


def pids(server, name="m"):
    return [engine["pid"] for engine in engines(server, name)]


def all_ready(server, count, name="m"):
    wait_for(lambda: [e["state"] for e in engines(server, name)] == ["ready"] * count, "all ready")


def test_streams_are_spread_and_go_on_on_a_sibling_while_no_engine_can_start(server, faulty):
    server.use(m=faulty.entry(replicas=2))
    options = {"max_tokens": 200, "temperature": 1, "seed": 5}
    expected = server.complete("m", **options).text
    streams = [server.stream("m", **options).started() for _ in range(4)]
    assert [engine["running"] for engine in engines(server)] == [2, 2]
    faulty.plan(delay=0.005, stage="load", form="hang")
    server.signal("m")
    assert [stream.text() for stream in streams] == [expected] * 4
    assert [engine["state"] for engine in engines(server)] == ["restarting", "ready"]
    assert (server.model("m")["state"], server.get("/health/m").status) == ("ready", 200)


def test_a_poison_request_takes_down_one_copy_only(server, faulty):
    server.use(m=faulty.entry(replicas=2))
    faulty.plan(delay=0.005, stage="prefill", form="segfault", poison=True)
    before = pids(server)
    with Traffic(server, "m", "m", max_tokens=40):
        assert server.complete("m", "a<poison>").code == "request_crashed_engine"
        assert server.complete("m", "a<poison>").code == "request_crashed_engine"
    assert (len(set(before) & set(pids(server))), server.model("m")["restarts"]) == (1, 2)


def test_a_prompt_goes_to_the_replica_that_has_cached_its_start(server, tiny):
    server.use(m={"model": tiny, "replicas": 2})
    documents = ["alpha " * 100, "beta " * 120]
    for document in documents:
        server.complete("m", document)
    for document in (*documents[::-1], *documents, documents[1]):
        usage = server.complete("m", document + "and?").json["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 500


@pytest.mark.parametrize("share", [0.3, 0.45], ids=["beside", "in-place"])
def test_a_reload_rolls_through_the_replicas_with_one_always_ready(server, tiny, tmp_path, share):
    entry = {"model": tiny, "replicas": 2, "memory_fraction": share}
    server.use(m=entry)
    before, seen = pids(server), []
    with Traffic(server, "m", "m", "m", max_tokens=50), ThreadPoolExecutor() as pool:
        reload = pool.submit(server.apply, {"m": entry | {"model": make_model(tmp_path, seed=1)}})
        wait_for(lambda: seen.append(engines(server)) or reload.done())
    assert reload.result().status == 200
    assert all(any(e["state"] == "ready" for e in each) for each in seen)
    assert max(sum(e["state"] == "starting" for e in each) for each in seen) == 1
    assert max(map(len, seen)) == (3 if share == 0.3 else 2)
    assert [engine["generation"] for engine in engines(server)] == [2, 2]
    assert all(map(is_gone, before))


def test_a_reload_that_fails_halfway_rolls_back(server, tiny, tmp_path):
    entry = {"replicas": 2, "memory_fraction": 0.45}
    server.use(m={"model": tiny} | entry)
    expected = server.complete("m").text
    second = FaultyModel(tmp_path / "second", stage="load", form="exception", skip=1)
    with Traffic(server, "m"):
        reply = server.apply({"m": second.entry(**entry)})
    assert (reply.status, "the planned fault" in reply.message) == (422, True)
    assert [(e["state"], e["generation"]) for e in engines(server)] == [("ready", 1)] * 2
    assert (server.model("m")["generation"], server.complete("m").text) == (1, expected)


def test_changing_the_count_keeps_the_other_engines_and_may_trade_count_for_size(server, tiny):
    entry = {"model": tiny, "memory_fraction": 0.4}
    server.use(m=entry)
    (first,) = pids(server)
    with Traffic(server, "m", "m"):
        assert server.apply({"m": entry | {"replicas": 2}}).status == 200
        kept, added = pids(server)
        assert server.apply({"m": entry}).status == 200
        assert (kept, pids(server), is_gone(added)) == (first, [first], True)
        assert server.model("m")["generation"] == 1
        assert server.apply({"m": entry | {"memory_fraction": 0.9}}).status == 200
        assert server.apply({"m": entry | {"replicas": 2}}).status == 200
    assert len(pids(server)) == 2


def test_a_replica_that_cannot_start_leaves_the_other_serving(server, faulty):
    server.use(m=faulty.entry(replicas=2))
    faulty.plan(stage="load", form="exit")
    os.kill(pids(server)[0], signal.SIGKILL)
    wait_for(lambda: "a replica is missing" in (server.model("m")["last_error"] or ""))
    assert (server.model("m")["state"], server.complete("m").status) == ("ready", 200)
    faulty.plan()
    assert server.post("/admin/models/m/load").status == 200
    all_ready(server, 2)
    assert server.model("m")["generation"] == 1


def test_replicated_models_take_turns_whole(server, tiny):
    entry = {"model": tiny, "replicas": 2, "memory_fraction": 0.3, "on_demand": True}
    server.use(a=entry, b=entry)
    for name, other in ("ab", "ba"):
        assert server.complete(name).status == 200
        all_ready(server, 2, name)
        assert engines(server, other) == []
