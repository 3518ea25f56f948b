"""Which routes of another server a client may reach, beyond those that Bulkhead has itself."""

import re
from collections.abc import Sequence

from router.config.schema import ROUTE

# These come from the routes of vLLM, SGLang, llama.cpp, Ollama, Triton and transformers serve.
_CLOSED_STEMS = re.compile(r"admin|load|lora|weight|reset|shutdown|profil|cache")
_CLOSED_WORDS = {
    *("abort", "adapter", "add", "blob", "cancel", "checkpoint", "clear", "close", "config"),
    *("configure", "continue", "control", "copy", "corpus", "create", "debug", "delete", "destroy"),
    *("drain", "dump", "dumper", "exec", "exit", "fault", "flush", "freeze", "gc"),
    *("health", "init"),
    *("install", "internal", "key", "kill", "log", "logging", "manage", "management", "memory"),
    *("metric", "pause", "plugin", "prop", "proxy", "pull", "push", "quit", "record", "register"),
    *("release", "remove", "repository", "restart", "restore", "resume", "rpc", "save", "scale"),
    *("scaling", "session", "set", "setting", "sleep", "slot", "slow", "start", "stop", "switch"),
    *("terminate", "tool", "trace", "update", "wake", "wakeup"),
}
_INFERENCE = {"predict", "infer", "generate", "explain"}


def is_open(path: str, stated: Sequence[str] | None) -> bool:
    """`stated` is the model's `routes`. Without it, a route is judged by the words of its path."""
    if stated is not None:
        return path in stated
    if not re.fullmatch(ROUTE, path) or _CLOSED_STEMS.search(path.lower()):
        return False
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path)}
    words |= {word.removesuffix("s") for word in words}
    return not words & _CLOSED_WORDS and ("model" not in words or bool(words & _INFERENCE))
