"""The kernels on hardware that the test machine may not have."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_triton_kernel_compiles(capability):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, HERE / "compile_for_gpus.py", capability]
    compiled = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    assert set(compiled.stdout.split()) == {
        *("attend", "merge", "linear_int8", "rms_norm", "rotary_write", "sample", "silu_mul")
    }


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_cpu_kernels_agree_with_the_reference_on_avx2():
    env = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", HERE / "test_against_reference.py", "-qk", "cpu"]
    assert subprocess.run(command, env=env).returncode == 0
