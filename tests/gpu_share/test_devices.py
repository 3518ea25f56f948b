"""Finding GPUs, from the answers that NVML gives on different machines."""

from types import SimpleNamespace

import psutil
import pynvml
import pytest

from gpu_share import devices
from gpu_share.sizes import GIB, MIB
from router.backends.external.process import _visible_devices
from router.config.document import ConfigError
from router.config.load import load_config

NO_PERMISSION = pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
NOT_SUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
MISMATCH = pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)


def card(uuid, memory=80 * GIB, instances=None):
    """`memory` may be the error that asking for it gives. `instances` puts it in MIG mode."""
    return SimpleNamespace(uuid=uuid, memory=memory, instances=instances)


A, B = card("GPU-a"), card("GPU-b")
MIG = card("GPU-m", NO_PERMISSION, {0: card("MIG-x", 10 * GIB), 3: card("MIG-y", 20 * GIB)})


def answer(value):
    if isinstance(value, Exception):
        raise value
    return value


@pytest.fixture
def machine(monkeypatch):
    def install(*cards, visible=None, init=None, torch="2.13.0"):
        missing = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        functions = {
            "nvmlInit": lambda: answer(init),
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": lambda index: answer(cards[index]),
            "nvmlDeviceGetUUID": lambda own: own.uuid,
            "nvmlDeviceGetMigMode": lambda own: answer(
                NOT_SUPPORTED if own.instances is None else [1, 1]
            ),
            "nvmlDeviceGetMaxMigDeviceCount": lambda own: 7,
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda own, index: answer(
                own.instances.get(index, missing)
            ),
            "nvmlDeviceGetMemoryInfo": lambda own, version=None: SimpleNamespace(
                total=answer(own.memory), reserved=480 * MIB
            ),
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, function)
        monkeypatch.setattr(devices.importlib.metadata, "version", lambda name: torch)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return devices.detect_devices()

    return install


@pytest.fixture
def resolve(tmp_path):
    def device_of(device, top=""):
        (tmp_path / "f.yaml").write_text(f"{top}\nmodels: {{m: {{model: x, device: '{device}'}}}}")
        return load_config(tmp_path / "f.yaml")[0].models["m"].device

    return device_of


@pytest.mark.parametrize(
    ("visible", "uuids"),
    [
        (None, ["GPU-a", "GPU-b", "MIG-x", "MIG-y"]),
        ("1,0", ["GPU-b", "GPU-a"]),
        ("GPU-b", ["GPU-b"]),
        ("MIG-y", ["MIG-y"]),
        ("2", ["MIG-x", "MIG-y"]),
        ("", []),
        ("0,-1,1", ["GPU-a"]),
    ],
)
def test_gpus_are_numbered_as_cuda_numbers_them(machine, visible, uuids):
    _, *found = machine(A, B, MIG, visible=visible).values()
    assert [(gpu.name, gpu.uuid) for gpu in found] == [
        (f"cuda:{i}", u) for i, u in enumerate(uuids)
    ]


def test_a_gpus_memory_leaves_out_the_drivers_reserve(machine):
    assert machine(A)["cuda:0"].memory == 80 * GIB - 480 * MIB
    assert machine(MIG, visible="MIG-y")["cuda:0"].memory == 20 * GIB - 480 * MIB


def test_a_gpu_with_no_memory_of_its_own_has_the_hosts(machine, resolve):
    found = machine(card("GPU-gb10", NOT_SUPPORTED))
    assert 0 < found["cuda:0"].memory == found["cpu"].memory <= psutil.virtual_memory().total
    assert resolve("auto") == "cuda:0"


@pytest.mark.parametrize(
    ("cards", "options", "words"),
    [
        ([card("GPU-a", NO_PERMISSION)], {}, "Insufficient Permissions"),
        ([NO_PERMISSION], {}, "Insufficient Permissions"),
        ([card("GPU-m", NO_PERMISSION, {})], {}, "MIG mode"),
        ([A], {"visible": "MIG-gone"}, "names MIG-gone"),
        ([A], {"visible": "GPU-gone"}, "names GPU-gone"),
        ([A], {"init": MISMATCH}, "version mismatch"),
        ([A], {"init": MISMATCH, "visible": "1"}, "version mismatch"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named_and_never_becomes_the_cpu(
    machine, resolve, cards, options, words
):
    machine(*cards, **options)
    assert resolve("cpu") == "cpu"
    for device in ("auto", "cuda"):
        with pytest.raises(ConfigError, match=f"cuda:0 cannot be used: .*{words}"):
            resolve(device)


def test_auto_passes_over_a_broken_gpu_and_a_stated_memory_makes_it_usable(machine, resolve):
    machine(card("GPU-a", NO_PERMISSION), B)
    assert resolve("auto") == "cuda:1"
    assert resolve("cuda:0", "devices: {'cuda:0': {memory: 8GiB}}") == "cuda:0"


@pytest.mark.parametrize(
    ("options", "words"), [({"torch": "2.13.0+cpu"}, "without CUDA"), ({"visible": ""}, "is ''")]
)
def test_a_gpu_that_torch_would_not_see_is_explained(machine, resolve, options, words):
    machine(A, **options)
    assert (resolve("auto"), words in devices.why_no_gpu()) == ("cpu", True)
    with pytest.raises(ConfigError, match=f"no cuda:0 .*{words}"):
        resolve("cuda")


def test_a_command_is_given_its_mig_instance_by_uuid(machine):
    spec = SimpleNamespace(devices=[machine(MIG)["cuda:1"]])
    assert _visible_devices(spec)["CUDA_VISIBLE_DEVICES"] == "MIG-y"
