"""`group_by` and `sliding_window`, against a plain NumPy model."""

import datetime
import json
import pickle
import tracemalloc
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_files import (
    collect_rows,
    expect_deferred_error,
    read_single_batch,
    to_rows,
    write_columns,
)
from pinned_memory import FakePinnedAllocator, assert_pinned_and_equal

from io_petastorm_adaptor import Encoder, ParquetLoader, Ragged, SlidingWindow, Vocabulary

HOUR = datetime.timedelta(hours=1)
WINDOWS = st.builds(
    SlidingWindow,
    st.integers(1, 5),
    stride=st.integers(1, 3),
    time_column=st.just("time"),
    max_gap=st.sampled_from([None, 1, 2]),
)
OPTIONS = st.fixed_dictionaries(
    {
        "sliding_window": st.none() | WINDOWS,
        "shuffle": st.booleans(),
        "shuffle_bytes": st.sampled_from([50, 150, 500, 10**6]),
        "cache": st.booleans(),
        "filters": st.sampled_from([None, [("id", "not in", range(0, 300, 7))]]),
    }
)


def create_table(group_lengths, seed=0):
    rng, row_count = np.random.default_rng(seed), sum(group_lengths)
    keys = rng.permutation(len(group_lengths)).repeat(group_lengths)
    times = rng.choice([0, 1, 1, 1, 1, 1, 2, 3], row_count).cumsum() - 1000 * keys
    return pa.table({"key": keys, "id": np.arange(row_count), "time": times})


def write_parts(directory, table, file_count, row_group_rows):
    bounds = np.linspace(0, len(table), file_count + 1).astype(int)
    for index, (start, stop) in enumerate(pairwise(bounds)):
        write_columns(directory / f"{index}.parquet", table[start:stop], row_group_rows)
    return directory


def compute_expected_items(table, window=None):
    keys, ids, times = (table[name].to_numpy() for name in ("key", "id", "time"))
    items = []
    for key in dict.fromkeys(keys.tolist()):
        group = np.flatnonzero(keys == key)
        starts = range(0, len(group) - window.length + 1, window.stride) if window else ()
        items += [
            {"key": key, "id": ids[rows].tolist()}
            for rows in ([group[i : i + window.length] for i in starts] if window else [group])
            if not window or window.max_gap is None or all(np.diff(times[rows]) <= window.max_gap)
        ]
    return items


def create_loader(source, batch_size=3, **options):
    options = {"columns": ["key", "id"], "group_by": "key"} | options
    return ParquetLoader(source, batch_size, **options)


