"""How `ParquetLoader` scales over threads, in whole shuffled passes.

A share of 6% of the CPU time that holds the GIL limits the speedup to 1 / 0.06 on any host. The
`scaling` cases measure the speedup itself, on up to 16 threads. Like `bench_gpu.py`, this runs from
a checkout, with nothing of ours installed and no network.
"""

import sys
from collections import deque
from functools import partial
from pathlib import Path

sys.path += map(str, sorted(Path(__file__).resolve().parents[1].glob("packages/*/src")))

from gil_sampler import measure_gil_fraction
from harness import OURS, Result, main
from io_petastorm_adaptor import ImageTransform, ParquetLoader
from parquet_data import list_files, prepare_dataset
from photo_data import SIDE, prepare_photos
from thread_scaling import TABLE_OPTIONS, THREAD_COUNTS, create_scaling_results, time_thread_counts

FILES_PER_THREAD = 5
IMAGE_OPTIONS = {
    "batch_size": 128,
    "images": {"image": ImageTransform(SIDE, crop="random", horizontal_flip=True)},
}


def measure_gil_share(title, source, options, bound):
    run_pass = partial(deque, ParquetLoader(source, shuffle=True, **options), 0)
    run_pass()  # Excludes lazy imports.
    percent = 100 * measure_gil_fraction(run_pass)
    return Result(f"{title}: CPU time that holds the GIL", "%", {OURS: percent}, bound=bound)


def measure_gil_tables():
    for title, (name, options) in TABLE_OPTIONS.items():
        yield measure_gil_share(title, prepare_dataset(name), options, bound=6)


def measure_gil_images():
    source = prepare_photos("imagenet-sized")
    yield measure_gil_share("ImageTransform", source, IMAGE_OPTIONS, bound=10)


def measure_scaling_tables():
    for title, (name, options) in TABLE_OPTIONS.items():
        paths = list_files(prepare_dataset(f"{name}-x10"))[: FILES_PER_THREAD * THREAD_COUNTS[-1]]
        yield from create_scaling_results(title, time_thread_counts(paths, options))


def measure_scaling_images():
    rates = time_thread_counts(prepare_photos("imagenet-sized"), IMAGE_OPTIONS)
    yield from create_scaling_results("ImageTransform", rates)


if __name__ == "__main__":
    main(measure_gil_tables, measure_gil_images, measure_scaling_tables, measure_scaling_images)
