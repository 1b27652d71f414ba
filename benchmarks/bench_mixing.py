"""The default shuffle on a class-sorted dataset with rows as large as ImageNet's photos."""

import math
import time
from collections import deque

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyarrow import fs
from torch import nn

from bench_parquet_bucket import serve_slow_bucket
from harness import DATA, OURS, Result, main, read_memory_megabytes, run_in_new_process
from io_petastorm_adaptor import ImageTransform, ParquetLoader
from photo_data import SIDE, prepare_photos

CLASS_COUNT, CLASS_ROWS, FEATURE_COUNT, PAYLOAD_BYTES = 1000, 100, 32, 110_000
BATCH_SIZE, EPOCH_COUNT = 128, 3
THREAD_COUNT = 16  # The loader reads further ahead with many threads.


def generate_rows(rows_per_class, seed):
    """Return features around each class's mean, and their sorted labels."""
    means = np.random.default_rng(0).normal(size=(CLASS_COUNT, FEATURE_COUNT))
    labels = np.arange(CLASS_COUNT).repeat(rows_per_class)
    noise = np.random.default_rng(seed).normal(0, 0.6, (len(labels), FEATURE_COUNT))
    return torch.tensor(means[labels] + noise, dtype=torch.float32), torch.tensor(labels)


def prepare_sorted_file():
    """Write a row group for each class. The payload is 11 GB of zeros, which compress well."""
    path = DATA / "photos" / "sorted.parquet"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        schema = pa.schema({"id": pa.int64(), "payload": pa.binary()})
        payload = pa.array([bytes(PAYLOAD_BYTES)] * CLASS_ROWS)
        options = {"compression": "zstd", "use_dictionary": False}
        with pq.ParquetWriter(path.with_suffix(".tmp"), schema, **options) as writer:
            for ids in np.arange(CLASS_COUNT * CLASS_ROWS).reshape(CLASS_COUNT, -1):
                writer.write_table(pa.table([ids, payload], schema=schema))
        path.with_suffix(".tmp").rename(path)
    return path


def compute_accuracy(id_batches):
    """Train a small network with SGD and a cosine schedule. Return its test accuracy in percent."""
    torch.manual_seed(0)
    features, labels = generate_rows(CLASS_ROWS, seed=1)
    layers = nn.Linear(FEATURE_COUNT, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, CLASS_COUNT)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(id_batches))
    for ids in id_batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features[ids]), labels[ids]).backward()
        optimizer.step()
        scheduler.step()
    features, labels = generate_rows(5, seed=2)
    return 100 * (model.eval()(features).argmax(1) == labels).float().mean().item()


def measure_accuracy():
    torch.set_num_threads(1)
    loader = ParquetLoader(prepare_sorted_file(), BATCH_SIZE, shuffle=True, drop_last=True)
    ours = [batch["id"].clone() for _ in range(EPOCH_COUNT) for batch in loader]
    class_count = min(len((ids // CLASS_ROWS).unique()) for ids in ours)
    title = "1,000 sorted classes: labels that repeat in the worst batch of 128"
    yield Result(title, "labels", {OURS: BATCH_SIZE - class_count}, bound=BATCH_SIZE - 64)
    rng = np.random.default_rng(0)
    shuffled = [
        torch.tensor(ids)
        for _ in range(EPOCH_COUNT)
        for ids in rng.permutation(loader.num_rows)[: len(loader) * BATCH_SIZE].reshape(
            -1, BATCH_SIZE
        )
    ]
    baseline_error = 100 - compute_accuracy(shuffled)
    errors = {OURS: 100 - compute_accuracy(ours), "a full shuffle": baseline_error}
    title = "1,000 sorted classes: errors after three epochs"
    yield Result(title, "%", errors, bound=math.floor(10 * (baseline_error + 2)) / 10)


def measure_pass(path, address, side, options):
    """Run one pass in this process. Return its peak and final resident MB, imports included."""
    client = {"endpoint_override": address, "scheme": "http", "region": "us-east-1"}
    filesystem = fs.S3FileSystem(anonymous=True, **client) if address else None
    options |= {"images": {"image": ImageTransform(side, crop="random")}, "filesystem": filesystem}
    deque(ParquetLoader(path, BATCH_SIZE, shuffle=True, num_threads=THREAD_COUNT, **options), 0)
    time.sleep(1)  # An exiting thread may still be returning the allocator's free memory.
    return read_memory_megabytes(), read_memory_megabytes("VmRSS")


def measure_pass_in_subprocess(path, address=None, side=SIDE, **options):
    location = str(path.relative_to(DATA) if address else path)
    return run_in_new_process(measure_pass, location, address, side, options)


def prepare_links(source, link_count):
    """Return a directory with `link_count` hard links to the file `source`."""
    directory = source.with_name(f"{source.stem}-x{link_count}")
    directory.mkdir(exist_ok=True)
    for index in range(link_count):
        if not (path := directory / f"{index}.parquet").exists():
            path.hardlink_to(source)
    return directory


def create_memory_result(title, megabytes, bound):
    return Result(f"{title}, {THREAD_COUNT} threads", "MB", {OURS: megabytes}, bound=bound)


def measure_memory():
    peak, final = measure_pass_in_subprocess(prepare_links(prepare_photos("imagenet-sized"), 8))
    yield create_memory_result("Peak memory on 2.4 GB of photos, local files", peak, 3000)
    yield create_memory_result("Memory after that pass", final, 1000)


def measure_peak_from_bucket(title, source):
    with serve_slow_bucket() as server:
        peak, _ = measure_pass_in_subprocess(prepare_links(source, 8), server.address)
    return create_memory_result(f"Peak memory from a bucket, {title}", peak, 3000)


def measure_bucket_memory():
    yield measure_peak_from_bucket("row groups of 100 photos", prepare_photos("imagenet-sized"))


def measure_large_row_groups():
    source = prepare_photos("imagenet-sized-2500", row_group_size=2500)
    yield measure_peak_from_bucket("row groups of 2,500 photos", source)


def measure_batch_memory():
    source = prepare_photos("imagenet-sized")
    peak, _ = measure_pass_in_subprocess(source, side=640, shuffle_bytes=64 << 20)
    title = "Peak memory with shuffle_bytes of 64 MiB and image batches of 157 MB"
    yield create_memory_result(title, peak, 1500)


if __name__ == "__main__":
    main(
        measure_accuracy,
        measure_memory,
        measure_bucket_memory,
        measure_large_row_groups,
        measure_batch_memory,
    )