def sort_items(items):
    return sorted(items, key=lambda item: item["id"][0])


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    st.lists(st.integers(1, 25), min_size=1, max_size=10),
    st.tuples(st.integers(1, 3), st.sampled_from([1, 4, 11, 200])),
    OPTIONS,
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(0, 4)),
)
def test_each_item_is_delivered_once_across_resume_and_resharding(
    tmp_path_factory, group_lengths, layout, options, schedule
):
    world_size, new_world_size, batch_size, step_count = schedule
    table = create_table(group_lengths)
    directory = write_parts(tmp_path_factory.mktemp("groups"), table, *layout)
    if options["filters"]:
        table = table.filter(table["id"].to_numpy() % 7 != 0)
    expected = compute_expected_items(table, options["sliding_window"])
    loader = create_loader(directory, 1000, **options)
    order = collect_rows(loader)
    assert loader.num_rows == len(expected)
    assert (sort_items(order) if options["shuffle"] else order) == expected

    delivered, states, all_items = [], [], []
    for rank in range(world_size):
        loader = create_loader(directory, batch_size, shard=(rank, world_size), **options)
        head = list(islice(loader, min(step_count, len(loader))))
        states.append(json.loads(json.dumps(loader.state_dict())))
        loader.load_state_dict(states[-1])
        batches = head + list(loader)
        assert len(batches) == len(loader)
        delivered += collect_rows(head)
        all_items += collect_rows(batches)
    assert all_items == order
    for rank in range(new_world_size):
        loader = create_loader(directory, 2, shard=(rank, new_world_size), **options)
        loader.load_sharded_state(states)
        delivered += collect_rows(loader)
    assert sort_items(delivered) == expected


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, SlidingWindow(30, stride=25)])
@pytest.mark.parametrize("row_group_rows", [7_000, 100_000])
def test_items_are_mixed_and_complete_in_sliced_row_groups(tmp_path, row_group_rows, window):
    table = create_table([1_003, 40, 7, 2_950] * 50)
    path = write_columns(tmp_path / "a", table, row_group_rows, data_page_size=4_096)
    options = {"shuffle": True, "shuffle_bytes": 300_000, "sliding_window": window}
    loader = create_loader(path, 64, **options)
    first, second = collect_rows(loader), collect_rows(pickle.loads(pickle.dumps(loader)))
    assert first != second
    assert sort_items(first) == sort_items(second) == compute_expected_items(table, window)
    assert len({item["id"][0] // 50_000 for item in first[:30]}) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, SlidingWindow(8, stride=5)])
@pytest.mark.parametrize("row_group_rows", [5_000, 33_000, 400_000])
def test_pass_decodes_each_row_about_once(tmp_path, decoded_cell_counts, row_group_rows, window):
    ids = np.arange(400_000)
    encoding = {"data_page_size": 4_096, "use_dictionary": False}
    path = write_columns(tmp_path / "a", {"key": ids // 203, "id": ids}, row_group_rows, **encoding)
    options = {"shuffle": True, "shuffle_bytes": 400_000, "sliding_window": window}
    loader = create_loader(path, 512, columns=["id"], **options)
    decoded_cell_counts.clear()
    assert len(list(loader)) == len(loader)
    assert len(ids) <= sum(decoded_cell_counts) < 1.4 * len(ids)


@pytest.fixture
def queries():
    return pa.table(
        {
            "query": ["a", "a", "b", "c", "c", "c"],
            "x": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
            "label": [1, 0, 1, 0, 0, 1],
            "title": list("uvwxyz"),
            "tokens": [[1], [2, 3], [], [4], [5], [6]],
            "item": [{"price": n, "name": str(n)} for n in range(6)],
        }
    )


def test_group_entries_are_ragged_or_padded(queries):
    columns = {"features": ["x", "label"]} | {name: name for name in queries.column_names}
    pad = {"features": -1, "label": -100, "tokens": 0}
    batch = read_single_batch(queries, group_by="query", columns=columns, pad=pad)
    assert batch["query"] == ["a", "b", "c"]
    assert isinstance(batch["x"], Ragged)
    assert to_rows(batch["x"]) == [[1, 2], [3], [4, 5, 6]]
    assert batch["label"].tolist() == [[1, 0, -100], [1, -100, -100], [0, 0, 1]]
    assert batch["features"][1].tolist() == [[3, 1], [-1, -1], [-1, -1]]
    assert batch["tokens"][0].tolist() == [[1, 0], [2, 3], [0, 0]]
    assert all(batch[f"{key}_lengths"].tolist() == [2, 1, 3] for key in pad)
    assert batch["title"] == [["u", "v"], ["w"], ["x", "y", "z"]]
    assert to_rows(batch["item"])[1] == {"price": [2], "name": ["2"]}


def test_window_entries_have_window_axis(queries):
    columns = {"features": ["x", "label"], "query": "query", "title": "title", "tokens": "tokens"}
    batch = read_single_batch(
        queries,
        group_by="query",
        sliding_window=SlidingWindow(2),
        columns=columns,
        pad={"tokens": 0},
        encode=Encoder({"query": Vocabulary()}).fit(queries),
    )
    assert batch["features"].tolist() == [[[1, 1], [2, 0]], [[4, 0], [5, 0]], [[5, 0], [6, 1]]]
    assert batch["title"] == [["u", "v"], ["x", "y"], ["y", "z"]]
    assert batch["tokens"].shape == (3, 2, 2)
    assert batch["tokens_lengths"].tolist() == [[1, 2], [1, 1], [1, 1]]
    first, second, third = batch["query"].tolist()
    assert first != second == third
    batch["features"][1].zero_()  # Overlapping windows share no memory.
    assert batch["features"][2].tolist() == [[5, 0], [6, 1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.uint32])
def test_pad_supports_every_dtype(queries, dtype):
    options = {"columns": ["label"], "dtypes": {"label": dtype}, "pad": {"label": 0}}
    labels = read_single_batch(queries, group_by="query", **options)["label"]
    assert (labels.dtype, labels.tolist()) == (dtype, [[1, 0, 0], [1, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize("window", [None, SlidingWindow(2)])
def test_functions_see_rows_of_cells_and_batches_of_items(queries, window):
    def get_last_values(batch):
        return [values[-1] for values in to_rows(batch["x"])]

    loader = ParquetLoader(
        queries,
        2,
        columns=["x"],
        group_by="query",
        sliding_window=window,
        map_cells={"x": lambda value: value * 10},
        map_batches=get_last_values,
    )
    assert list(loader) == ([[20, 50], [60]] if window else [[20, 30], [60]])


@pytest.mark.parametrize("keys", [[None, None, "a", "a"], [np.nan, -np.nan, 0.0, -0.0]])
def test_null_and_nan_keys_form_groups(tmp_path, keys):
    path = write_columns(tmp_path / "a", {"key": keys, "id": range(4)}, 1)
    assert to_rows(read_single_batch(path, group_by="key")["id"]) == [[0, 1], [2, 3]]


def test_partition_column_groups_its_files(tmp_path):
    for index in range(4):
        write_columns(tmp_path / f"key={index // 3}" / f"{index}", {"id": [index]})
    expected = [{"key": 0, "id": [0, 1, 2]}, {"key": 1, "id": [3]}]
    assert collect_rows(create_loader(tmp_path)) == expected


@pytest.mark.parametrize(
    ("data_type", "max_gap", "options"),
    [
        (pa.timestamp("ns", "UTC"), 24 * HOUR, {}),
        (pa.timestamp("ms"), np.timedelta64(47, "h"), {}),
        (pa.timestamp("ms"), 86_400, {"time_unit": "s"}),
        (pa.date32(), 24 * HOUR, {}),
        (pa.date32(), 1, {}),
    ],
)
def test_max_gap_is_converted_to_column_unit(data_type, max_gap, options):
    times = pa.array([0, 1, 3, 4], pa.date32()).cast(data_type)
    table = pa.table({"key": [0] * 4, "id": range(4), "time": times})
    window = SlidingWindow(2, time_column="time", max_gap=max_gap)
    items = collect_rows(create_loader(table, sliding_window=window, **options))
    assert [item["id"] for item in items] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("times", "max_gap"),
    [
        (np.arange(-500, 500) / 10, 0.1),
        (np.arange(1000) * 0.1, 0.1),
        (1.7e9 + np.arange(1000) / 1000, 0.001),
        (np.float32(np.arange(1000) / 10), 0.1),
        (np.float32(2**23 + np.arange(1000)), 1),
    ],
)
def test_rounding_error_of_float_times_is_not_a_gap(times, max_gap):
    table = pa.table({"key": [0] * 999, "id": range(999), "time": np.delete(times, 700)})
    window = SlidingWindow(2, time_column="time", max_gap=max_gap)
    starts = [item["id"][0] for item in collect_rows(create_loader(table, sliding_window=window))]
    assert starts == [*range(699), *range(700, 998)]


def test_key_stored_apart_raises_with_sort_hint(tmp_path):
    table = pa.table({"key": ["a", "b", "b", "c", "a"], "id": range(5)})
    hint = r"sort_by\(\[\('key', 'ascending'\)\]\)"
    with pytest.raises(ValueError, match=f"stored together, but 'a' .*{hint}"):
        create_loader(table)
    with expect_deferred_error(ValueError, rf"0\.parquet and again.*1\.parquet.*{hint}"):
        list(create_loader(write_parts(tmp_path, table, 2, 1)))
    assert len(create_loader(table, 1, filters=[("id", "<", 4)])) == 3


@pytest.mark.parametrize(
    ("times", "max_gap", "message"),
    [
        ([1, 3, 2], None, r"out of order at 2 .*\('time', 'ascending'\)"),
        ([1, None, 2], None, "finite values"),
        (["1", "2", "3"], None, "'time' is string"),
        ([1, 2, 3], HOUR, "max_gap must be a number"),
    ],
)
def test_invalid_time_column_raises(tmp_path, times, max_gap, message):
    path = write_columns(tmp_path / "a", {"key": [0] * 3, "id": range(3), "time": times}, 1)
    with pytest.raises(ValueError, match=message):
        create_loader(path, sliding_window=SlidingWindow(2, time_column="time", max_gap=max_gap))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "qurey"}, "did you mean 'query'"),
        ({"group_by": "tokens"}, "single values"),
        ({"group_by": ["query"]}, "group_by must be a column name"),
        ({"group_by": None, "sliding_window": SlidingWindow(2)}, "needs group_by"),
        ({"sliding_window": 2}, "must be a SlidingWindow"),
        ({"columns": ["tokens"]}, r"pad=\{'tokens': VALUE\}"),
        ({"columns": ["title"], "pad": {"title": 0}}, "pad needs numbers"),
        ({"columns": ["label"], "pad": {"label": 0.5}}, "int64 cannot hold"),
    ],
)
def test_invalid_options_raise_at_construction(queries, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ParquetLoader(queries, **{"group_by": "query", "columns": ["x"]} | options)


@pytest.mark.parametrize(
    "arguments",
    [{"length": 0}, {"stride": 0}, {"max_gap": 1}, {"time_column": "time", "max_gap": -HOUR}],
)
def test_invalid_sliding_window_raises(arguments):
    with pytest.raises(ValueError, match=list(arguments)[-1]):
        SlidingWindow(**{"length": 2} | arguments)


@pytest.mark.parametrize(
    "options",
    [{"group_by": None}, {"group_by": "id"}, {"sliding_window": SlidingWindow(1, stride=9)}],
)
def test_state_with_other_grouping_raises(options):
    table = create_table([3, 4, 5])
    loaders = create_loader(table), create_loader(table, **options)
    assert loaders[0].fingerprint() != loaders[1].fingerprint()
    for saved, other in (loaders, loaders[::-1]):
        with pytest.raises(ValueError, match=r"the state is for .*group_by='key'"):
            other.load_state_dict(saved.state_dict())


def test_resume_ignores_new_file_that_repeats_a_key(tmp_path):
    directory = write_parts(tmp_path, create_table([3, 4, 5, 2]), 2, 3)
    batches = iter(loader := create_loader(directory, 1, shuffle=True))
    next(batches)
    write_columns(directory / "new", create_table([3, 4, 5, 2]))
    with pytest.warns(UserWarning, match="stored together"):
        resumed = create_loader(directory, 1, shuffle=True)
    with pytest.warns(UserWarning, match="1 new file"):
        resumed.load_state_dict(loader.state_dict())
    assert collect_rows(resumed) == collect_rows(batches)


@pytest.mark.filterwarnings("ignore:sliding_window has no time_column")
def test_windows_without_time_column_refuse_partitions_out_of_order(tmp_path):
    for month in (8, 9, 10):
        write_columns(tmp_path / f"month={month}" / "a", {"key": [0], "id": [month]})
    options = {"sliding_window": SlidingWindow(2)}
    loader = create_loader(tmp_path, filters=[("month", "<", 10)], **options)
    assert collect_rows(loader) == [{"key": 0, "id": [8, 9]}]
    with pytest.raises(ValueError, match=r"spans .*month=10.* and .*month=8.*time_column=NAME"):
        create_loader(tmp_path, **options).fingerprint()


@pytest.mark.filterwarnings("ignore:sliding_window has no time_column")
def test_windows_without_time_column_refuse_group_in_two_appends(tmp_path):
    deltalake, options = pytest.importorskip("deltalake"), {"sliding_window": SlidingWindow(2)}
    for key in (0, 1):
        deltalake.write_deltalake(
            tmp_path, pa.table({"key": [key] * 2, "id": [0, 1]}), mode="append"
        )
    assert create_loader(tmp_path, **options).num_rows == 2
    deltalake.write_deltalake(tmp_path, pa.table({"key": [1], "id": [2]}), mode="append")
    with pytest.raises(ValueError, match="do not give the order of its rows"):
        create_loader(tmp_path, filters=[("key", "=", 1)], **options).fingerprint()


def test_windows_without_time_column_span_the_parts_of_a_table_in_memory():
    ids = np.arange(3_000_000)
    loader = create_loader(pa.table({"key": ids * 0, "id": ids}), sliding_window=SlidingWindow(2))
    assert loader.fingerprint()["rows"]["files"] > 1
    assert loader.num_rows == len(ids) - 1


def test_windows_skip_deleted_rows_of_delta_table(tmp_path):
    deltalake, table = pytest.importorskip("deltalake"), create_table([9, 4, 12])
    deltalake.write_deltalake(tmp_path, table, partition_by=["key"])
    deltalake.DeltaTable(tmp_path).delete("id = 17")
    window = SlidingWindow(3, time_column="time", max_gap=2)
    items = collect_rows(create_loader(tmp_path, sliding_window=window, shuffle=True))
    assert sort_items(items) == compute_expected_items(table.filter(pc.field("id") != 17), window)


@pytest.mark.parametrize("window", [None, SlidingWindow(3)])
def test_pinned_and_disk_cached_batches_equal_plain_ones(tmp_path, monkeypatch, window):
    FakePinnedAllocator(monkeypatch)
    directory = write_parts(tmp_path / "data", create_table([5, 1, 9, 4] * 3), 2, 7)
    options = {"shuffle": True, "shuffle_bytes": 200, "sliding_window": window}
    plain = create_loader(directory, **options)
    cached = create_loader(
        directory, pin_memory=True, cache_directory=tmp_path / "cache", **options
    )
    for _ in range(2):
        assert_pinned_and_equal(cached, plain)


def test_windows_are_complete_in_interleaved_order(tmp_path):
    table = create_table([50, 7, 93] * 4)
    blobs = pa.repeat(bytes(160_000), len(table))
    path = write_columns(tmp_path / "a", table.append_column("blob", blobs), 20)
    window = SlidingWindow(3, stride=7)
    loader = create_loader(path, 8, columns=None, shuffle=True, sliding_window=window)
    assert json.loads(loader.state_dict()["version"])["interleaved"]
    items = collect_rows({key: batch[key] for key in ("key", "id")} for batch in loader)
    assert sort_items(items) == compute_expected_items(table, window)


def test_overlapping_windows_are_not_materialized_ahead(tmp_path):
    row_count, length = 200_000, 128
    columns = {"key": np.arange(row_count) // 50_000, "id": np.arange(row_count)}
    path = write_columns(tmp_path / "a", columns, 5_000)
    options = {"shuffle": True, "shuffle_bytes": 400_000, "num_threads": 2}
    loader = create_loader(path, 256, sliding_window=SlidingWindow(length), **options)
    tracemalloc.start()
    try:
        arrow_bytes = pa.total_allocated_bytes()
        arrow_bytes = max(pa.total_allocated_bytes() for _ in loader) - arrow_bytes
        peak_bytes = arrow_bytes + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < row_count * length * 8 // 4
