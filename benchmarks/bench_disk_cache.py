"""Tables with `cache_directory`: later epochs against the peers, and the cost of filling it.

In a later epoch, our loader has already filled its cache. The Parquet peers have no cache, and
decode the files again. The others have opened a copy in their own format, whose conversion is
timed apart. LitData calls home, so run this suite through nox.
"""

import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl
import pyarrow.parquet as pq

import bench_encoding
from bench_parquet import create_openers
from bench_parquet_bucket import BATCH_SIZE, scan_with_daft, scan_with_pyarrow, serve_slow_bucket
from converted_peers import BLOCK_ROWS, FORMATS, convert_batches, iter_batches, open_lance
from harness import DATA, OURS, Result, main, time_contenders
from io_petastorm_adaptor import Encoder, ParquetLoader, Vocabulary
from parquet_data import list_files, prepare_dataset
from parquet_peers import Task, _slice_batches

MAX_FILL_SLOWDOWN = 1.2
WINDOW_BYTES = 64 << 20  # The default of `shuffle_bytes`.
PERMUTED_COPY = "NumPy, from memory"


class Workload(NamedTuple):
    """`open_loader` takes the loader's arguments after the source."""

    name: str
    open_loader: Callable[..., ParquetLoader]
    batch_size: int
    parquet_peers: dict[str, Callable[[], Iterable]]

    def open_shuffled(self, **options) -> ParquetLoader:
        return self.open_loader(self.batch_size, shuffle=True, **options)


def create_click_workload(batch_size):
    peers = create_openers("clicks", batch_size)
    del peers[OURS]
    return Workload("clicks", partial(ParquetLoader, prepare_dataset("clicks")), batch_size, peers)


def create_text_workload(name):
    files = list_files(bench_encoding.prepare_table(name))
    table = pq.read_table(files)
    names = table.column_names
    vocabularies = {column: bench_encoding.fit_with_pyarrow(table[column]) for column in names}
    enums = {column: pl.Enum(pl.Series(values)) for column, values in vocabularies.items()}
    encoder = Encoder(dict.fromkeys(names, Vocabulary())).fit(files)
    peers = {
        "pyarrow, index_in": partial(bench_encoding.load_with_pyarrow, files, vocabularies),
        "Polars": partial(bench_encoding.load_with_polars, files, enums),
    }
    open_loader = partial(ParquetLoader, files, columns={"ids": names}, encode=encoder)
    return Workload(name, open_loader, bench_encoding.BATCH, peers)


def prepare_copy(workload, format_name) -> Path:
    directory = DATA / "converted" / f"{workload.name}-{format_name}".replace(" ", "-")
    if not directory.exists():
        convert_batches(format_name, workload.open_loader(BLOCK_ROWS), directory)
    return directory


def count_rows(batches):
    return sum((next(iter(x.values())) if type(x) is dict else x).shape[0] for x in batches)


