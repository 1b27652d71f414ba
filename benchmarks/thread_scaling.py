"""Times `ParquetLoader` on 1 to 16 threads, for `bench_threads.py` and `bench_gpu.py`."""

import os
from collections import deque
from functools import partial

from harness import OURS, Result, time_contenders
from io_petastorm_adaptor import ParquetLoader
from parquet_data import CLICK_COLUMNS

THREAD_COUNTS = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
TARGET_SPEEDUPS = {16: 10}
# For each workload, the dataset's name and the loader's options.
TABLE_OPTIONS = {
    "clicks": ("clicks", {"batch_size": 4096, "columns": CLICK_COLUMNS | {"label": "label"}}),
    "embeddings": ("embeddings", {"batch_size": 4096}),
    "tokens": ("tokens", {"batch_size": 4096}),
    "padded tokens": ("tokens", {"batch_size": 4096, "pad": {"x": 0}}),
}


def time_thread_counts(source, options):
    """Return the rows per second of the best of two shuffled passes, for each thread count."""
    loaders = {
        count: ParquetLoader(source, shuffle=True, num_threads=count, **options)
        for count in THREAD_COUNTS
    }
    passes = {count: partial(deque, loader, 0) for count, loader in loaders.items()}
    seconds = time_contenders(passes, rounds=2)
    return {count: loaders[count].num_rows / seconds[count] for count in THREAD_COUNTS}


def create_scaling_results(title, rates):
    for count in THREAD_COUNTS[1:]:
        figures = {OURS: rates[count], "1 thread": rates[1]}
        yield Result(f"{title}, {count} threads", "rows/s", figures, TARGET_SPEEDUPS.get(count, 0))
