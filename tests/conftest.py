import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():  # before anything has imported Triton
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # tests run side by side, and spinning thread pools would fight

from tests.support.models import FaultyModel, make_model  # noqa: E402
from tests.support.server import Server  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Llama. Tests must not change it."""
    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for many tests, each of which brings its own models with `use`."""
    with Server(tmp_path_factory.mktemp("server"), {}, devices={"cpu": {"memory": "10GiB"}}) as one:
        yield one


@pytest.fixture
def faulty(tmp_path):
    return FaultyModel(tmp_path / "faulty", delay=0.005)


@pytest.fixture(scope="session")
def gpu_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("gpu"), {}, defaults={"device": "cuda:0"}) as one:
        yield one
