"""State that the caller owns is the same after a call as before it."""

import random

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import HookCallback, SampleDataset, create_batches, create_network, fit

from core_runner import SupervisedRunner


def seed_generators():
    random.seed(7)
    np.random.seed(7)  # noqa: NPY002
    torch.manual_seed(7)


def draw_numbers(_=None):
    return random.random(), np.random.rand(), torch.rand(()).item()  # noqa: NPY002


def test_train_restores_global_generators(tmp_path):
    def fail(_):
        raise KeyError("from a callback")

    model, options = create_network(), {"logdir": tmp_path, "resume": "auto"}
    seed_generators()
    expected = [draw_numbers() for _ in range(3)]
    seed_generators()
    for num_epochs in (1, 2):  # The second call resumes.
        fit(
            model=model,
            callbacks=[HookCallback(step_end=draw_numbers)],
            num_epochs=num_epochs,
            **options,
        )
        assert draw_numbers() == expected[num_epochs - 1]
    with pytest.raises(KeyError, match="from a callback"):
        fit(model=model, callbacks=[HookCallback(step_end=fail)])
    assert draw_numbers() == expected[2]


@pytest.mark.filterwarnings("ignore:This process .* multi-threaded", "ignore:'set_vital'")
def test_train_restores_worker_init_fn_of_torchdata_loader():
    options = {"num_workers": 1, "multiprocessing_context": "fork", "worker_init_fn": abs}
    loader = StatefulDataLoader(SampleDataset(4), 2, **options)
    assert fit({"train": loader}).step == 2
    assert loader.worker_init_fn is abs


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_train_restores_current_cuda_device():
    indices = []
    record_index = HookCallback(step_end=lambda _: indices.append(torch.cuda.current_device()))
    with torch.cuda.device(0):
        fit(runner=SupervisedRunner(device="cuda:1"), callbacks=[record_index])
        assert (set(indices), torch.cuda.current_device()) == ({1}, 0)


def test_loaders_attribute_is_read_only():
    def replace_loaders(runner):
        with pytest.raises(TypeError):
            runner.loaders["train"] = create_batches(2)
        with pytest.raises(AttributeError):
            runner.loaders = {"train": create_batches(2)}

    loaders = {"train": create_batches(4)}
    assert fit(loaders, callbacks=[HookCallback(epoch_start=replace_loaders)]).loaders == loaders
