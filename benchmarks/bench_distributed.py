"""Two ranks over gloo on the CPU, with DDP and with FSDP2, beside a bare loop and peers.

Each case starts this file again under torchrun, where all contenders take turns.
"""

import functools
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from core_runner import SupervisedRunner
from harness import OURS, Result, main

BARE = "a bare loop"
WITH_LOGDIR = "with a logdir"
WITH_CALLBACK = "with a callback"
CRITERION = nn.CrossEntropyLoss()
STEPS, WARM_UP, ROUNDS = 100, 10, 5
WIDTH = 128


def build_network():
    torch.manual_seed(0)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 4))


@functools.cache
def create_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def shard_model(model):
    for module in (*model[:-1:2], model):
        fully_shard(module, mesh=create_mesh())
    return model


def create_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


class Batches:
    """Times the steps from inside, so that no contender's start-up is counted."""

    def __init__(self, rows):
        self.batch = torch.randn(rows, WIDTH), torch.randint(4, (rows,))

    def __len__(self):
        return WARM_UP + STEPS + 1

    def __iter__(self):
        times = []
        for _ in range(len(self)):
            times.append(time.perf_counter())
            self.step_time = (times[-1] - times[: WARM_UP + 1][-1]) / STEPS
            yield self.batch


def train_bare(data, wrap=DistributedDataParallel):
    model = wrap(build_network())
    optimizer = create_optimizer(model)
    for features, targets in data:
        optimizer.zero_grad()
        CRITERION(model(features), targets).backward()
        optimizer.step()


class StepHook:
    """A step hook, which makes the ranks synchronize `elapsed` before each call."""

    def on_step_end(self, runner):
        self.elapsed = runner.elapsed


def train_ours(data, wrap=lambda model: model, **options):
    model = wrap(build_network())
    SupervisedRunner(model, "cpu").train(
        loaders={"train": data},
        criterion=CRITERION,
        optimizer=create_optimizer(model),
        divided=["train"],
        verbose=False,
        **options,
    )


def train_ours_with_logdir(data, **options):
    """Train with a `logdir`, so that the ranks also exchange loader failures in each step."""
    with tempfile.TemporaryDirectory() as directory:
        box = [directory]
        dist.broadcast_object_list(box)
        train_ours(data, logdir=box[0], **options)


def train_lightning(data, shard=False):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build_network()

        def configure_model(self):
            if shard:
                shard_model(self.model)

        def training_step(self, batch, _):
            return CRITERION(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return create_optimizer(self)

    strategy = ModelParallelStrategy(2, 1) if shard else "ddp"
    options = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "barebones": True}
    lightning.Trainer(max_epochs=1, **options).fit(Lit(), data)


def train_accelerate(data, shard=False):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), build_network()
    if shard:  # Accelerate's FSDP setup needs a GPU, so it receives a sharded model.
        optimizer = accelerator.prepare(create_optimizer(shard_model(model)))
    else:
        model, optimizer = accelerator.prepare(model, create_optimizer(model))
        if not isinstance(model, DistributedDataParallel):
            raise RuntimeError("Accelerate is not reducing gradients")
    for features, targets in data:
        optimizer.zero_grad()
        accelerator.backward(CRITERION(model(features), targets))
        optimizer.step()


def find_batch_size(seconds):
    """Return the batch size at which a step without gradient reduction takes `seconds`."""
    rows = 512
    for _ in range(2):
        train_bare(data := Batches(rows), wrap=lambda model: model)
        rows = round(rows * seconds / data.step_time)
    box = [rows]
    dist.broadcast_object_list(box)
    return box[0]


CONTENDERS = {
    "DDP": {
        BARE: train_bare,
        OURS: train_ours,
        WITH_CALLBACK: functools.partial(train_ours, callbacks=[StepHook()]),
        WITH_LOGDIR: train_ours_with_logdir,
        "Lightning": train_lightning,
        "Accelerate": train_accelerate,
    },
    "FSDP2": {
        BARE: functools.partial(train_bare, wrap=shard_model),
        OURS: functools.partial(train_ours, wrap=shard_model),
        WITH_LOGDIR: functools.partial(train_ours_with_logdir, wrap=shard_model),
        "Lightning": functools.partial(train_lightning, shard=True),
        "Accelerate": functools.partial(train_accelerate, shard=True),
    },
}
LABELS = {OURS: "", WITH_CALLBACK: ", with an on_step_end callback", WITH_LOGDIR: ", with a logdir"}


def run_rank(contenders):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo")
    data, times = Batches(find_batch_size(0.005)), {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, train in contenders.items():
            torch.set_num_threads(1)
            train(data)
            times[name].append(data.step_time * 1e3)
    if dist.get_rank() == 0:
        print(json.dumps({name: statistics.median(each) for name, each in times.items()}))
    time.sleep(0.2)  # Otherwise gloo's threads, if still busy, can abort the process at exit.
    dist.destroy_process_group()


def compare(strategy):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--master-addr=127.0.0.1", __file__, strategy]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    times = json.loads(output.splitlines()[-1])
    peers = {name: each for name, each in times.items() if name not in LABELS}
    for name in (name for name in times if name in LABELS):
        yield Result(
            f"A 5 ms training step on two ranks with {strategy}{LABELS[name]}",
            "ms",
            {OURS: times[name], **peers},
            bound=1.15 * times[BARE],
        )


def measure_two_ranks():
    yield from compare("DDP")


def measure_two_sharded_ranks():
    yield from compare("FSDP2")


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_rank(CONTENDERS[sys.argv[1]])
    else:
        main(measure_two_ranks, measure_two_sharded_ranks)
