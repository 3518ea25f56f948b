"""Devices, cores, and what a model needs."""

import re
from dataclasses import replace

import pytest

from gpu_share import devices
from gpu_share.cores import CoreShares
from gpu_share.footprint import DoesNotFit, Footprint
from gpu_share.sizes import GIB, MIB

FOOTPRINT = Footprint(GIB, 500 * MIB, 12 * MIB, MIB // 4, 8192, False, 32)


def test_the_models_own_context_is_lowered_to_fit():
    assert FOOTPRINT.fit(2 * GIB) == (2048, 2048)
    assert FOOTPRINT.fit(FOOTPRINT.default_share()) == (17408, 8192)


def test_a_context_that_was_asked_for_is_never_lowered_and_the_advice_works():
    fixed = replace(FOOTPRINT, context_is_fixed=True)
    with pytest.raises(DoesNotFit, match="or max_model_len: 2048 or less") as refusal:
        fixed.fit(2 * GIB)
    advised = int(re.search(r"memory: (\d+)MiB", str(refusal.value))[1])
    assert fixed.fit(advised * MIB)[1] == 8192


def test_a_containers_limits_replace_the_machines(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert devices.detect_devices()["cpu"].memory > GIB
    (tmp_path / "memory.max").write_text(f"{GIB}\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert (devices.detect_devices()["cpu"].memory, devices.usable_cores()) == (GIB, 1)


def test_busy_engines_split_the_cores_and_are_told_of_changes():
    cores, told = CoreShares(5), []
    cores.set_busy("a", True, lambda: told.append(cores))
    assert (cores.threads("a"), told) == (5, [])
    cores.set_busy("b", True, list)
    assert (cores.threads("a"), cores.threads("b"), len(told)) == (3, 2, 1)
    cores.set_busy("b", False, list)
    assert (cores.threads("a"), len(told)) == (5, 2)
