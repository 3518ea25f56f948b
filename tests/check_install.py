"""Installs Bulkhead as a user would, and has it serve from outside the checkout.

The argument is `wheel` or `git`.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from urllib.request import urlopen

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def install(source, environment, scratch):
    venv.create(environment, with_pip=True)
    pip = [environment / "bin/pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scratch, ROOT], check=True)
        (package,) = scratch.glob("*.whl")
    subprocess.run([*pip, "install", "--constraint", ROOT / "constraints.txt", package], check=True)


def check_serving(environment, scratch):
    command = [environment / "bin/bulkhead", "serve", MODEL, "--port", "0"]
    env = os.environ | {"XDG_STATE_HOME": str(scratch), "PYTHONPATH": ""}
    with subprocess.Popen(command, cwd=scratch, env=env, stdout=subprocess.PIPE) as server:
        try:
            ready = next(line for line in server.stdout if line.startswith(b"Ready at"))
            url = ready.split()[2].decode().removesuffix("/v1")
            body = {"model": MODEL, "prompt": "The capital of France is", "temperature": 0}
            with urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
                assert "Paris" in json.load(reply)["choices"][0]["text"]
            for path, words in (
                ("", b"<title>Bulkhead"),
                ("dashboard/main.js", b"showModels"),
                ("metrics", b"bulkhead_generation_tokens_total"),
            ):
                with urlopen(f"{url}/{path}") as reply:
                    assert words in reply.read()
        finally:
            server.terminate()
    assert server.returncode == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        environment = scratch / "env"
        install(sys.argv[1], environment, scratch)
        check_serving(environment, scratch)
    print(f"Installed from {sys.argv[1]}, it serves.")
