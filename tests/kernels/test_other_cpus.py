"""The CPU kernels on hardware that the test machine may not have."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.slow
def test_cpu_kernels_agree_with_the_reference_on_avx2():
    env = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", HERE / "test_against_reference.py", "-qk", "cpu"]
    assert subprocess.run(command, env=env).returncode == 0
