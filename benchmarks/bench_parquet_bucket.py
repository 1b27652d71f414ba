"""`ParquetLoader` from a bucket, beside pyarrow's scanner and Daft, all with their defaults.

The bucket is a stand-in on loopback, in another process: each request waits 30 ms and then moves
80 MB/s. Each contender is given the directory, and is timed from listing it to its last batch.
"""

import os
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import fs

from bench_parquet import WORKLOADS
from harness import DATA, OURS, Result, main, time_contenders
from io_petastorm_adaptor import ParquetLoader
from parquet_data import RECIPES, DatasetSpec, generate_embeddings, prepare_dataset
from parquet_peers import Task, _slice_batches

sys.path.append(str(Path(__file__).parents[1] / "packages/io-petastorm-adaptor/tests/source"))
from bucket_server import serve_buckets_in_fork

os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "DO_NOT_TRACK": "true"}
BATCH_SIZE = 256
CONNECTIONS, REQUEST_BYTES = 25, 4 << 20  # The connection limit of Arrow's S3 client.
RECIPES["small-files"] = DatasetSpec(generate_embeddings, 100_000, 50, files=2_000)


def serve_slow_bucket():
    return serve_buckets_in_fork(DATA, latency=0.03, bytes_a_second=80e6)


def scan_with_pyarrow(directory, filesystem, columns):
    batches = ds.dataset(directory, filesystem=filesystem).to_batches(columns=columns)
    return (pa.table(batch) for batch in batches)


def scan_with_daft(directory, address, columns):
    import daft

    s3 = daft.io.S3Config(endpoint_url=f"http://{address}", anonymous=True, region_name="us-east-1")
    frame = daft.read_parquet(f"s3://{directory}/*", io_config=daft.io.IOConfig(s3=s3))
    return map(pa.table, (frame.select(*columns) if columns else frame).to_arrow_iter())


def run_pass(source, filesystem=None):
    deque(ParquetLoader(source, BATCH_SIZE, shuffle=True, filesystem=filesystem), 0)


def fetch_alone(directory, filesystem):
    """Fetch all bytes without decoding: the lower bound for any reader with this client."""

    def fetch(file, start):
        file.get_stream(start, REQUEST_BYTES).read_buffer(min(REQUEST_BYTES, file.size() - start))

    paths = [info.path for info in filesystem.get_file_info(fs.FileSelector(directory))]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        requests = [
            pool.submit(fetch, file, start)
            for file in pool.map(filesystem.open_input_file, paths)
            for start in range(0, file.size(), REQUEST_BYTES)
        ]
        for request in requests:
            request.result()


def compare(title, name, *, columns=None, fsspec=False, target=1.0, rounds=2):
    directory, rows = prepare_dataset(name).relative_to(DATA).as_posix(), set()
    task = Task(dense=["x"] if name.startswith(("embeddings", "small-files")) else ())

    def drain(batches):
        rows.add(sum(len(batch["label"]) for batch in batches))

    def run_peer(scan):
        drain(_slice_batches(scan(), BATCH_SIZE, task))

    with serve_slow_bucket() as server:
        filesystem = server.s3()
        if fsspec:
            import s3fs

            filesystem = s3fs.S3FileSystem(anon=True, endpoint_url=f"http://{server.address}")
        options = {"columns": columns, "filesystem": filesystem, "shuffle": True}
        contenders = {
            OURS: lambda: drain(ParquetLoader(directory, BATCH_SIZE, **options)),
            "pyarrow scanner": partial(
                run_peer, partial(scan_with_pyarrow, directory, filesystem, columns)
            ),
        }
        if not fsspec:  # Daft has its own client.
            contenders["Daft"] = partial(
                run_peer, partial(scan_with_daft, directory, server.address, columns)
            )
        seconds = time_contenders(contenders, rounds=rounds)
    (count,) = rows  # All contenders must read the same number of rows.
    rates = {who: count / taken / 1e3 for who, taken in seconds.items()}
    return Result(f"{title}, from a bucket", "thousand rows/s", rates, target)


def measure_workloads():
    for name in WORKLOADS:
        yield compare(name, name, target=2, rounds=3)


def measure_long_passes():
    """Time ten times the data, which amortizes the round trips before the first window."""
    for name in ("embeddings", "tokens"):
        yield compare(f"ten times the {name}", f"{name}-x10", target=2, rounds=1)


def measure_limits():
    """Time fetching and decoding apart. Both share the cores with the server."""
    for name in WORKLOADS:
        directory = prepare_dataset(name).relative_to(DATA).as_posix()
        with serve_slow_bucket() as server:
            filesystem = server.s3()
            passes = {
                OURS: partial(run_pass, directory, filesystem),
                "fetching alone": partial(fetch_alone, directory, filesystem),
                "ours from local files": partial(run_pass, prepare_dataset(name)),
            }
            seconds = time_contenders(passes)
        yield Result(f"{name}, from a bucket, beside its limits", "s", seconds, target=0)


def measure_few_columns():
    yield compare("4 of 40 columns", "clicks", columns=["d0", "c5", "c17", "label"])
    yield compare(
        "11 of 1,000 columns", "wide", columns=[*(f"f{n}" for n in range(0, 999, 100)), "label"]
    )


def measure_small_files():
    yield compare("2,000 files of 50 rows", "small-files", rounds=1)


def measure_huge_group():
    yield compare("one row group of 2,000,000 rows", "huge-group")


def measure_through_fsspec():
    for name in ("clicks", "embeddings"):
        yield compare(f"{name} through s3fs", name, fsspec=True)


if __name__ == "__main__":
    main(
        measure_workloads,
        measure_long_passes,
        measure_limits,
        measure_few_columns,
        measure_small_files,
        measure_huge_group,
        measure_through_fsspec,
    )
