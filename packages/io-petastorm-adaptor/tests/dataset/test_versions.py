"""Resuming on a source whose files have changed, and errors that are deferred for a resume."""

import json
import os
import pickle
import random
import shutil
import time
from pathlib import Path

import pyarrow.compute as pc
import pytest
from parquet_files import collect_ids, collect_rows, write_columns, write_ids

from io_petastorm_adaptor import HashSplit, ParquetLoader
from io_petastorm_adaptor._dataset.file_set_sketch import create_sketch, find_sketched_names

OPTIONS = {"shuffle": True, "shuffle_bytes": 200}


def save_after_one_batch(source, **options):
    """Return the state after one batch, and the remaining rows of this epoch and the next."""
    loader = ParquetLoader(source, 4, **options)
    batches = iter(loader)
    next(batches)
    return loader.state_dict(), [collect_rows(batches), collect_rows(loader)]


@pytest.mark.parametrize("filters", [None, [("day", "!=", 2), ("id", ">", 3)]])
def test_resume_ignores_new_files_in_all_later_epochs(tmp_path, filters):
    for day in range(1, 5):
        write_columns(
            tmp_path / "old" / f"day={day}" / "b", {"id": range(10 * day, 10 * day + 10)}, 5
        )
    state, expected = save_after_one_batch(tmp_path / "old", filters=filters, **OPTIONS)
    # Among them, older than them, and with another type for the partition and for a column.
    os.utime(write_columns(tmp_path / "old" / "day=1" / "a", {"id": [99.5], "more": [1.0]}), (0, 0))
    write_columns(tmp_path / "old" / "day=2.5" / "a", {"id": [98], "more": [1.0]})
    directory = shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    for epoch in expected:
        loader = ParquetLoader(directory, 4, filters=filters, **OPTIONS)
        with pytest.warns(UserWarning, match=r"2 new file.*day=1/a.*restart_loaders"):
            loader.load_state_dict(state)
        assert repr(collect_rows(loader)) == repr(epoch)
        state = loader.state_dict()
    assert 98 in collect_ids(ParquetLoader(directory, filters=filters))


@pytest.mark.parametrize("new_file", [False, True])
@pytest.mark.parametrize("change", ["rewrite", "remove"])
def test_resume_with_changed_file_raises(tmp_path, change, new_file):
    path = write_ids(tmp_path, [[10]] * 3) / "00001.parquet"
    state, size = ParquetLoader(tmp_path).state_dict(), path.stat().st_size
    if change == "remove":
        path.unlink()
    else:
        assert write_columns(path, {"id": range(50, 60)}).stat().st_size == size
    if new_file:
        write_columns(tmp_path / "new", {"id": range(10)})
    with pytest.raises(ValueError, match="footer" if change == "rewrite" else "other names"):
        ParquetLoader(tmp_path).load_state_dict(state)


DAY_SECONDS = 86_400
VALID_COLUMNS = {"id": [90], "n": [1]}
# A new file's path and contents, options that it does not fit, and the error.
INVALID_FILES = {
    "conflicting type": ("day=9/new", VALID_COLUMNS | {"n": ["one"]}, {}, "'n' is int64"),
    "nulls": ("day=9/new", {"id": [90, 91], "n": [1, None]}, {}, "'n' has nulls"),
    "missing column": ("day=9/new", {"id": [90]}, {}, "'n' has nulls"),
    "too large": (
        "day=9/new",
        VALID_COLUMNS | {"n": [300]},
        {"dtypes": {"n": "int8"}},
        "does not fit",
    ),
    "text partition": (
        "day=late/new",
        VALID_COLUMNS,
        {"filters": [("day", ">", 1)]},
        "'day', which is string",
    ),
    "float key": (
        "day=9/new",
        VALID_COLUMNS | {"n": [0.5]},
        {"split": HashSplit("n", 0, 1)},
        "use integers",
    ),
    "stacked text": (
        "day=late/new",
        VALID_COLUMNS,
        {"columns": {"x": ["id", "day"]}},
        "can stack only",
    ),
    "split": (
        "day=late/new",
        VALID_COLUMNS,
        {"split": HashSplit("day", 0, 0.7)},
        "integers and text",
    ),
    "no partition": ("new", VALID_COLUMNS, {}, "'day' has nulls"),
    "other partition": ("day=9/hour=1/new", VALID_COLUMNS, {}, "'hour' has nulls"),
    "empty": ("day=0/new", b"", {"filters": [("day", "!=", 2)]}, "new is empty"),
    "half written": ("day=9/new", b"PAR1 and half a page", {}, "new is truncated"),
    "no Parquet": ("day=9/new.csv", b"id,n", {}, "not a Parquet file"),
}


def set_age(path, age_days):
    os.utime(path, (time.time() - age_days * DAY_SECONDS,) * 2)
    return path


@pytest.fixture
def days(tmp_path):
    for day in range(1, 5):
        columns = {"id": range(10 * day, 10 * day + 10), "n": range(10)}
        set_age(write_columns(tmp_path / "t" / f"day={day}" / "a", columns, 5), 50 - day)
    return tmp_path / "t"


