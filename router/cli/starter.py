"""A config file for some models: the one that `init` writes, and that `serve MODEL` runs."""

from collections.abc import Sequence
from pathlib import Path

from router.cli.output import CommandError
from router.cli.server_entries import Engine, server_entry
from router.config.document import ConfigError, quoted

_DEFAULT_MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
}
_HEAD = """\
# Check this file with `bulkhead check`, and run it with `bulkhead serve`.
# Saving it applies the changes to the running server. `bulkhead schema` describes every key.

host: 127.0.0.1
port: 8000
# api_keys: ${BULKHEAD_API_KEY}       # clients need one; set it before you change the host
# admin_keys: ${BULKHEAD_ADMIN_KEY}   # for /admin, /metrics and the dashboard

# Clients ask for a model by its name here. `model` is a hub id, a GGUF such as org/repo:Q4_K_M, or
# the path of a folder or a GGUF file, relative to this file.
models:
"""
_OPTIONS = """\
    # device: cuda:0         # or cpu; by default, the GPU with the most memory free
    # memory_fraction: 0.3   # its share of the device; by default, computed from the weights
    # max_model_len: 4096    # the context, in tokens
    # quantization: int8     # or int4: half, or a third, of the memory for the weights
    # replicas: 2            # more engines; those on one device share their weights
    # aliases: [my-alias]    # more names for clients
    # adapters: {support: ./loras/support}   # LoRA adapters, each a model name of its own
    # on_demand: true        # load at the first request, and take turns with other such models
    # ttl: 10m               # unload when idle for this long
"""


def is_config(argument: str) -> bool:
    """Whether an argument of `serve` names a config file, and not a model."""
    path = Path(argument)
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return True
    is_gguf = path.suffix.lower() == ".gguf" or path.name.startswith("sha256-")  # as Ollama's are
    return path.exists() and not path.is_dir() and not is_gguf


def starter_text(models: Sequence[str], engine: Engine | None = None) -> str:
    """Each model is named as it was given."""
    if engine:
        if not models:
            raise ConfigError(f"--engine {engine} needs a model: a hub id or a path.")
        sources = {name: _source(name) for name in models}
        return _HEAD + "".join(
            f"  {quoted(name, is_key=True)}:\n{server_entry(engine, source, len(sources))}"
            for name, source in sources.items()
        )
    entries = [
        f"  {quoted(name, is_key=True)}:\n    model: {quoted(source)}\n"
        for name, source in ({m: _source(m) for m in models} or _DEFAULT_MODELS).items()
    ]
    return _HEAD + entries[0] + _OPTIONS + "".join(entries[1:])


def init(path: Path, models: Sequence[str], engine: Engine | None = None) -> None:
    """Never replaces a file."""
    text = starter_text(models, engine)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from error
    print(f"Wrote {path}. Next: bulkhead serve {path}")


def _source(model: str) -> str:
    """A path is made absolute, because the config file may be anywhere."""
    path, _, tag = model.rpartition(":")
    is_path = Path(model).exists() or model.startswith(".") or (path and Path(path).is_dir())
    is_path = is_path or (not path and tag.lower().endswith(".gguf"))
    return str(Path(model).absolute()) if is_path else model
