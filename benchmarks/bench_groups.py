"""Sliding windows, groups and downsampling, beside hand-written NumPy over a table in memory.

Each contender is timed from the Parquet file to the end of one shuffled pass. Petastorm's `NGram`
is the case `ngram` of bench_petastorm.py.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.lib.stride_tricks import sliding_window_view

from harness import DATA, OURS, Result, main, time_contenders
from io_petastorm_adaptor import Downsampler, ParquetLoader, SlidingWindow

ROW_COUNT = 2_000_000
BATCH_SIZE = 256
WINDOW_LENGTH = 48
FEATURES = [f"x{index}" for index in range(8)]
COLUMNS = {"features": FEATURES, "targets": "target"}


def prepare_table() -> Path:
    """Write 1,000 series, which are also divided into queries of 20 rows on average."""
    path = DATA / "groups" / "series.parquet"
    if not path.exists():
        rng = np.random.default_rng(0)
        series, time = np.divmod(np.arange(ROW_COUNT), ROW_COUNT // 1000)
        columns = {name: rng.standard_normal(ROW_COUNT, np.float32) for name in FEATURES}
        columns |= {
            "series": series,
            "time": time,
            "query": (rng.random(ROW_COUNT) < 0.05).cumsum(),
        }
        columns["target"] = (rng.random(ROW_COUNT) < 0.03).astype(np.float32)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, row_group_size=125_000)
    return path


def read_arrays(path: Path, key: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    table = pq.read_table(path, columns=[key, "target", *FEATURES])
    features = np.stack([table[name].to_numpy() for name in FEATURES], axis=1)
    return table[key].to_numpy(), features, table["target"].to_numpy()


def iter_shuffled(indices: np.ndarray) -> Iterator[np.ndarray]:
    indices = np.random.default_rng(0).permutation(indices)
    return (indices[start : start + BATCH_SIZE] for start in range(0, len(indices), BATCH_SIZE))


def to_batch(features: np.ndarray, targets: np.ndarray) -> dict:
    return {"features": torch.from_numpy(features), "targets": torch.from_numpy(targets)}


def iter_numpy_windows(path: Path, *, use_views: bool) -> Iterator[dict]:
    series, features, targets = read_arrays(path, "series")
    starts = np.flatnonzero(series[: 1 - WINDOW_LENGTH] == series[WINDOW_LENGTH - 1 :])
    feature_windows = sliding_window_view(features, WINDOW_LENGTH, axis=0).swapaxes(1, 2)
    target_windows = sliding_window_view(targets, WINDOW_LENGTH)
    for batch_starts in iter_shuffled(starts):
        if use_views:
            yield to_batch(feature_windows[batch_starts], target_windows[batch_starts])
        else:
            rows = batch_starts[:, None] + np.arange(WINDOW_LENGTH)
            yield to_batch(features[rows], targets[rows])


def iter_numpy_groups(path: Path) -> Iterator[dict]:
    queries, features, targets = read_arrays(path, "query")
    offsets = np.flatnonzero(np.diff(queries, prepend=-1, append=-1))
    for groups in iter_shuffled(np.arange(len(offsets) - 1)):
        lengths = offsets[groups + 1] - offsets[groups]
        stops = lengths.cumsum()
        rows = (offsets[groups + 1] - stops).repeat(lengths) + np.arange(stops[-1])
        yield to_batch(features[rows], targets[rows]) | {"stops": torch.from_numpy(stops)}


def iter_numpy_sample(path: Path) -> Iterator[dict]:
    _, features, targets = read_arrays(path, "series")
    is_kept = (targets != 0) | (np.random.default_rng(0).random(len(targets)) < 0.1)
    return (to_batch(features[rows], targets[rows]) for rows in iter_shuffled(is_kept.nonzero()[0]))


def time_stored_row_rates(contenders: dict[str, Callable[[], Iterable]]) -> dict[str, float]:
    def run_pass(load: Callable[[], Iterable]) -> None:
        for _ in load():
            pass

    passes = {name: partial(run_pass, load) for name, load in contenders.items()}
    return {name: ROW_COUNT / seconds for name, seconds in time_contenders(passes).items()}


def create_loader(path: Path, **options) -> ParquetLoader:
    return ParquetLoader(path, BATCH_SIZE, columns=COLUMNS, shuffle=True, **options)


def measure_windows() -> Iterator[Result]:
    path, window = prepare_table(), SlidingWindow(WINDOW_LENGTH, time_column="time")
    with_views = "NumPy, sliding_window_view"
    rates = time_stored_row_rates(
        {
            OURS: partial(create_loader, path, group_by="series", sliding_window=window),
            "NumPy, index matrix": partial(iter_numpy_windows, path, use_views=False),
            with_views: partial(iter_numpy_windows, path, use_views=True),
        }
    )
    title = f"Sliding windows of {WINDOW_LENGTH} rows, batch {BATCH_SIZE}"
    view_rates = {OURS: rates[OURS], with_views: rates.pop(with_views)}
    yield Result(title, "rows/s", rates, target=2)
    yield Result(f"{title}, beside strided views", "rows/s", view_rates, target=2)


def measure_groups() -> Iterator[Result]:
    path = prepare_table()
    contenders = {
        OURS: partial(create_loader, path, group_by="query"),
        "NumPy": partial(iter_numpy_groups, path),
    }
    yield Result(
        f"Groups of 20 rows, batch {BATCH_SIZE}", "rows/s", time_stored_row_rates(contenders)
    )


def measure_downsampling() -> Iterator[Result]:
    path = prepare_table()
    contenders = {
        OURS: partial(create_loader, path, row_sampler=Downsampler("target", {0: 0.1})),
        "NumPy": partial(iter_numpy_sample, path),
    }
    yield Result(
        f"A tenth of the negatives, batch {BATCH_SIZE}", "rows/s", time_stored_row_rates(contenders)
    )


if __name__ == "__main__":
    main(measure_windows, measure_groups, measure_downsampling)
