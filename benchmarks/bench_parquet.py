"""`ParquetLoader` beside Daft and a hand-written pyarrow loop. Building a loader is timed too."""

import importlib
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness import (
    OURS,
    Result,
    main,
    read_memory_megabytes,
    run_in_new_process,
    time_contenders,
    time_import_milliseconds,
)
from io_petastorm_adaptor import ParquetLoader
from parquet_data import CLICK_COLUMNS, RECIPES, list_files, prepare_dataset
from parquet_peers import Task, load_with_daft, load_with_pyarrow

WORKLOADS = ("clicks", "embeddings", "tokens")
PEERS = {"pyarrow loop": load_with_pyarrow, "Daft": load_with_daft}
MIXING = {"pyarrow loop over eight row groups": partial(load_with_pyarrow, mixed=8)}
DENSE = ("embeddings", "huge-embeddings", "many-files")


def create_openers(name, batch_size, peers=PEERS, **task):
    """Return, for each contender, a function that opens the dataset and yields batches."""
    directory = prepare_dataset(name)
    task = Task(dense=["x"] if name in DENSE else (), **task)
    options = {
        "shuffle": task.shuffle,
        "columns": {**task.stack, "label": "label"} if task.stack else None,
        "pad": {"x": 0} if task.pad else None,
        "fill_nulls": None if task.fill is None else dict.fromkeys(CLICK_COLUMNS["ids"], task.fill),
        "filters": [(task.above[0], ">", task.above[1])] if task.above else None,
    }
    peers = {peer: partial(loop, directory, batch_size, task) for peer, loop in peers.items()}
    return {OURS: partial(ParquetLoader, directory, batch_size, **options), **peers}


def compare_throughput(title, openers, *, target=1.0, rounds=2, pause=0):
    """Compare each contender's best time over consecutive passes."""
    rows = set()

    def drain(opener):
        rows.add(sum(batch["label"].shape[0] for batch in opener()))

    seconds = {}
    for name, opener in openers.items():
        if pause:
            pa.default_memory_pool().release_unused()
            time.sleep(pause)
        seconds |= time_contenders({name: partial(drain, opener)}, rounds=rounds)
    (count,) = rows  # All contenders must read the same number of rows.
    rates = {name: count / taken / 1e3 for name, taken in seconds.items()}
    return Result(title, "thousand rows/s", rates, target)


def measure_workloads():
    for name in WORKLOADS:
        yield compare_throughput(
            f"{name}, shuffled, batch 256", create_openers(name, 256), target=2, rounds=4
        )


def measure_cold():
    """Time a cold pass. Ours touches more pages, which a hypervisor may have reclaimed."""
    for opener in create_openers("small", 256).values():
        deque(opener(), 0)  # Exclude the peers' lazy imports from the timing.
    for name in WORKLOADS:
        title = f"{name}, shuffled, one pass after an idle spell"
        yield compare_throughput(title, create_openers(name, 256), rounds=1, pause=3)


def measure_stacking():
    unstacked = {f"{peer}, unstacked": create_openers("clicks", 256)[peer] for peer in PEERS}
    stacked = create_openers("clicks", 256, stack=CLICK_COLUMNS) | unstacked
    yield compare_throughput("clicks as three stacked tensors", stacked, target=3, rounds=3)


def measure_batch_sizes():
    yield compare_throughput("40,000 clicks, batch 1", create_openers("medium", 1))
    yield compare_throughput("40,000 clicks, batch 32", create_openers("medium", 32), rounds=5)
    for name in WORKLOADS:
        yield compare_throughput(
            f"{name}, batch 8,192", create_openers(name, 8192), target=1.5, rounds=4
        )


def measure_sizes():
    yield compare_throughput("1,000 clicks", create_openers("small", 256), rounds=20)
    yield compare_throughput("ten times the clicks", create_openers("clicks-x10", 256), rounds=1)


def measure_columns():
    yield compare_throughput("1,000 columns", create_openers("wide", 256))
    yield compare_throughput("strings", create_openers("strings", 256), rounds=3)
    yield compare_throughput("clicks with a fifth null", create_openers("nulls", 256, fill=0))
    yield compare_throughput(
        "histories: short lists, some empty", create_openers("histories", 256), rounds=3
    )
    yield compare_throughput("clicks in zstd", create_openers("zstd", 256))


def measure_layouts():
    yield compare_throughput(
        "4,000 row groups of 100 clicks", create_openers("tiny-groups", 256), rounds=1
    )
    yield compare_throughput("one row group of 2,000,000 clicks", create_openers("huge-group", 256))
    yield compare_throughput(
        "embeddings in row groups of 128 MB", create_openers("huge-embeddings", 256)
    )
    seconds = time_contenders(
        {OURS: partial(ParquetLoader, prepare_dataset("many-files"))}, rounds=2
    )
    yield Result("opening 10,000 files", "s", seconds, bound=5)


def measure_tiny_files():
    for opener in create_openers("small", 256).values():
        deque(opener(), 0)  # Exclude the peers' lazy imports from the timing.
    openers = create_openers("many-files", 256)
    yield compare_throughput("10,000 files of 10 embeddings", openers, rounds=1)


