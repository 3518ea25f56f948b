"""Images over HTTP: a real vision model, and fetching from hosts that the test runs itself."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from PIL import Image

from tests.support.images import data_url, encoded, make_vision_model, noise_image
from tests.support.models import VISION, edit_json

SMALL = encoded(noise_image(50, 40))


def ask(server, *urls, text="What colour is this picture?", model="m", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    body = {"model": model, "messages": messages, "max_tokens": 8, "temperature": 0}
    return server.post("/v1/chat/completions", body | fields)


def said(reply):
    assert reply.status == 200, reply.json
    return reply.json["choices"][0]["message"]["content"]


@pytest.mark.slow
def test_smolvlm_answers_a_mixed_batch_as_it_does_alone_and_survives_a_kill(server, tmp_path):
    patterns = ["*.json", "model.safetensors"]
    commit = Path(hf_hub_download(VISION, "config.json")).parent.name
    folder = shutil.copytree(
        snapshot_download(VISION, revision=commit, allow_patterns=patterns), tmp_path / "m"
    )
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 512})  # one tile, not 17
    server.use(m={"model": folder, "dtype": "float32"})
    red = data_url(encoded(Image.new("RGB", (640, 480), "red"), "JPEG"))
    blue = data_url(encoded(Image.new("RGB", (40, 3), "blue")))
    cases = [(red,), (blue,), ()]
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(ask, server, *urls) for urls in cases]
        server.until("m", running=3)
        server.signal("m")
        together = [said(reply.result()) for reply in replies]
    assert "red" in together[0].lower()
    assert "blue" in together[1].lower()
    assert [said(ask(server, *urls)) for urls in cases] == together
    (engine,) = server.until("m", restarts=1)["engines"]
    assert psutil.Process(engine["pid"]).memory_info().rss <= engine["memory_budget_bytes"]


class TestTinyModel:
    @pytest.fixture(scope="class")
    @classmethod
    def hosts(cls):
        """Two hosts on loopback. `/to/URL` redirects, and each counts its requests."""

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.server.hits += 1
                target = {"/loop": "/loop"}.get(self.path, self.path.partition("/to/")[2])
                self.send_response(302 if target else 404 if self.path == "/gone" else 200)
                self.send_header("Location", target)
                self.send_header("Content-Length", 1 << 30 if self.path == "/huge" else len(SMALL))
                self.end_headers()
                self.wfile.write(SMALL)

            def log_message(self, *_):
                pass

        hosts = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        for host in hosts:
            host.hits, host.url = 0, f"http://127.0.0.1:{host.server_port}"
            threading.Thread(target=host.serve_forever, daemon=True).start()
        yield hosts
        for host in hosts:
            host.shutdown()

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, server, hosts, tiny, tmp_path_factory):
        server.settings["allowed_media_domains"] = [hosts[0].url.removeprefix("http://")]
        folder = make_vision_model(tmp_path_factory.mktemp("vision"), "idefics3")[0]
        server.use(m={"model": folder}, blind={"model": tiny})
        yield server
        assert server.model("m")["restarts"] == 0

    @pytest.mark.parametrize("size", [(1, 1), (40, 3), (3, 40), (500, 1), (1, 500), (3, 3)])
    def test_any_shape_gets_an_answer(self, server, size):
        assert ask(server, data_url(encoded(noise_image(*size)))).status == 200

    def test_a_photo_of_3_mb_passes(self, server):
        photo = encoded(noise_image(2200, 1700), "JPEG", quality=90)
        assert len(photo) > 3_000_000
        assert ask(server, data_url(photo)).status == 200

    def test_what_is_wrong_with_an_image_is_said(self, server):
        assert "cannot be decoded" in ask(server, data_url(SMALL[:3000])).message
        assert "base64" in ask(server, "data:image/png,abc").message
        assert "20 MiB" in ask(server, data_url(bytes(21 << 20))).message
        assert "16 images" in ask(server, *[data_url(SMALL)] * 17).message
        assert "http: or https:" in ask(server, f"file://{server.path}").message
        assert "cannot be given images" in ask(server, data_url(SMALL), model="blind").message

    def test_only_allowed_hosts_are_fetched_from_redirects_included(self, server, hosts):
        allowed, other = hosts
        expected = said(ask(server, data_url(SMALL)))
        assert said(ask(server, f"{allowed.url}/a.png")) == expected
        assert said(ask(server, f"{allowed.url}/to//a.png")) == expected
        for url in (f"{other.url}/a.png", f"{allowed.url}/to/{other.url}/a.png"):
            assert "allowed_media_domains" in ask(server, url).message
        assert other.hits == 0
        for path, words in (("loop", "redirects"), ("gone", "404"), ("huge", "20 MiB")):
            assert words in ask(server, f"{allowed.url}/{path}").message
