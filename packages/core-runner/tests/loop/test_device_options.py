"""`deterministic` and `cuda_graph` on the CPU. The integration tests run them on a device."""

import os
from contextlib import suppress

import pytest
import torch

from core_runner import SupervisedRunner


def train_linear_model(**options):
    model = torch.nn.Linear(2, 1)
    SupervisedRunner(model, "cpu").train(
        loaders={"train": [(torch.ones(4, 2), torch.ones(4, 1))]},
        criterion=torch.nn.MSELoss(),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        verbose=False,
        **options,
    )


def get_settings():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.benchmark,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    )


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("initial", [(False, False, True, None), (True, True, False, ":16:8")])
def test_deterministic_holds_for_call_only(initial, fails, monkeypatch, request):
    is_enabled, warn_only, benchmark, workspace = initial
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    if workspace:
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", workspace)
    seen = []

    class Watch:
        def on_batch_end(self, runner):
            seen.append(get_settings())
            if fails:
                raise ZeroDivisionError

    with suppress(ZeroDivisionError):
        train_linear_model(deterministic=True, callbacks=[Watch()])
    assert seen == [(True, False, False, workspace)]
    assert get_settings() == initial


def test_cuda_graph_without_compile_is_refused():
    with pytest.raises(ValueError, match="pass compile=True too"):
        train_linear_model(cuda_graph=True)


def test_warnings_of_operators_in_generated_code_are_recorded():
    """On CUDA, such a warning is what shows that a kernel synchronizes and cannot be captured."""
    from core_runner._step.compiled.torch_internals.capture_support import call_recording_warnings

    def compute_variance():
        torch.ops.aten.var.correction(torch.ones(1))

    assert len(call_recording_warnings(compute_variance, ".*degrees of freedom")) == 1
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert call_recording_warnings(compute_variance, ".*synchronizing") == []
