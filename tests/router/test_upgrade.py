"""SIGUSR2 and socket activation, on the real server."""

import http.client
import json
import os
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, Traffic, completion, is_gone, wait_for

pytestmark = pytest.mark.slow


def install(path, prelude=""):
    """Writes a `bulkhead` script, as pip does."""
    code = f"{prelude}\nfrom router.cli import app\napp(prog_name='bulkhead')\n"
    path.with_suffix(".new").write_text(f"#!{sys.executable}\n{code}")
    path.with_suffix(".new").chmod(0o755)
    path.with_suffix(".new").replace(path)
    return [str(path)]


def ask(connection, model="m"):
    connection.request("POST", "/v1/completions", json.dumps(completion(model, "Once")))
    response = connection.getresponse()
    return response.status, json.load(response)["choices"][0]["text"]


def refusal(server):
    before = len(server.logs("upgrade refused"))
    server.process.send_signal(signal.SIGUSR2)
    return wait_for(lambda: server.logs("upgrade refused")[before:], "a refusal")[0]["cause"]


def test_an_upgrade_keeps_the_pid_and_fails_no_request(tmp_path, faulty):
    script, done = tmp_path / "bulkhead", threading.Event()
    models = {"m": faulty.entry(), "broken": {"model": "./missing"}}
    with Server(tmp_path, models, command=install(script)) as server, ThreadPoolExecutor() as pool:
        expected = (200, server.complete("m").text)
        stored = server.post("/v1/responses", {"model": "m", "input": "é", "max_output_tokens": 16})
        idle, busy, children = server.connect(), server.connect(), server.descendants()
        assert ask(idle) == ask(busy) == expected
        sockets = idle.sock, busy.sock

        def keep_asking():
            answers = set()
            while not done.is_set():
                answers.add(ask(busy))
            return answers

        install(script, "print('the new version', flush=True)")
        faulty.plan(delay=0.02)
        with Traffic(server, "m"):
            answers = pool.submit(keep_asking)
            stream = server.stream("m", max_tokens=4000).started()
            server.process.send_signal(signal.SIGUSR2)
            wait_for(lambda: server.logs("upgrade: finishing the open requests"))
            large = pool.submit(server.complete, "m", user="x" * (1 << 20))
            assert server.get("/health/m").status == 200
            assert (stream.is_open, large.done()) == (True, False)
            server.process.send_signal(signal.SIGUSR2)  # which changes nothing now
            faulty.plan()
            assert stream.text()
            wait_for(lambda: server.logs("upgraded"))
            assert large.result().text == expected[1]
            done.set()
        assert (answers.result(), ask(idle)) == ({expected}, expected)
        assert (idle.sock, busy.sock) == sockets
        assert server.get(f"/v1/responses/{stored.json['id']}").json == stored.json
        assert (tmp_path / "out").read_text().count("the new version") == 1
        assert all(map(is_gone, children))
        assert not server.logs("engine fault")
        server.process.terminate()
        assert server.process.wait() == 0


def test_the_old_version_serves_on_if_the_upgrade_cannot_be_done(tmp_path, faulty):
    script, models = tmp_path / "bulkhead", {"m": faulty.entry(drain_timeout=2)}
    with Server(tmp_path, models, command=install(script), admin_keys=["k"]) as server:
        assert server.complete("m").status == 200
        children = server.descendants()
        with Traffic(server, "m", pause=0.1):
            install(script, "import a_missing_dependency")
            assert "a_missing_dependency" in refusal(server)
            script.unlink()
            assert "No such file" in refusal(server)
            install(script)
            server.path.write_text("modles: {}")
            assert "modles" in refusal(server)
            server.write(models | {"new": {"model": "./missing"}})
            assert "does not exist" in refusal(server)
            server.write(models)
            server.path.write_text(server.path.read_text().replace('"k"', ""))
            assert "no longer has admin_keys" in refusal(server)
            server.write(models)
            faulty.plan(delay=0.02)
            stream = server.stream("m", max_tokens=4000).started()
            assert "outlasted drain_timeout" in refusal(server)
            faulty.plan()
            assert stream.text()
        assert (server.descendants(), server.logs("upgraded")) == (children, [])


def test_sigterm_during_an_upgrade_stops_the_server(tmp_path, faulty):
    with Server(tmp_path, {"m": faulty.entry()}) as server:
        faulty.plan(delay=0.02)
        stream = server.stream("m", max_tokens=4000).started()
        server.process.send_signal(signal.SIGUSR2)
        wait_for(lambda: server.logs("upgrade: finishing the open requests"))
        waiting = server.stream("m")
        server.process.terminate()
        assert waiting.join().status == 503
        faulty.plan()
        assert stream.text()
        assert (server.process.wait(), server.logs("upgraded")) == (0, [])


@pytest.mark.skipif(not shutil.which("systemd-socket-activate"), reason="systemd is not installed")
def test_a_socket_from_systemd_is_served_and_survives_an_upgrade(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def first_request():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        wait_for(lambda: (s := socket.socket()).connect_ex(("127.0.0.1", port)) == 0 or s.close())
        connection.request("GET", "/health")
        return connection.getresponse().status

    variables = [f"--setenv={name}" for name in os.environ]
    command = ["systemd-socket-activate", f"--listen=127.0.0.1:{port}", *variables]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(first_request)
        with Server(tmp_path, {}, command=[*command, sys.executable, "-m", "router"]) as server:
            assert (first.result(), server.url) == (200, f"http://127.0.0.1:{port}")
            server.process.send_signal(signal.SIGUSR2)
            wait_for(lambda: server.logs("listening")[1:])
            assert server.get("/health").status == 200
