"""Devices, cores, and what a model needs."""

import os
import re
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_share import devices
from gpu_share.cores import CoreShares
from gpu_share.footprint import DoesNotFit, Footprint
from gpu_share.sizes import GIB, MIB

FOOTPRINT = Footprint(GIB, 500 * MIB, 12 * MIB, MIB // 4, 8192, False, 32)


def test_the_models_own_context_is_lowered_to_fit():
    assert FOOTPRINT.fit(2 * GIB)[:2] == (2048, 2048)
    assert FOOTPRINT.fit(FOOTPRINT.default_share())[:2] == (17408, 8192)


@given(
    per_token=st.sampled_from([0, 1024, MIB // 4]),
    per_slot=st.sampled_from([MIB, 150 * MIB, GIB]),
    fixed=st.booleans(),
    spare=st.integers(0, 40 * GIB),
)
def test_a_share_is_divided_without_overcommitting(per_token, per_slot, fixed, spare):
    own = replace(
        FOOTPRINT, bytes_per_token=per_token, bytes_per_slot=per_slot, context_is_fixed=fixed
    )
    budget = own.share_for(8192 if fixed else 256) + spare
    tokens, context, slots = own.fit(budget)
    assert own.share_for(tokens, slots) <= budget
    assert tokens >= context >= (8192 if fixed else 256)
    assert own.fit(own.default_share()).context == 8192
    assert own.fit(own.default_share()).slots >= 4


def test_a_context_that_was_asked_for_is_never_lowered_and_the_advice_works():
    fixed = replace(FOOTPRINT, context_is_fixed=True)
    with pytest.raises(DoesNotFit, match="or max_model_len: 2048 or less") as refusal:
        fixed.fit(2 * GIB)
    advised = int(re.search(r"memory: (\d+)MiB", str(refusal.value))[1])
    assert fixed.fit(advised * MIB)[1] == 8192


V1 = "4:memory:{0}\n2:cpu,cpuacct:{0}\n1:cpuset:/\n0::/"
V1_LIMITS = {
    "memory/{}/memory.limit_in_bytes": GIB,
    "cpu/{}/cpu.cfs_quota_us": 150000,
    "cpu/{}/cpu.cfs_period_us": 100000,
}
V2_LIMITS = {"unified/{}/memory.max": GIB, "unified/{}/cpu.max": "150000 100000"}
UNLIMITED = {
    "memory/{}/memory.limit_in_bytes": (1 << 63) - 4096,
    "cpu/{}/cpu.cfs_quota_us": -1,
    "cpu/{}/cpu.cfs_period_us": 100000,
    "unified/{}/memory.max": "max",
    "unified/{}/cpu.max": "max 100000",
    **{f"{mount}/{{}}/cgroup.procs": os.getpid() for mount in ("memory", "cpu", "unified")},
}


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """Returns the memory and the cores found on a large machine that has these cgroup files."""
    monkeypatch.setattr(devices, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))

    def found(membership, root, *groups):
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(
            f"1 0 0:1 / / rw - ext4 /dev/vda rw\n"
            f"2 1 0:2 {root} {tmp_path}/c\\040g/memory rw shared:1 - cgroup cgroup rw,memory\n"
            f"3 1 0:3 {root} {tmp_path}/c\\040g/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"4 1 0:4 {root} {tmp_path}/c\\040g/unified rw - cgroup2 cgroup2 rw\n"
        )
        for group, files in groups:
            for name, value in files.items():
                path = tmp_path / "c g" / name.format(group)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{value}\n")
        return devices.detect_devices()["cpu"].memory, devices.usable_cores()

    return found


@pytest.mark.parametrize(("form", "files"), [(V1, V1_LIMITS), ("0::{}", V2_LIMITS)], ids=["1", "2"])
@pytest.mark.parametrize(
    ("own", "root", "folder", "limited", "applies"),
    [
        pytest.param("/a/b", "/", "a/b", "a/b", True, id="its own group"),
        pytest.param("/a/b", "/", "a/b", "a", True, id="an ancestor"),
        pytest.param("/a/b", "/", "a/b", "a/c", False, id="a sibling"),
        pytest.param("/", "/", ".", ".", True, id="a namespace"),
        pytest.param("/docker/x/b", "/docker/x", "b", "b", True, id="a mounted subtree"),
        pytest.param("/", "/../..", "a/b", "a", True, id="a namespace with the host's mount"),
    ],
)
def test_a_cgroups_limits_replace_the_machines(
    limits, form, files, own, root, folder, limited, applies
):
    found = limits(form.format(own), root, (folder, UNLIMITED), (limited, files))
    assert found == ((GIB, 2) if applies else (64 * GIB, 16))


def test_version_1_reports_the_memory_limit_of_a_hidden_ancestor(limits):
    stat = {"memory/{}/memory.stat": f"rss 5\nhierarchical_memory_limit {GIB}"}
    assert limits(V1.format("/"), "/", (".", UNLIMITED | stat)) == (GIB, 16)


def test_busy_engines_split_the_cores_and_are_told_of_changes():
    cores, told = CoreShares(5), []
    cores.set_busy("a", True, lambda: told.append(cores))
    assert (cores.threads("a"), told) == (5, [])
    cores.set_busy("b", True, list)
    assert (cores.threads("a"), cores.threads("b"), len(told)) == (3, 2, 1)
    cores.set_busy("b", False, list)
    assert (cores.threads("a"), len(told)) == (5, 2)
