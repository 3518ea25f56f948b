"""Turns a file into a checked configuration, or into errors with file and line."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gpu_share.devices import Device, detect_devices
from gpu_share.footprint import DoesNotFit
from gpu_share.ledger import Share, check_fits
from router.config.document import ConfigError, Document, Location, read_source
from router.config.schema import Config, Defaults, DeviceConfig, ModelConfig

_EXAMPLE = "models:\n  chat:\n    model: HuggingFaceTB/SmolLM2-360M-Instruct"
_KEYS_ELSEWHERE = {  # as vLLM, llama.cpp and Ollama call them
    "gpu_memory_utilization": "memory_fraction",
    "served_model_name": "aliases",
    "ctx_size": "max_model_len",
    "n_ctx": "max_model_len",
    "num_ctx": "max_model_len",
    "parallel": "max_num_seqs",
    "keep_alive": "ttl",
    "path": "model",
}


def load_config(
    path: Path, devices: Mapping[str, Device] | None = None
) -> tuple[Config, Mapping[str, Device]]:
    """The file, with defaults merged and devices resolved. Raises `ConfigError`.

    A running router passes its `devices`, which cannot change; otherwise they are detected.
    """
    document = Document(path, read_source(path))
    config = _validate(document)
    devices = devices or _devices(config, document)
    automatic = next((name for name, device in devices.items() if device.uuid), "cpu")
    models = {}
    for name, entry in config.models.items():
        entry = entry.over(config.defaults)
        if entry.device == "auto":
            entry = entry.model_copy(update={"device": automatic})
        if entry.device not in devices:
            raise document.error(
                _origin(document, name, "device"),
                f"{name}: there is no {entry.device} that torch can use, only {', '.join(devices)}",
            )
        models[name] = entry
    _check_names(models, document)
    _check_shares(models, devices, document)
    state_dir = path.absolute().parent / os.path.expanduser(config.state_dir)
    return config.model_copy(update={"models": models, "state_dir": state_dir}), devices


def stated_share(entry: ModelConfig, devices: Mapping[str, Device]) -> Share | None:
    total = devices[entry.device].memory
    size = entry.memory or (entry.memory_fraction and max(1, int(entry.memory_fraction * total)))
    return Share(entry.device, int(size), entry.on_demand) if size else None


def _validate(document: Document) -> Config:
    if not isinstance(document.data, dict) or not document.data:
        found = "is empty" if not document.data else "must be a mapping at the top"
        raise document.error((), f"the file {found}. The smallest that works is:\n\n{_EXAMPLE}")
    try:
        return Config.model_validate(document.data)
    except ValidationError as error:
        problems = error.errors(include_url=False)
        # A misspelt key is also a missing one: report the cause alone.
        misspelt = {p["loc"][:-1] for p in problems if p["type"] == "extra_forbidden"}
        lines = [
            str(document.error(problem["loc"], _explain(problem)))
            for problem in problems
            if not (problem["type"] == "missing" and problem["loc"][:-1] in misspelt)
        ]
        raise ConfigError("\n".join(lines[:20])) from None


def _explain(problem: ErrorDetails) -> str:
    location = tuple(part for part in problem["loc"] if part != "[key]")
    path = ".".join(str(part) if str(part).isprintable() else repr(part) for part in location)
    if problem["type"] == "extra_forbidden":
        return _unknown_key(location)
    if problem["type"] == "missing":
        return f"{path} is missing"
    if problem["type"] == "value_error":
        return f"{path}: {problem['msg'].removeprefix('Value error, ')}"
    if problem["type"] in ("dict_type", "model_type"):
        return f"{path}: must be a mapping of names to values, each indented on its own line"
    secret = {"api_keys", "admin_keys", "env"} & set(location)
    shown = isinstance(problem["input"], str) and not secret
    given = f", not {problem['input'][:80]!r}" if shown else ""
    return f"{path}: {problem['msg'].removeprefix('Input ')}{given}"


def _unknown_key(location: Location) -> str:
    key = str(location[-1])
    sections: dict[str, type[BaseModel]]
    sections = {"models": ModelConfig, "defaults": Defaults, "devices": DeviceConfig}
    known = list(sections[str(location[0])].model_fields if location[1:] else Config.model_fields)
    spelt = key.lower().replace("-", "_")
    spelt = _KEYS_ELSEWHERE.get(spelt, spelt)
    if spelt not in known and spelt in Config.model_fields:
        return f"{key!r} belongs at the top level of the file, not under {location[-2]!r}"
    if spelt not in known and spelt in ModelConfig.model_fields:
        return f"{key!r} belongs under a model's name, inside 'models'"
    if nearest := difflib.get_close_matches(spelt, known, n=1):
        return f"unknown key {key!r}; did you mean {nearest[0]!r}?"
    return f"unknown key {key!r}; the keys here are {', '.join(known)}"


def _devices(config: Config, document: Document) -> dict[str, Device]:
    devices = detect_devices()
    for name, stated in config.devices.items():
        if name == "auto":
            raise document.error(("devices", name), "devices: name cpu or cuda:N, not auto")
        devices[name] = replace(devices.get(name, Device(name, 0)), memory=stated.memory)
    return devices


def _origin(document: Document, name: str, *keys: str) -> Location:
    """Where a model's key was written: in its own entry, or under `defaults`."""
    places = [(*section, key) for section in (("models", name), ("defaults",)) for key in keys]
    return next((place for place in places if place in document), ("models", name))


def _check_names(models: Mapping[str, ModelConfig], document: Document) -> None:
    owners = {name: name for name in models}
    for name, entry in models.items():
        for index, alias in enumerate(entry.aliases):
            if (owner := owners.setdefault(alias, name)) != name:
                raise document.error(
                    ("models", name, "aliases", index),
                    f"the alias {alias!r} of {name!r} already names the model {owner!r}",
                )


def _check_shares(
    models: Mapping[str, ModelConfig], devices: Mapping[str, Device], document: Document
) -> None:
    claims = {name: [s] for name, entry in models.items() if (s := stated_share(entry, devices))}
    for device in devices.values():
        try:
            check_fits(device.name, device.memory, claims)
        except DoesNotFit as error:
            last = [name for name, (share,) in claims.items() if share.device == device.name][-1]
            place = _origin(document, last, "memory_fraction", "memory")
            raise document.error(place, str(error)) from None
