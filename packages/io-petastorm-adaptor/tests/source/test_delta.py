"""Delta tables, including ones that change during a run."""

import json
import pickle
import shutil
import sys
from urllib.parse import quote

import pyarrow as pa
import pytest
from deletion_vectors import delete_rows
from parquet_files import collect_ids, collect_rows

from io_petastorm_adaptor import HashSplit, ParquetLoader

deltalake = pytest.importorskip("deltalake")
SHUFFLED = {"columns": ["id"], "shuffle": True, "shuffle_bytes": 300}


def append_rows(table_path, rows, mode="append", **columns):
    table = pa.table({"id": rows, "day": [row // 100 for row in rows], **columns})
    deltalake.write_deltalake(
        table_path,
        table,
        mode=mode,
        schema_mode="merge",
        partition_by=["day"],
        writer_properties=deltalake.WriterProperties(max_row_group_size=30),
    )


@pytest.fixture
def table_path(tmp_path):
    append_rows(tmp_path / "a table", range(200))
    return tmp_path / "a table"


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True, "shuffle_bytes": 100}, {"shuffle": True, "cache": True}]
)
def test_deleted_rows_combine_with_filters_splits_and_ranks(table_path, options):
    pytest.importorskip("pyroaring")
    delete_rows(table_path, lambda rows: [*range(0, rows, 7), *range(30, 60)])
    remaining_ids = [row for row in range(200) if row % 100 % 7 and not 30 <= row % 100 < 60]
    assert sorted(collect_ids(ParquetLoader(table_path, 9, **options))) == remaining_ids
    filter_options = {
        "filters": [[("id", ">", 65), ("day", "=", 0)], [("id", ">", 170)]],
        **options,
    }
    loaders = [
        ParquetLoader(
            table_path, 4, split=HashSplit("id", *bounds), shard=(rank, 2), **filter_options
        )
        for bounds in [(0, 0.5), (0.5, 1)]
        for rank in range(2)
    ]
    rows = [row for loader in loaders for row in collect_ids(loader)]
    assert sorted(rows) == [row for row in remaining_ids if 65 < row < 100 or row > 170]


def test_older_version_lacks_added_column(table_path):
    append_rows(table_path, [200], note=["new"])
    newest = sorted(collect_rows(ParquetLoader(table_path, 64)), key=lambda row: row["id"])
    assert newest[-2:] == [
        {"id": 199, "day": 1, "note": None},
        {"id": 200, "day": 2, "note": "new"},
    ]
    older = ParquetLoader(deltalake.DeltaTable(table_path, version=0), 64)
    assert collect_rows(pickle.loads(pickle.dumps(older))) == [
        {"id": row, "day": row // 100} for row in range(200)
    ]


def test_overwritten_data_file_raises(tmp_path):
    for index, name in enumerate("ab"):
        deltalake.write_deltalake(tmp_path / name, pa.table({"id": [index + 1]}))
    (data_path,), (other_path,) = ((tmp_path / name).glob("*.parquet") for name in "ab")
    loader = ParquetLoader(tmp_path / "a")
    data_path.touch()
    assert collect_ids(loader) == [1]
    shutil.copy(other_path, data_path)
    with pytest.raises(OSError, match=f"{data_path.name} has changed"):
        list(loader)


def test_resume_keeps_version_until_it_is_vacuumed(table_path):
    uninterrupted = ParquetLoader(table_path, 16, **SHUFFLED)
    batches = iter(uninterrupted)
    next(batches)
    state = uninterrupted.state_dict()
    expected = [collect_ids(batches), collect_ids(uninterrupted)]
    append_rows(table_path, [7, 8], "overwrite")

    resumed = ParquetLoader(table_path, 16, **SHUFFLED)
    with pytest.warns(UserWarning, match="is now at version 1; reading version 0"):
        resumed.load_state_dict(state)
    assert collect_ids(resumed) == expected[0]
    resumed_again = ParquetLoader(table_path, 16, **SHUFFLED)
    with pytest.warns(UserWarning, match="reading version 0"):
        resumed_again.load_state_dict(resumed.state_dict())
    assert collect_ids(resumed_again) == expected[1]

    deltalake.DeltaTable(table_path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    fresh = ParquetLoader(table_path, 16, **SHUFFLED)
    with pytest.raises(ValueError, match=r"vacuumed.*restart_loaders"):
        fresh.load_state_dict(state)
    assert sorted(collect_ids(fresh)) == [7, 8]
    deltalake.DeltaTable(table_path).create_checkpoint()
    (table_path / "_delta_log" / f"{0:020}.json").unlink()
    with pytest.raises(ValueError, match=r"version 0 .*has left its log"):
        fresh.load_state_dict(state)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_new_version_with_nulls_does_not_block_resume(table_path, mode):
    state = ParquetLoader(table_path).state_dict()
    table = pa.table({"id": [None, 1], "day": [0, 0]})
    deltalake.write_deltalake(table_path, table, mode=mode, partition_by=["day"])
    with pytest.warns(UserWarning, match="has nulls"):
        loader = ParquetLoader(table_path, 200)
    with pytest.warns(UserWarning, match="reading version 0"):
        loader.load_state_dict(state)
    assert collect_ids(loader) == list(range(200))


def test_state_loads_for_moved_table_but_not_for_recreated_table(table_path):
    state = ParquetLoader(table_path).state_dict()
    ParquetLoader(shutil.move(table_path, table_path.with_name("moved"))).load_state_dict(state)
    append_rows(table_path, range(200))
    with pytest.raises(ValueError, match="another Delta table"):
        ParquetLoader(table_path).load_state_dict(state)


def test_table_without_files_is_empty(tmp_path):
    deltalake.DeltaTable.create(tmp_path, pa.schema({"id": pa.int64(), "day": pa.string()}))
    loader = ParquetLoader(tmp_path, filters=[("day", "=", "Monday")], shuffle=True)
    loader.load_state_dict(loader.state_dict())
    assert (len(loader), list(loader)) == (0, [])


def test_missing_deltalake_shows_install_command(table_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match="pip install 'deltalake"):
        ParquetLoader(table_path)


@pytest.mark.parametrize("prefix", ["file://", "file://localhost", "file:", ""])
@pytest.mark.parametrize("has_deleted_rows", [False, True])
def test_shallow_clone_with_absolute_paths_is_read(tmp_path, prefix, has_deleted_rows):
    source, clone = tmp_path / "a 100%25 table", tmp_path / "clone"
    append_rows(source, range(200))
    commit_path = f"_delta_log/{0:020}.json"
    actions = list(map(json.loads, (source / commit_path).read_text().splitlines()))
    for action in filter(None, (action.get("add") for action in actions)):
        action["path"] = f"{prefix}{quote(str(source))}/{action['path']}"
    (clone / "_delta_log").mkdir(parents=True)
    (clone / commit_path).write_text("\n".join(map(json.dumps, actions)))
    expected = list(range(200))
    if has_deleted_rows:
        pytest.importorskip("pyroaring")
        delete_rows(clone, lambda row_count: range(1, row_count))
        expected = [0, 100]
    assert collect_ids(ParquetLoader(clone, 64)) == expected


def test_option_error_in_table_with_history_raises_at_construction(tmp_path):
    append_rows(tmp_path, range(3))
    append_rows(tmp_path, range(3, 5))
    with pytest.raises(ValueError, match="unknown column 'typo'"):
        ParquetLoader(tmp_path, columns=["typo"])
