"""From a click log to a trained embedding model, with AdamW and clipping."""

import logging
from functools import partial

import lightning
import numpy as np
import pyarrow.dataset as ds
import torch
from torch import nn

import parquet_data
from core_runner import SupervisedRunner
from gpu.data import prepare_files
from gpu.timing import DEVICE, EPOCH_COUNT, IS_SMALL, time_stacks
from harness import OURS, Result
from io_petastorm_adaptor import ParquetLoader
from networks import CRITERION, MAX_NORM, Tabular

TIME_LIMIT_SECONDS = 1.5


class Wide(Tabular):
    tables, table_rows, table_width, width = 26, 20_000, 16, 512


class Job:
    def __init__(self, model_class, batch_size):
        self.model_class, self.batch_size = model_class, batch_size
        self.paths = prepare_files("clicks")
        ids = parquet_data.CLICK_COLUMNS["ids"][: model_class.tables]
        self.stacked_columns = parquet_data.CLICK_COLUMNS | {"ids": ids}

    def __iter__(self):
        """A careful user's loader: upload each row group, then shuffle it on the device."""
        names = [*self.stacked_columns["dense"], *self.stacked_columns["ids"], "label"]
        for group in ds.dataset(self.paths).to_batches(columns=names):
            arrays = [np.stack([group[x] for x in each]) for each in self.stacked_columns.values()]
            dense, ids, label = (upload(x) for x in [*arrays, np.array(group["label"])])
            order = torch.randperm(len(group), device=DEVICE)
            order = order[: len(group) // self.batch_size * self.batch_size]
            tensors = dense.T[order].contiguous(), ids.T[order].contiguous(), label[order]
            yield from zip(*(x.split(self.batch_size) for x in tensors), strict=True)

    def build_model(self, **optimizer_options):
        model = self.model_class().to(DEVICE)
        return model, torch.optim.AdamW(model.parameters(), fused=True, **optimizer_options)


def upload(array):
    tensor = torch.from_numpy(array)
    return tensor if IS_SMALL else tensor.pin_memory().to(DEVICE, non_blocking=True)


def capture_step(step, batch):
    buffers, graph, stream = [x.clone() for x in batch], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*buffers)
    with torch.cuda.graph(graph, stream=stream):
        step(*buffers)

    def replay(*batch):
        for buffer, tensor in zip(buffers, batch, strict=True):
            buffer.copy_(tensor)
        graph.replay()

    return replay


def train_by_hand(job, wrap_loader, *, compile_mode=None, capture=False):
    model, optimizer = job.build_model(capturable=capture)

    def compute_loss(dense, ids, label):
        return CRITERION(model(dense, ids), label)

    if compile_mode:
        compute_loss = torch.compile(compute_loss, mode=compile_mode)

    def step(*batch):
        optimizer.zero_grad()
        compute_loss(*batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()

    run_step, loader = capture_step(step, next(iter(job))) if capture else step, wrap_loader(job)
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            run_step(*batch)


def train_with_lightning(job, wrap_loader):
    model, optimizer = job.build_model()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return CRITERION(self.model(*batch[:2]), batch[2])

        def configure_optimizers(self):
            return optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    options = {"accelerator": DEVICE, "devices": 1, "barebones": True}
    trainer = lightning.Trainer(max_epochs=EPOCH_COUNT, gradient_clip_val=MAX_NORM, **options)
    trainer.fit(Module(), wrap_loader(job))


def train_with_runner(job, wrap_loader, **options):
    model, optimizer = job.build_model()
    columns = job.stacked_columns | {"label": "label"}
    loader = ParquetLoader(job.paths, job.batch_size, columns=columns, shuffle=True, drop_last=True)
    SupervisedRunner(model, DEVICE, input_key=model.inputs, input_target_key="label").train(
        loaders={"train": wrap_loader(loader)},
        criterion=CRITERION,
        optimizer=optimizer,
        clip_grad_norm=MAX_NORM,
        num_epochs=EPOCH_COUNT,
        verbose=False,
        **options,
    )


# Each peer, and the multiple of its speed that is the target. 0 means that it is only shown.
PEERS = {
    "Lightning": (train_with_lightning, 5),
    "a bare loop": (train_by_hand, 3),
    "reduce-overhead": (partial(train_by_hand, compile_mode="reduce-overhead"), 2),
    "ours without compile": (train_with_runner, 0),
}
if not IS_SMALL:
    PEERS |= {
        "a hand-captured graph": (partial(train_by_hand, capture=True), 0),
        "the same, compiled": (partial(train_by_hand, compile_mode="default", capture=True), 0),
    }


def measure_clicks():
    for model_class, batch_size in [(Tabular, 256), (Wide, 4096)][: 1 if IS_SMALL else None]:
        job = Job(model_class, batch_size)
        stacks = {OURS: partial(train_with_runner, job, compile=True, cuda_graph=True)}
        stacks |= {name: partial(train, job) for name, (train, _) in PEERS.items()}
        measurements = time_stacks(stacks, TIME_LIMIT_SECONDS)
        rates = {name: x.batches_per_second * batch_size / 1e3 for name, x in measurements.items()}
        title = f"Click model, batch {batch_size:,}"
        for name, (_, target) in PEERS.items():
            yield Result(title, "thousand rows/s", {x: rates[x] for x in (OURS, name)}, target)
        wait_percent = 100 * measurements[OURS].data_wait_fraction
        yield Result(f"{title}, waiting for data", "%", {OURS: wait_percent})
