import importlib.util
import os

import jax
import pytest

from seqjax.engine.backends.cpu import call
from seqjax.engine.backends.pallas import gpu

# XLA's older emitters compile faster, and compiling is most of the work.
# With XLA_FLAGS set and empty, the tests compile as a user's program does.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
jax.config.update("jax_num_cpu_devices", 8)
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


# Examples cannot skip themselves. These need a library from the extra `peers`.
EXAMPLES_OF_PEERS = {
    "seqjax.interop.keras.from_keras": ["keras"],
    "seqjax.interop.torch_export.to_torch": ["torch"],
    "seqjax.interop.torch_import.from_torch": ["torch"],
    "test_page[deployment]": ["jax2onnx"],
    "test_page[interop]": ["torch", "onnxruntime"],
    "test_page[recipes]": ["equinox", "haiku"],
}


# Whole runs of the tasks and the manual, the broad sweeps of steps, and tests that start many processes.
LONG_FILES = (
    "test_task_",
    "test_docs",
    "test_literature",
    "test_fuzz",
    "test_kernel_service",
    "test_faults",
    "test_mixers_checked",
)


def pytest_collection_modifyitems(items):
    for item in items:
        is_long = item.path.name.startswith(LONG_FILES) or item.get_closest_marker("long")
        if is_long and not os.environ.get("SEQJAX_LONG_TESTS"):
            item.add_marker(pytest.mark.skip("needs SEQJAX_LONG_TESTS=1"))
        for peer in EXAMPLES_OF_PEERS.get(item.name, []):
            if importlib.util.find_spec(peer) is None:
                item.add_marker(pytest.mark.skip(f"could not import {peer!r}"))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def default_implementation(monkeypatch):
    monkeypatch.delenv("SEQJAX_IMPLEMENTATION", raising=False)


@pytest.fixture(params=["scan", "xla", "fused"] + ["gpu-kernel"] * (jax.default_backend() == "gpu"))
def implementation(request, monkeypatch):
    """Runs a test on every implementation: "fused" on the CPU, and the GPU's kernel wherever it can serve."""
    on_cpu = request.param == "fused" or "on_cpu" in request.fixturenames
    if request.param == "gpu-kernel":
        if on_cpu:
            pytest.skip("this test runs on the CPU")
        monkeypatch.setattr(gpu, "is_faster", lambda *_: True)
    with jax.default_device(jax.devices("cpu" if on_cpu else None)[0]):
        yield None if request.param == "gpu-kernel" else request.param


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def divisions(monkeypatch):
    """A list that gains the `Settings` of each CPU kernel that is lowered."""
    found, count = [], call.workspace_count
    monkeypatch.setattr(
        call, "workspace_count", lambda settings, tracks: found.append(settings) or count(settings, tracks)
    )
    return found


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles a program."""
    events = []

    def listener(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)
