import importlib.util
import logging
import os
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

# A package that is not installed comes from the checkout, so plain pytest needs no installer.
for source in sorted(Path(__file__).parents[1].glob("packages/*/src")):
    if importlib.util.find_spec(source.parent.name.replace("-", "_")) is None:
        sys.path.append(str(source))
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join([*inherited, str(source)])


def pytest_addoption(parser):
    devices = ["cpu", "standin", "cuda"]
    parser.addoption("--device", choices=devices, default="cpu", help="where to train")
    parser.addoption("--namespaces", action="store_true", help="also make network namespaces")


def pytest_configure(config):
    if config.getoption("device") == "standin":
        importlib.import_module("stand_in_device")
    if config.getoption("device") == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError("--device=cuda needs a GPU, and torch finds none")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def pytest_collection_modifyitems(config, items):
    """On the stand-in device, select only the tests whose result the device can change."""
    if config.getoption("device") == "standin":
        items[:] = [
            item
            for item in items
            if "device" in item.fixturenames and "ranks_device" not in item.fixturenames
        ]


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def stand_in(device):
    """The stand-in device's module. Registering a device changes torch for the whole process."""
    if device != "standin":
        pytest.skip("needs --device=standin")
    return importlib.import_module("stand_in_device")


@pytest.fixture(scope="session")
def accelerator(device):
    if device == "cpu":
        pytest.skip("needs --device=standin or --device=cuda")


@pytest.fixture(scope="session")
def cuda(device):
    if device != "cuda":
        pytest.skip("needs --device=cuda")


@pytest.fixture
def default_algorithms(monkeypatch):
    """Restore torch's default settings, for the tests that pass `deterministic`."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(was_enabled)


@pytest.fixture
def kernels(device, monkeypatch):
    """Lets `compile=True` work on the stand-in, where a traced step runs operation by operation."""
    if device == "standin":
        # pytest gives a handler to each logger that does not propagate, and torch then logs steps.
        monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
        monkeypatch.setattr(
            "core_runner._step.compiled.torch_internals.inductor.generate_code",
            lambda graph, inputs: torch.no_grad()(graph.forward),
        )


@pytest.fixture
def replays(device, monkeypatch):
    """Return a list to which each replay appends its graph's id."""
    graph_class, graph_ids = torch.get_device_module(device).CUDAGraph, []
    replay = graph_class.replay
    monkeypatch.setattr(graph_class, "replay", lambda x: graph_ids.append(id(x)) or replay(x))
    return graph_ids


@contextmanager
def _record_cuda_syncs():
    with warnings.catch_warnings(record=True) as syncs:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(scope="session")
def host_syncs(device):
    """Return a context manager that records each host synchronization in a list."""
    if device == "cpu":
        pytest.skip("the CPU is never waited for")
    if device == "cuda":
        return _record_cuda_syncs
    return importlib.import_module("stand_in_device").host_syncs


@pytest.fixture(scope="session")
def ranks_device(device):
    """The device for tests of up to four ranks. NCCL refuses two ranks on one GPU."""
    return device if device == "cuda" and torch.cuda.device_count() >= 4 else "cpu"


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The Parquet directory that training.py trains on."""
    from training import write_parquet  # Imported late, since `sys.path` is extended above.

    return write_parquet(tmp_path_factory.mktemp("data"))
