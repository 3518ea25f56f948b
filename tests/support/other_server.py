"""A small OpenAI-style server, to run as a `command`. Arguments: host, port, and any others.

It answers with what it was sent and how it was started. The prompt may name a misdeed, and a
file `jam` in its folder stops all generation while its health route goes on answering.
"""

import ctypes
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME = "their-name"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        while Path("jam").exists():
            time.sleep(0.02)
        if body["model"] != NAME:
            return self.answer(404, {"detail": f"no model {body['model']}"})
        prompt = body.get("prompt")
        if prompt == "segfault":
            ctypes.string_at(0)
        if prompt in ("400", "500"):
            return self.answer(int(prompt), {"error": {"message": "theirs", "code": "own_code"}})
        if prompt == "garbage":
            return self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n<html>")
        if prompt == "gated":
            Path("arrived").touch()
            while not Path("gate").exists():
                time.sleep(0.02)
        return self.stream(body) if body.get("stream") else self.answer(200, self.whole(body))

    def whole(self, body):
        return {
            "model": NAME,
            "choices": [{"index": 0, "text": "whole", "finish_reason": "stop"}],
            "data": [{"index": 0, "embedding": [0.5]}],
            "results": [{"index": i, "relevance_score": i} for i in range(2)],
            "usage": {"prompt_tokens": 3, "completion_tokens": 7},
            "seen": {"path": self.path, "body": body, "headers": dict(self.headers)},
            "started": {"arguments": sys.argv[3:], "gpus": os.environ["CUDA_VISIBLE_DEVICES"]},
        }

    def stream(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        try:
            for index in range(body["max_tokens"]):
                reason = "length" if index + 1 == body["max_tokens"] else None
                choice = {"index": 0, "text": f"{index} ", "finish_reason": reason}
                event = f"data: {json.dumps({'model': NAME, 'choices': [choice]})}\r\n\r\n".encode()
                self.wfile.write(event[:20])  # so that a kill is likely to leave half an event
                time.sleep(0.01)
                self.wfile.write(event[20:])
            self.wfile.write(b"data: [DONE]\n\n")
        except OSError:
            Path("client-left").touch()

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if "--bad-flag" in sys.argv:
        sys.exit("unknown flag --bad-flag")
    if "--daemon" in sys.argv:  # an orphan in a session of its own, deaf to SIGTERM
        script = "trap '' TERM; sleep 600 & echo $! > daemon.pid"
        subprocess.run(["sh", "-c", script], start_new_session=True)
    ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