def add_invalid_file(directory, case, age_days=0):
    name, contents, _, _ = INVALID_FILES[case]
    path = write_columns(
        directory / name, VALID_COLUMNS if isinstance(contents, bytes) else contents
    )
    if isinstance(contents, bytes):
        path.write_bytes(contents)
    return set_age(path, age_days)


def create_with_deferred_error(directory, error="", **options):
    with pytest.warns(UserWarning, match=f"(?s){error}.*on first use"):
        return ParquetLoader(directory, 4, **options)


@pytest.mark.slow
@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_new_file_fails_fresh_run_but_not_resume(days, case):
    options, error = OPTIONS | INVALID_FILES[case][2], INVALID_FILES[case][3]
    state, expected = save_after_one_batch(days, **options)
    add_invalid_file(days, case, age_days=3)
    set_age(write_columns(days / "day=5" / "valid", VALID_COLUMNS), 1)
    loader = pickle.loads(pickle.dumps(create_with_deferred_error(days, error, **options)))
    iter(loader)  # As Lightning does, before it loads a state.
    for use in (collect_ids, len, ParquetLoader.fingerprint):
        with pytest.raises(TypeError if use is len else ValueError, match=error):
            use(loader)
    with pytest.warns(UserWarning, match="2 new file"):
        loader.load_state_dict(state)
    assert [collect_rows(loader), collect_rows(loader)] == expected


@pytest.mark.parametrize("age_days", [0, 49, 400])
def test_data_error_is_deferred_regardless_of_file_age(days, age_days):
    add_invalid_file(days, "nulls", age_days)
    with pytest.raises(ValueError, match="'n' has nulls"):
        collect_ids(create_with_deferred_error(days, "'n' has nulls"))


def test_data_error_in_single_file_raises_at_construction(tmp_path):
    with pytest.raises(ValueError, match="'n' has nulls"):
        ParquetLoader(add_invalid_file(tmp_path, "nulls"))


def test_resume_succeeds_if_first_files_lack_its_columns_or_rows(days):
    for day in range(5, 12):
        set_age(
            write_columns(days / f"day={day}" / "a", VALID_COLUMNS | {"score": [0.5]}), 20 - day
        )
    for options in ({"columns": ["id", "n", "score"]}, {"filters": [("day", ">", 7)]}):
        state, expected = save_after_one_batch(days, **options)
        path = add_invalid_file(days, "nulls")
        loader = create_with_deferred_error(days, **options)
        with pytest.warns(UserWarning, match="1 new file"):
            loader.load_state_dict(state)
        assert repr([collect_rows(loader), collect_rows(loader)]) == repr(expected)
        path.unlink()


def test_state_saved_with_deferred_error_keeps_error_and_accepts_fix(days):
    add_invalid_file(days, "nulls")
    fresh, restarted = create_with_deferred_error(days), create_with_deferred_error(days)
    fresh.set_epoch(3)
    state = fresh.state_dict()
    restarted.load_state_dict(state)
    with pytest.raises(ValueError, match="has nulls"):
        collect_ids(restarted)
    fixed = ParquetLoader(days, fill_nulls={"n": 0})
    fixed.load_sharded_state([state | {"shard": [rank, 2]} for rank in range(2)])
    assert fixed.state_dict()["order"].keys() == state["order"].keys()  # dcp.load needs that.
    assert (fixed.state_dict()["epoch"], len(collect_ids(fixed))) == (3, 42)


def test_undoing_resume_restores_deferred_error(days):
    state = ParquetLoader(days).state_dict()
    add_invalid_file(days, "nulls")
    loader = create_with_deferred_error(days)
    before = loader.state_dict()
    with pytest.warns(UserWarning, match="1 new file"):
        loader.load_state_dict(state)
    loader.load_state_dict(before)  # As CombinedLoader does when another child refuses its state.
    with pytest.raises(ValueError, match="has nulls"):
        collect_ids(loader)


def test_resume_raises_while_its_own_file_is_truncated(days):
    write_columns(days / "day=9" / "new", VALID_COLUMNS)
    state = ParquetLoader(days).state_dict()
    add_invalid_file(days, "half written")
    with pytest.raises(ValueError, match="new is truncated"):
        create_with_deferred_error(days).load_state_dict(state)


def test_state_stays_valid_after_invalid_file_is_hidden(days):
    state, expected = save_after_one_batch(days, **OPTIONS)
    path = add_invalid_file(days, "conflicting type")
    path.rename(path.with_name("_new"))
    loader = ParquetLoader(days, 4, **OPTIONS)
    loader.load_state_dict(state)
    assert collect_rows(loader) == expected[0]


@pytest.mark.parametrize("options", [{"columns": ["typo"]}, {"pad": {"n": 0}}])
def test_option_error_with_several_files_raises_at_construction(days, options):
    write_columns(days / "day=5" / "a", VALID_COLUMNS)
    with pytest.raises(ValueError, match=r"typo|pad needs"):
        ParquetLoader(days, **options)