def measure_options():
    yield compare_throughput(
        "clicks, half filtered out", create_openers("clicks", 256, above=("d0", 1.0))
    )
    yield compare_throughput("tokens, padded", create_openers("tokens", 256, pad=True), rounds=3)
    for name in WORKLOADS:
        yield compare_throughput(
            f"{name}, not shuffled", create_openers(name, 256, shuffle=False), rounds=3
        )
    cached = ParquetLoader(prepare_dataset("tokens"), 256, shuffle=True, cache=True)
    again = create_openers("tokens", 256) | {OURS: lambda: cached}
    yield compare_throughput("tokens, a later epoch with the cache", again, rounds=3)


def measure_first_batch():
    """Time the first batch. With shuffling, ours decodes eight row groups, and `PEERS` one."""
    for title, name, shuffle, peers in [
        ("clicks, shuffled", "clicks", True, PEERS),
        ("clicks, beside a loop that mixes as many row groups", "clicks", True, MIXING),
        ("clicks, not shuffled", "clicks", False, PEERS),
        ("one huge row group, shuffled", "huge-group", True, PEERS),
    ]:
        left_open = []  # Closing is not timed.

        def begin(opener, left_open=left_open):
            left_open.append(iter(opener()))
            next(left_open[-1])

        best = {}
        for who, opener in create_openers(name, 256, peers, shuffle=shuffle).items():
            for _ in range(3):
                taken = time_contenders({who: partial(begin, opener)}, rounds=1)[who] * 1e3
                best[who] = min(taken, best.get(who, taken))
                deque(islice(left_open.pop(), None if who == "Daft" else 0), 0)
        yield Result(f"first batch of {title}", "ms", best)


def measure_resuming():
    """Time a resume at the same eight offsets in each half of the epoch."""
    build = create_openers("clicks-x10", 8192)[OURS]
    loader = build()
    half = len(loader) // 2
    cuts = {start + offset for start in (0, half) for offset in range(1, half, half // 8 + 1)}
    states = [loader.state_dict() for done, _ in enumerate(loader, 1) if done in cuts]

    def resume(states):
        for state in states:
            loader.load_state_dict(state)
            next(iter(loader))

    halves = {"in the first half": states[:8], OURS: states[8:]}
    seconds = time_contenders({name: partial(resume, some) for name, some in halves.items()})
    each = {name: taken / 8 * 1e3 for name, taken in seconds.items()}
    yield Result("resuming in the second half of an epoch", "ms", each, target=0.9)


def measure_mixing():
    """Count the labels missing from a batch, on sorted data of four default windows."""
    rows = 4 * 2**26 // 512
    values = pa.FixedSizeListArray.from_arrays(np.zeros(rows * 126, "f4"), 126)
    table = pa.table({"x": values, "label": np.arange(rows) * 10 // rows})
    for groups, bound in [(100, 1), (10, 3)]:
        with tempfile.TemporaryDirectory() as directory:
            pq.write_table(table, f"{directory}/0.parquet", row_group_size=-(-rows // groups))
            batches = ParquetLoader(directory, 256, shuffle=True)
            label_count = np.mean([len(batch["label"].unique()) for batch in batches])
        title = f"labels that a batch lacks, of 10 sorted into {groups} row groups"
        yield Result(title, "labels", {OURS: 10 - float(label_count)}, bound=bound)


def measure_peak_growth(name, contender):
    if contender == "Daft":
        importlib.import_module("daft")
    initial_peak = read_memory_megabytes()
    deque(create_openers(name, 8192, PEERS | MIXING)[contender](), 0)
    return read_memory_megabytes() - initial_peak


def measure_memory():
    """Measure peak resident memory after the imports. `PEERS` hold only one row group."""
    for name, title, peers in [
        ("clicks", "clicks", PEERS),
        ("clicks", "clicks, beside a loop that mixes as many row groups", MIXING),
        ("clicks-x10", "ten times the clicks", ()),
        ("huge-group", "one huge row group", PEERS),
        ("spark-sized", "eight row groups of 1,000,000 clicks", ()),
        ("huge-embeddings", "embeddings in row groups of 128 MB", PEERS),
    ]:
        prepare_dataset(name)
        peaks = {who: run_in_new_process(measure_peak_growth, name, who) for who in (OURS, *peers)}
        yield Result(f"peak memory, {title}", "MB", peaks, bound=1000)


def measure_import_time():
    modules = {OURS: "io_petastorm_adaptor", "Daft": "daft", "datasets": "datasets"}
    best = {who: time_import_milliseconds(name, rounds=2) for who, name in modules.items()}
    yield Result("importing the Parquet loader after torch", "ms", best)


def measure_decoders():
    """Time decoding alone, without shuffling or tensors. pyarrow's time is our lower bound."""
    import polars

    def decode(path):
        file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
        for group in range(file.num_row_groups):
            file.read_row_group(group, use_threads=False)

    for name in WORKLOADS:
        paths = list_files(prepare_dataset(name))
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            seconds = time_contenders(
                {
                    OURS: lambda paths=paths: list(pool.map(decode, paths)),
                    "Polars": lambda paths=paths: deque(map(polars.read_parquet, paths), 0),
                }
            )
        rates = {who: RECIPES[name].rows / taken / 1e3 for who, taken in seconds.items()}
        title = f"decoding alone, pyarrow (as ours) and Polars: {name}"
        yield Result(title, "thousand rows/s", rates, target=0)


if __name__ == "__main__":
    main(
        measure_workloads,
        measure_stacking,
        measure_cold,
        measure_batch_sizes,
        measure_sizes,
        measure_columns,
        measure_layouts,
        measure_tiny_files,
        measure_options,
        measure_first_batch,
        measure_resuming,
        measure_mixing,
        measure_memory,
        measure_import_time,
        measure_decoders,
    )
