"""Fetches a model's files, works out its share, and checks that it fits in that."""

import os
from collections.abc import Mapping
from pathlib import Path

from structlog.typing import FilteringBoundLogger

from engine_proc.protocol import EngineSpec
from gpu_share.devices import Device
from gpu_share.footprint import DoesNotFit, Needs, detect_kind, estimate, resolve_dtype
from router.backends.download import LoadFailed
from router.backends.handle import CommandSpec
from router.config.schema import ModelConfig
from router.config.shares import candidates, shares_on, stated_size, why_no_candidate
from router.planning.files import Files, find_files
from router.planning.spec import ReplicaSpec


async def prepare(
    entry: ModelConfig,
    base: Path,
    devices: Mapping[str, Device],
    log: FilteringBoundLogger,
    *,
    weights: bool = True,
) -> ReplicaSpec:
    """Returns a spec for the largest device that the model may use. `replicate` then places it.

    `base` is the config file's folder. Raises `LoadFailed`, whatever is wrong with the files.
    """
    try:
        return await _prepare(entry, base, devices, log, weights)
    except (LoadFailed, DoesNotFit) as error:
        raise LoadFailed(str(error)) from error
    except Exception as error:  # a checkpoint's JSON may hold anything, such as null for a table
        raise LoadFailed(f"its files cannot be understood: {error!r}") from error


async def _prepare(
    entry: ModelConfig,
    base: Path,
    devices: Mapping[str, Device],
    log: FilteringBoundLogger,
    weights: bool,
) -> ReplicaSpec:
    env = {name: value.get_secret_value() for name, value in entry.env.items()}
    files = None if entry.command else await find_files(entry, base, env, log, weights=weights)
    if not (groups := candidates(entry, devices)):
        raise LoadFailed(why_no_candidate(entry, devices))
    group = max(groups, key=lambda group: group[0].memory)
    device = group[0]
    sequences = entry.max_num_seqs or (256 if device.is_cuda else 32)
    spec: EngineSpec | CommandSpec
    if files:
        spec = _engine_spec(entry, base, files, device, sequences)
    else:
        arguments, budget = tuple(entry.command or ()), stated_size(entry, device) or 0
        spec = CommandSpec(arguments, entry.model, str(base), group, budget, sequences)
    share, *further = shares_on(group, entry, spec.budget)
    return ReplicaSpec(spec, share, env, further_shares=tuple(further))


def _engine_spec(
    entry: ModelConfig, base: Path, files: Files, device: Device, sequences: int
) -> EngineSpec:
    needs = Needs(
        kind=detect_kind(files.config, files.snapshot.stamps),
        cuda=device.is_cuda,
        dtype=resolve_dtype(entry.dtype, files.tensors),
        int8=entry.quantization == "int8",
        own_code=entry.trust_remote_code,
        max_model_len=entry.max_model_len,
        max_num_seqs=sequences,
        max_num_batched_tokens=entry.max_num_batched_tokens or (4096 if device.is_cuda else 512),
    )
    try:
        footprint = estimate(files.config, files.tensors, needs)
        budget = stated_size(entry, device) or footprint.default_share()
        footprint.fit(budget)
    except (ArithmeticError, TypeError) as error:
        raise LoadFailed(f"the sizes in its config.json make no sense: {error}") from error
    return EngineSpec(
        snapshot=files.snapshot,
        kind=needs.kind,
        device=device,
        budget=budget,
        footprint=footprint,
        dtype=needs.dtype,
        stored_dtype=resolve_dtype("auto", files.tensors),
        int8=needs.int8,
        max_num_seqs=needs.max_num_seqs,
        max_num_batched_tokens=needs.max_num_batched_tokens,
        trust_remote_code=entry.trust_remote_code,
        chat_template=_chat_template(entry.chat_template, base),
    )


def _chat_template(value: str | None, base: Path) -> str | None:
    if value is None or "{{" in value or "{%" in value:
        return value
    path = base / os.path.expanduser(value)
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LoadFailed(f"chat_template is neither Jinja nor a readable file: {error}") from error