def test_resume_ignores_changes_to_pruned_files(days):
    options = {"filters": [("day", ">", 1)], **OPTIONS}
    state, expected = save_after_one_batch(days, **options)
    shutil.rmtree(days / "day=1")
    for day in (0, 5):
        write_columns(days / f"day={day}" / "a", VALID_COLUMNS)
    loader = ParquetLoader(days, 4, **options)
    with pytest.warns(UserWarning, match="1 new file"):
        loader.load_state_dict(state)
    assert collect_rows(loader) == expected[0]


def test_resume_with_wider_filter_raises(tmp_path):
    for day in range(3):
        write_columns(tmp_path / f"day={day}" / "a", {"id": [day]})
    state = ParquetLoader(tmp_path, filters=[("day", "<", 2)]).state_dict()
    with pytest.raises(ValueError, match="other rows"):
        ParquetLoader(tmp_path, filters=[("day", "<", 3)]).load_state_dict(state)


def test_pass_continues_after_modification_time_changes(tmp_path):
    directory = write_ids(tmp_path, [[10]] * 20)
    batches = iter(ParquetLoader(directory, 10, shuffle_bytes=80, num_threads=1))
    next(batches)
    for path in directory.iterdir():
        os.utime(path, (1, 1))
    assert collect_ids(batches) == list(range(10, 200))


@pytest.mark.parametrize(
    ("old_count", "new_count", "touched_count", "has_times"),
    [(50_000, 150, 0, False), (20_000, 20_000, 70, True), (60, 1_000, 0, False)],
)
def test_sketch_finds_its_names_among_many(old_count, new_count, touched_count, has_times):
    rng = random.Random(old_count)
    names = [f"part-{rng.getrandbits(64):x}" for _ in range(old_count + new_count)]
    sketch = create_sketch(names[:old_count])
    assert len(sketch) < 2_400
    times = {
        name: has_times * (touched_count <= n < old_count) * -1 for n, name in enumerate(names)
    }
    times |= dict.fromkeys(names[:touched_count], 1)
    listed = sorted(names)
    found = find_sketched_names(sketch, old_count, listed, [times[name] for name in listed])
    assert {name for name, keep in zip(listed, found, strict=True) if keep} == set(
        names[:old_count]
    )
    assert (
        find_sketched_names(sketch, old_count, names[1:], [times[name] for name in names[1:]])
        is None
    )


DATA = Path(__file__).parent / "data"
FORMAT_1 = json.loads((DATA / "format-1.json").read_text())  # Saved by release 0.1.1.


def resume_from_format_1(name, directory=DATA / "labels"):
    loader = ParquetLoader(directory, 2, filters=FORMAT_1[name]["filters"], shuffle=True)
    loader.load_state_dict(FORMAT_1[name]["state"])
    return loader


def test_format_1_state_raises_only_if_its_filter_kept_wrong_rows():
    assert collect_ids(resume_from_format_1("right")) == FORMAT_1["right"]["rest"]
    with pytest.raises(ValueError, match=r"4 then, 8 now.*wrong rows.*restart_loaders"):
        resume_from_format_1("wrong")


def test_file_dropped_by_format_1_filter_is_not_treated_as_new(tmp_path):
    for name in ("0", "1"):
        os.utime(shutil.copy(DATA / "zeros" / f"{name}.parquet", tmp_path), (int(name),) * 2)
    loader = ParquetLoader(tmp_path, 2, filters=pc.field("label").isin([0, 1]), shuffle=True)
    with pytest.raises(ValueError, match=r"4 then, 8 now.*wrong rows.*restart_loaders"):
        loader.load_state_dict(json.loads((DATA / "zeros-format-1.json").read_text()))


@pytest.mark.parametrize("name", ["unfiltered", "right"])
@pytest.mark.parametrize("new", [{"id": [99], "label": [1.0]}, {"id": ["text"], "label": [1.0]}])
def test_format_1_state_finds_its_files_among_newer_ones(tmp_path, name, new):
    set_age(shutil.copy(DATA / "labels" / "a.parquet", tmp_path), 1)
    if new["id"] == [99]:  # The filter keeps no row of this old file.
        set_age(
            write_columns(tmp_path / "1.parquet", {"id": [98], "label": [0.0]}),
            2 * (name == "right"),
        )
    write_columns(tmp_path / "0.parquet", new)
    with pytest.warns(UserWarning, match="new file|on first use"):
        loader = resume_from_format_1(name, tmp_path)
    assert collect_ids(loader) == FORMAT_1[name]["rest"]


def test_format_1_state_with_wrong_rows_raises_despite_new_files(tmp_path):
    set_age(shutil.copy(DATA / "labels" / "a.parquet", tmp_path), 1)
    write_columns(tmp_path / "0.parquet", {"id": [99], "label": [1.0]})
    with pytest.raises(ValueError, match=r"4 then, 8 now.*wrong rows.*restart_loaders"):
        resume_from_format_1("wrong", tmp_path)
