"""Constrains a reply to a JSON Schema or to a tool call, with masks from `grammar_server`."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson
from multiprocess import Pipe
from multiprocess.connection import Connection

from engine_proc.protocol import Conversation, Generate, RequestError
from engine_proc.text import grammar_server
from engine_proc.text.grammar_server import (
    COMPILE_SECONDS,
    COMPLETE,
    FAILED,
    PUSH,
    SHARED_BYTES,
    TOKEN_SECONDS,
)
from engine_proc.text.pieces import POLL_SECONDS, InPieces
from gpu_share.sizes import format_bytes

_STUCK_SECONDS = 120  # a worker's own limit counts CPU time, so it does not end a frozen worker
_TOO_COMPLEX = (
    f"it is too deep or too complex. It may take {COMPILE_SECONDS} s to compile, "
    f"{TOKEN_SECONDS} s for each token, and {format_bytes(SHARED_BYTES)}."
)

# With free whitespace, a small model can write blank lines until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS = {"x-guidance": {**_LAYOUT, "coerce_one_of": True}}


@dataclass(slots=True)
class Matcher:
    """One choice's place in its grammar. The worker ends when its last matcher is dropped."""

    worker: Connection
    on_progress: Callable[[], None]
    mask: bytes  # one bit for each token that may come next
    choice: int = 0

    def push(self, token: int) -> bool:
        """Returns whether the reply is complete. Raises `RequestError`."""
        with suppress(OSError):  # the worker has died, which `_receive` reports
            self.worker.send_bytes(PUSH.pack(self.choice, token))
        status, content = _receive(self.worker)
        self.on_progress()
        if status == FAILED:
            raise RequestError(f"The schema could not be followed: {content.decode()}")
        self.mask = content
        return status == COMPLETE


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        # llguidance needs room for every token. The sampler ignores the bits past the model's.
        self._settings = (max(vocab_size, len(tokenizer)), sorted(eos) or tokenizer.eos_token_id)
        self._server: subprocess.Popen[bytes] | None = None

    def compile(
        self, request: Generate, on_progress: Callable[[], None]
    ) -> InPieces[Matcher | None]:
        """Returns None if the reply is unconstrained. Raises `RequestError`.

        The matcher calls `on_progress` after each token, because many slow masks make a long step.
        """
        chat = request.prompt if isinstance(request.prompt, Conversation) else Conversation([])
        if request.json_schema is None and not chat.must_call:
            return None
        worker, deadline = self._fork_worker(), time.monotonic() + _STUCK_SECONDS
        with suppress(OSError):
            worker.send_bytes(_lark(_forms(request, chat)).encode())
        while not worker.poll(POLL_SECONDS):
            if time.monotonic() > deadline:
                raise TimeoutError("the grammar's process does not answer")
            yield
        status, content = _receive(worker)
        if status == FAILED:
            param = "tools" if chat.must_call else "response_format"
            message = f"The schema in {param} cannot be used: {content.decode()}"
            raise RequestError(message, param=param)
        return Matcher(worker, on_progress, content)

    def _fork_worker(self) -> Connection:
        if self._server is None or self._server.poll() is not None:
            self._start_server()
        ours, theirs = Pipe()
        with theirs, socket.socket(fileno=os.dup(self._control.fileno())) as control:
            socket.send_fds(control, [b"f"], [theirs.fileno()])
        return ours

    def _start_server(self) -> None:
        """Runs at the first grammar, because indexing the vocabulary takes about a second."""
        if not self._tokenizer.is_fast:
            raise RequestError("This model's tokenizer does not support schemas or forced calls.")
        self._control, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", grammar_server.__name__, str(theirs.fileno())]
            self._server = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._control.send_bytes(orjson.dumps(self._settings))
        self._control.send_bytes(self._tokenizer.backend_tokenizer.to_str().encode())


def _receive(worker: Connection) -> tuple[bytes, bytes]:
    try:
        reply = worker.recv_bytes()
    except (EOFError, OSError):
        return FAILED, _TOO_COMPLEX.encode()
    return reply[:1], reply[1:]


def _forms(request: Generate, chat: Conversation) -> list[tuple[str, dict[str, Any], str]]:
    forms = [] if chat.must_call else [("", request.json_schema or {}, "")]
    for tool in (tool["function"] for tool in chat.tools):
        if tool["name"] in chat.callable_tools:
            arguments = {"type": "object", **tool.get("parameters", {})}
            if not {"allOf", "anyOf", "oneOf", "$ref"} & set(arguments):
                arguments.setdefault("additionalProperties", False)
            forms.append((f'{{"name": {json.dumps(tool["name"])}, "arguments": ', arguments, "}"))
    return forms


def _lark(forms: list[tuple[str, dict[str, Any], str]]) -> str:
    """Builds a grammar that accepts any of the forms. Each is a prefix, a schema and a suffix."""
    choices, rules = [], []
    for index, (before, schema, after) in enumerate(forms):
        around = [json.dumps(text) if text else "" for text in (before, after)]
        choices.append(f"{around[0]} value{index} {around[1]}")
        rules.append(f"value{index}: %json {json.dumps(schema | _OPTIONS)}")
    return "\n".join([f"start: {' | '.join(choices)}", *rules])
