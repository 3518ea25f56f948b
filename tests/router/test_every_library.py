"""One pass through each library that the server depends on, with no client library.

`make test-lowest` runs this on the oldest versions.
"""

import json
from urllib.request import urlopen

import pytest

from tests.support.images import data_url, encoded, make_vision_model, noise_image
from tests.support.models import EMBEDDER
from tests.support.server import Server, bulkhead

pytestmark = pytest.mark.slow


def test_a_server_downloads_answers_recovers_and_reports(tmp_path):
    models = {
        "chat": {"model": make_vision_model(tmp_path / "m", "idefics3")[0]},
        "embed": EMBEDDER,
    }
    with Server(tmp_path, models) as server:
        image = {"type": "image_url", "image_url": {"url": data_url(encoded(noise_image(9, 9)))}}
        schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
        body = {
            "model": "chat",
            "messages": [{"role": "user", "content": [image, {"type": "text", "text": "Hi"}]}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": schema | {"additionalProperties": False}},
            },
        }
        reply = server.post("/v1/chat/completions", body).json
        assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 7}
        assert server.post("/v1/chat/completions", body | {"temperature": "hot"}).status == 400
        reply = server.post("/v1/embeddings", {"model": "embed", "input": "A cat."}).json
        assert len(reply["data"][0]["embedding"]) == 384

        expected = server.complete("chat").text
        server.signal("chat")
        assert server.stream("chat").text() == expected
        with urlopen(f"{server.url}/metrics") as metrics:
            assert b'bulkhead_engine_restarts_total{model="chat"} 1.0' in metrics.read()
        assert "SIGKILL" in bulkhead("status", "--url", server.url).stdout
        assert "share computed" in bulkhead("check", server.path).stdout
        assert "doctor" in bulkhead("--help").stdout
        assert "--device" in bulkhead("doctor", "--help").stdout
