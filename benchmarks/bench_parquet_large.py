"""`ParquetLoader` on huge row groups: mixing sorted data, a rank's work, and memory."""

from collections import deque
from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import torch

from harness import OURS, Result, main, read_memory_megabytes, run_in_new_process, time_contenders
from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._parquet import leaf_reader
from parquet_data import list_files, prepare_dataset

SORTED = ("sorted-columns", "sorted-lists", "sorted-text")
LARGE_PAGES = "sorted-columns-in-large-pages"
UNDERSTATED = ("repeated-text", "repeated-text-in-lists", "short-then-long", "long-cells")
FRONT_TO_BACK = "read from front to back"


def create_shuffled_loader(name, **options):
    return ParquetLoader(prepare_dataset(name), 256, shuffle=True, **options)


def create_sequential_loader(name, **options):
    """Return a loader in the order of format 1, which reads each row group sequentially."""
    loader = create_shuffled_loader(name, **options)
    loader.load_state_dict(loader.state_dict() | {"order_format": 1})
    return loader


def measure_mixing():
    for name in SORTED:
        labels = np.mean([len(batch["label"].unique()) for batch in create_shuffled_loader(name)])
        yield Result(f"{name}: labels that a batch lacks", "labels", {OURS: 10 - labels}, bound=1)
        passes = {
            who: lambda make=make, name=name: deque(make(name), 0)
            for who, make in {
                OURS: create_shuffled_loader,
                FRONT_TO_BACK: create_sequential_loader,
            }.items()
        }
        yield Result(f"{name}: a shuffled pass", "s", time_contenders(passes, rounds=2), target=0.7)


def measure_accuracy():
    """Measure a linear model's error after one epoch, on every 50th row."""
    columns = {"x": [f"f{i}" for i in range(64)], "label": "label"}
    table = pq.read_table(list_files(prepare_dataset("sorted-columns"))[0])
    x = torch.from_numpy(np.stack([table[name].to_numpy() for name in columns["x"]], 1))
    y = torch.tensor(table["label"].to_numpy())

    def compute_error_rate(batches):
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 10)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
        return 100 * (model(x[::50]).argmax(1) != y[::50]).float().mean().item()

    permuted = ({"x": x[rows], "label": y[rows]} for rows in torch.randperm(len(y)).split(256))
    errors = {
        OURS: compute_error_rate(create_shuffled_loader("sorted-columns", columns=columns)),
        "a full shuffle": compute_error_rate(permuted),
        FRONT_TO_BACK: compute_error_rate(
            create_sequential_loader("sorted-columns", columns=columns)
        ),
    }
    yield Result("sorted-columns: errors after one epoch", "%", errors, target=0.9)


def measure_rank_share():
    """Measure the worst rank's ratio of decoded bytes to delivered bytes.

    Pages are decoded whole. Only `rank_time` shows the cost of headers and dictionaries.
    """

    def count_decoded_bytes(name, shard):
        sizes, decode = [], leaf_reader.decode_columns

        def record_bytes(*args, **options):
            for batch in decode(*args, **options):
                sizes.append(batch.nbytes)
                yield batch

        with patch.object(leaf_reader, "decode_columns", record_bytes):
            deque(create_shuffled_loader(name, shard=shard), 0)
        return sum(sizes)

    for name in (*SORTED, LARGE_PAGES):
        total = pq.read_table(list_files(prepare_dataset(name))[0]).nbytes
        for ranks in (2, 4, 8):
            times = (
                max(count_decoded_bytes(name, (rank, ranks)) for rank in range(ranks))
                * ranks
                / total
            )
            yield Result(
                f"{name}: decoded by one of {ranks} ranks", "shares", {OURS: times}, bound=1.5
            )


def measure_rank_time():
    for name in (*SORTED, LARGE_PAGES):
        passes = {
            ranks: lambda name=name, ranks=ranks: deque(
                create_shuffled_loader(name, shard=(0, ranks)), 0
            )
            for ranks in (1, 2, 4, 8)
        }
        seconds = time_contenders(passes)
        for ranks in (2, 4, 8):
            figures = {OURS: seconds[ranks], "an exact share of one rank's": seconds[1] / ranks}
            yield Result(f"{name}: a first pass on one of {ranks} ranks", "s", figures, target=0)


def measure_resuming():
    def resume(name, state):
        loader = create_shuffled_loader(name)
        loader.load_state_dict(state)
        next(iter(loader))

    for name in SORTED:
        loader, states = create_shuffled_loader(name), {}
        batches = iter(loader)
        for who, count in [("early", 10), (OURS, len(loader) - 20)]:
            deque(islice(batches, count), 0)
            states[who] = partial(resume, name, loader.state_dict())
        loader.close()
        yield Result(f"{name}: a late resume", "s", time_contenders(states, rounds=2), target=0.9)


def measure_peak_growth(path, order):
    initial_peak = read_memory_megabytes()
    deque(ParquetLoader(path, 256, shuffle=order == "shuffled"), 0)
    return read_memory_megabytes() - initial_peak


def measure_memory(suffix=""):
    for name in UNDERSTATED:
        order = "in order" if name == "short-then-long" else "shuffled"
        peak = run_in_new_process(measure_peak_growth, prepare_dataset(name + suffix), order)
        yield Result(f"peak memory, {name}{suffix}, {order}", "MB", {OURS: peak}, bound=1000)


def measure_memory_on_uneven_cells():
    """Measure memory on cells of uneven size, which is slow."""
    for name in ("short-then-long", "short-then-long-nested"):
        peak = run_in_new_process(measure_peak_growth, prepare_dataset(name), "shuffled")
        yield Result(f"peak memory, {name}, shuffled", "MB", {OURS: peak}, bound=1000)


def measure_memory_on_ten_times_the_data():
    return measure_memory("-x10")


if __name__ == "__main__":
    main(
        measure_mixing,
        measure_accuracy,
        measure_rank_share,
        measure_rank_time,
        measure_resuming,
        measure_memory,
        measure_memory_on_uneven_cells,
        measure_memory_on_ten_times_the_data,
    )
