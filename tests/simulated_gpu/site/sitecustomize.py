"""Puts this process on the simulated GPU. Python imports this at start, if it is on the path."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))
os.environ["TRITON_INTERPRET"] = "1"

from tests.simulated_gpu import card

card.install()
if "engine_proc.process.forkserver" in sys.orig_argv:
    from tests.simulated_gpu import runtime

    runtime.install()
    os.register_at_fork(after_in_child=runtime.simulating().__enter__)