def load_windows(workload):
    """Return all rows as NumPy arrays, in blocks as large as our shuffle windows."""
    row_bytes = sum(values.nbytes for values in next(iter(workload.open_loader(1))).values())
    batches = workload.open_loader(WINDOW_BYTES // row_bytes)
    return [{key: values.numpy() for key, values in batch.items()} for batch in batches]


def compare_later_epochs(title, workload, formats=FORMATS):
    """Yield results against the Parquet peers, the converted copies, and a permutation alone."""
    with tempfile.TemporaryDirectory(dir=DATA) as parent:
        loader = workload.open_shuffled(cache_directory=parent)
        row_count = count_rows(loader)
        epochs = {OURS: lambda: loader, **workload.parquet_peers}
        for name, (_, open_copy) in formats.items():
            read_epoch = open_copy(prepare_copy(workload, name))
            epochs[name] = partial(iter_batches, read_epoch, workload.batch_size)
        windows = load_windows(workload)
        epochs[PERMUTED_COPY] = partial(iter_batches, lambda: windows, workload.batch_size)

        def run_epoch(name):
            if (count := count_rows(epochs[name]())) != row_count:
                raise RuntimeError(f"{name} read {count} rows, expected {row_count}")

        contenders = {name: partial(run_epoch, name) for name in epochs}
        seconds = time_contenders(contenders, rounds=2)
    for kind, peers, target in [
        ("Parquet readers", workload.parquet_peers, 3),
        ("converted copies", FORMATS, 3),
        ("one permuted copy", [PERMUTED_COPY], 0),
    ]:
        rates = {name: row_count / seconds[name] / 1e3 for name in (OURS, *peers)}
        yield Result(f"{title}, later epochs, beside {kind}", "thousand rows/s", rates, target)


def compare_first_epochs(title, workload):
    with tempfile.TemporaryDirectory(dir=DATA) as parent:
        contenders = {
            OURS: lambda: deque(workload.open_shuffled(cache_directory=parent), 0),
            "without a cache": lambda: deque(workload.open_shuffled(), 0),
        }
        rounds = []
        for _ in range(3):
            rounds.append(time_contenders(contenders, rounds=1))
            shutil.rmtree(*Path(parent).iterdir())
    seconds = {name: min(one[name] for one in rounds) for name in contenders}
    return Result(f"{title}, filling cache_directory", "s", seconds, 1 / MAX_FILL_SLOWDOWN)


def compare_conversions(workload):
    """Time the way from Parquet to each copy. Our loader decodes the files for all formats."""
    with tempfile.TemporaryDirectory(dir=DATA) as parent:

        def convert(name):
            convert_batches(name, workload.open_loader(BLOCK_ROWS), Path(parent, name))

        contenders = {OURS: lambda: deque(workload.open_shuffled(cache_directory=parent), 0)}
        contenders |= {name: partial(convert, name) for name in FORMATS}
        seconds = time_contenders(contenders, rounds=1)
    title = f"{workload.name}, converting a copy, beside our whole first epoch"
    return Result(title, "s", seconds, target=0)


def measure_local():
    title, workload = "clicks, batch 8,192", create_click_workload(8_192)
    yield from compare_later_epochs(title, workload)
    yield compare_first_epochs(title, workload)
    yield compare_conversions(workload)  # By now, the libraries have been imported.


def measure_bucket():
    """LitData and Streaming keep the shards that they download, so they read local copies.

    Lance's cache would repeat the first epoch's order, so it reads the bucket again.
    """

    def get_key(path):
        return path.relative_to(DATA).as_posix()

    key = get_key(prepare_dataset("clicks"))
    with serve_slow_bucket() as server:
        filesystem = server.s3()
        scans = {
            "pyarrow scanner": partial(scan_with_pyarrow, key, filesystem, None),
            "Daft": partial(scan_with_daft, key, server.address, None),
        }
        peers = {
            name: lambda scan=scan: _slice_batches(scan(), BATCH_SIZE, Task())
            for name, scan in scans.items()
        }
        open_loader = partial(ParquetLoader, key, filesystem=filesystem)
        title, workload = "clicks from a bucket", Workload("clicks", open_loader, BATCH_SIZE, peers)
        s3 = {"endpoint": f"http://{server.address}", "region": "us-east-1"}
        s3 |= {"allow_http": "true", "skip_signature": "true"}
        lance = FORMATS["Lance"]._replace(open=lambda x: open_lance(f"s3://{get_key(x)}", **s3))
        yield from compare_later_epochs(title, workload, FORMATS | {"Lance": lance})
        yield compare_first_epochs(title, workload)


def compare_text_epochs(name):
    title, workload = f"Text to ids, {name}", create_text_workload(name)
    yield from compare_later_epochs(title, workload)
    yield compare_first_epochs(title, workload)


def measure_text_to_ids():
    yield from compare_text_epochs("6 text columns")


def measure_wide_text_to_ids():
    yield from compare_text_epochs("26 text columns")


if __name__ == "__main__":
    main(measure_local, measure_bucket, measure_text_to_ids, measure_wide_text_to_ids)
