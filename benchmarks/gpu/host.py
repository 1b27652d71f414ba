"""What the host contributes: the loader's scaling over threads, and the stall of a save."""

import tempfile
import time
from functools import partial

import torch
from torch import nn

from core_runner import SupervisedRunner
from gpu.data import prepare_files
from gpu.timing import DEVICE, IS_SMALL, ROUND_COUNT, call_in_process, synchronize
from harness import OURS, Result, time_contenders
from thread_scaling import TABLE_OPTIONS, create_scaling_results, time_thread_counts


def measure_threads():
    for title, (name, options) in TABLE_OPTIONS.items():
        pinned_options = options | {"pin_memory": not IS_SMALL}
        rates = call_in_process(partial(time_thread_counts, prepare_files(name), pinned_options))
        yield from create_scaling_results(title, rates)


class SaveStalls:
    """Requests a save once the previous one is committed, and times the step that follows."""

    def __init__(self):
        self.seconds, self._requested_at, self._is_saving = [], None, False

    def on_step_end(self, runner):
        synchronize()
        if self._requested_at is not None:
            self.seconds.append(time.perf_counter() - self._requested_at)
            self._requested_at = None
        if len(self.seconds) > ROUND_COUNT:
            runner.request_stop()
        elif not self._is_saving:
            self._requested_at, self._is_saving = time.perf_counter(), True
            runner.request_checkpoint()

    def on_checkpoint(self, runner):
        self._is_saving = False


def measure_save_stalls():
    width = 64 if IS_SMALL else 4096
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(5))).to(DEVICE)
    optimizer, stalls = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), SaveStalls()
    with tempfile.TemporaryDirectory() as logdir:
        SupervisedRunner(model, DEVICE).train(
            loaders={"train": [(torch.randn(8, width), torch.randn(8, width))] * 10**6},
            criterion=nn.MSELoss(),
            optimizer=optimizer,
            callbacks=[stalls],
            logdir=logdir,
            background_saves=True,
            verbose=False,
        )
    moments = [x for state in optimizer.state.values() for x in state.values() if x.ndim]
    tensors = [*model.state_dict().values(), *moments]
    buffers = [torch.zeros_like(tensor, device="cpu") for tensor in tensors]
    copies = {"a copy into pageable buffers": lambda: [*map(torch.Tensor.copy_, buffers, tensors)]}
    return {
        OURS: min(stalls.seconds[1:]),
        **time_contenders(copies),
    }  # The first save allocates its buffers.


def measure_saving():
    milliseconds = {name: 1e3 * x for name, x in call_in_process(measure_save_stalls).items()}
    yield Result("Stall of a background save of 1 GB", "ms", milliseconds, target=0)
