"""Runs llguidance outside the engine, in one forked worker for each request with a grammar.

A small schema can overflow llguidance's stack, take hours to compile, or take hundreds of
megabytes for one mask, and no check of the schema foresees all of that. Here it ends only a worker.

The argument is a control socket. On it come the tokenizer, and then one connection for each worker.
A worker receives a grammar in Lark, and then pairs of a choice and its next token. It answers each
with a status byte and either the mask for the next token or an error's text.
"""

import contextlib
import os
import resource
import signal
import socket
import sys
from collections import defaultdict
from struct import Struct

import orjson
import psutil
from llguidance import LLMatcher, LLTokenizer
from multiprocess.connection import Connection

from gpu_share.sizes import MIB

COMPILE_SECONDS, TOKEN_SECONDS = 3, 1  # of CPU time
SHARED_BYTES, BYTES_PER_WORKER = 256 * MIB, 4 * MIB  # together, what all workers may allocate
_CHECK_SECONDS = 0.1

PUSH = Struct("ii")
OPEN, COMPLETE, FAILED = b"o", b"c", b"f"


def serve(control: socket.socket) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Connection(os.dup(control.fileno())) as setup:
        vocab_size, eos = orjson.loads(setup.recv_bytes())
        tokenizer: LLTokenizer | str
        try:
            tokenizer = LLTokenizer(setup.recv_bytes().decode(), n_vocab=vocab_size, eos_token=eos)
        except ValueError as error:
            tokenizer = f"llguidance cannot use this model's tokenizer: {error}"[:300]
    workers: dict[int, psutil.Process] = {}
    while True:
        control.settimeout(_CHECK_SECONDS if workers else None)
        with contextlib.suppress(TimeoutError):
            request, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not request:
                return
            with Connection(descriptors[0]) as connection:
                if not (pid := os.fork()):
                    try:
                        control.close()
                        _work(connection, tokenizer)
                    finally:
                        os._exit(0)
            workers[pid] = psutil.Process(pid)
        while workers and (pid := os.waitpid(-1, os.WNOHANG)[0]):
            del workers[pid]
        _limit_memory(list(workers.values()))


def _limit_memory(workers: list[psutil.Process]) -> None:
    """Kills the largest worker if all together have grown too much since they were forked."""
    inherited = psutil.Process().memory_info().rss
    growth = {worker: max(0, worker.memory_info().rss - inherited) for worker in workers}
    if sum(growth.values()) > SHARED_BYTES + BYTES_PER_WORKER * len(workers):
        max(growth, key=growth.__getitem__).kill()


def _work(connection: Connection, tokenizer: LLTokenizer | str) -> None:
    """Ends with `EOFError` when the engine drops the request. The timer's signal kills it."""
    signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
    grammar = connection.recv_bytes().decode()
    if isinstance(tokenizer, str):  # the reason why there is none
        connection.send_bytes(FAILED + tokenizer.encode())
        return
    start = LLMatcher(tokenizer, grammar, log_level=0)
    connection.send_bytes(_reply(start, OPEN))
    choices: defaultdict[int, LLMatcher] = defaultdict(start.deep_copy)
    while True:
        choice, token = PUSH.unpack(connection.recv_bytes())
        signal.setitimer(signal.ITIMER_PROF, TOKEN_SECONDS)
        matcher = choices[choice]
        matcher.consume_token(token)
        connection.send_bytes(_reply(matcher, COMPLETE if matcher.is_stopped() else OPEN))


def _reply(matcher: LLMatcher, status: bytes) -> bytes:
    mask = matcher.compute_bitmask() if status == OPEN and not matcher.is_error() else b""
    if matcher.is_error():
        return FAILED + matcher.get_error().partition("\n")[0][:300].encode()
    return status + mask


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
