"""Iceberg tables, including ones that change during a run."""

import gzip
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from parquet_files import collect_ids, collect_rows

from io_petastorm_adaptor import Downsampler, ParquetLoader, SlidingWindow

pytest.importorskip("pyarrow", "18")  # pyiceberg needs that to write.
memory = pytest.importorskip("pyiceberg.catalog.memory")
types = pytest.importorskip("pyiceberg.types")


def create_rows(start, stop):
    users = [{"age": row, "visits": [{"page": row}]} for row in range(start, stop)]
    rows = range(start, stop)
    return pa.table({"id": rows, "day": [row // 10 for row in rows], "user": users})


@pytest.fixture
def table(tmp_path):
    with memory.InMemoryCatalog("test", warehouse=tmp_path.as_uri()) as catalog:
        catalog.create_namespace("db")
        table = catalog.create_table("db.events", create_rows(0, 1).schema)
        yield table


def test_windows_and_samples_cover_all_files(table):
    table.append(create_rows(0, 20))
    table.append(create_rows(20, 30))
    options = {"columns": ["id"], "filters": [("id", "!=", 4)], "shuffle": True}
    windows = ParquetLoader(table, 4, group_by="day", sliding_window=SlidingWindow(10), **options)
    assert sorted(collect_ids(windows)) == [list(range(10, 20)), list(range(20, 30))]
    ids = collect_ids(ParquetLoader(table, 4, row_sampler=Downsampler("day", {2: 0.3}), **options))
    assert (len(set(ids)), sum(row >= 20 for row in ids)) == (22, 3)


def test_columns_are_matched_by_field_id_at_any_depth(table):
    table.append(create_rows(0, 2))
    first = table.current_snapshot().snapshot_id
    with table.update_schema() as update:
        update.rename_column("id", "day_before").rename_column("user.age", "years")
        update.rename_column("user.visits.page", "url").delete_column("day")
    with table.update_schema() as update:
        update.add_column("day", types.StringType()).add_column(("user", "age"), types.StringType())
    user = {"years": 1, "visits": [{"url": 1}], "age": None}
    for source in (table, table.metadata_location):
        loader = ParquetLoader(source, filters=[("day_before", ">", 0)], dtypes={"user": object})
        copy = pickle.loads(pickle.dumps(loader))
        assert collect_rows(copy) == [{"day_before": 1, "user": user, "day": None}]
    older = ParquetLoader(table.scan(snapshot_id=first), 2, dtypes={"user": object})
    assert collect_rows(older) == create_rows(0, 2).to_pylist()
    with pytest.raises(ValueError, match="give the loader filters="):
        ParquetLoader(table.scan("day_before > 0"))


@pytest.mark.parametrize("filters", [[("day", "=", 1)], pc.field("day") == 1])
def test_files_older_than_partition_spec_are_not_pruned(table, filters):
    table.append(create_rows(0, 15))
    with table.update_spec() as update:
        update.add_identity("day")
    table.append(create_rows(15, 30))
    assert sorted(collect_ids(ParquetLoader(table, filters=filters))) == list(range(10, 20))


def test_resume_keeps_snapshot_and_schema_until_expiry(table):
    assert list(ParquetLoader(table)) == []
    table.append(create_rows(0, 30))
    first = table.current_snapshot().snapshot_id
    options = {"shuffle": True, "dtypes": {"user": object}}
    uninterrupted = ParquetLoader(table, 4, **options)
    batches = iter(uninterrupted)
    next(batches)
    state = uninterrupted.state_dict()
    table.overwrite(create_rows(50, 60))
    with table.update_schema() as update:
        update.rename_column("user.age", "years")

    resumed = ParquetLoader(table, 4, **options)
    with pytest.warns(UserWarning, match=f"reading snapshot {first}"):
        resumed.load_state_dict(state)
    assert [collect_rows(resumed), collect_rows(resumed)] == [
        collect_rows(batches),
        collect_rows(uninterrupted),
    ]
    table.maintenance.expire_snapshots().by_id(first).commit()
    with pytest.raises(ValueError, match=rf"snapshot {first} .* has expired.*restart_loaders"):
        ParquetLoader(table, 4, **options).load_state_dict(state)


@pytest.mark.parametrize("change", ["nulls", "dropped column"])
def test_incompatible_new_snapshot_does_not_block_resume(table, change):
    table.append(create_rows(0, 3))
    state = ParquetLoader(table, columns=["id"]).state_dict()
    if change == "nulls":
        table.append(create_rows(3, 5).set_column(0, "id", [[3, None]]))
    else:
        table.update_schema().delete_column("id").commit()
    with pytest.warns(UserWarning, match="on first use"):
        loader = ParquetLoader(table, columns=["id"])
    with pytest.warns(UserWarning, match="is now at"):
        loader.load_state_dict(state)
    assert collect_ids(loader) == [0, 1, 2]


def test_percent_signs_in_paths_are_literal(table, tmp_path):
    table.update_schema().add_column("city", types.StringType()).commit()
    table.update_spec().add_identity("city").commit()
    cities = ["São Paulo", "a/b", "100%", "?x=1#"]
    table.append(create_rows(0, 4).append_column("city", [cities]))
    rows = collect_rows(ParquetLoader(table, columns=["id", "city"]))
    assert [row["city"] for row in sorted(rows, key=lambda row: row["id"])] == cities
    (directory,) = tmp_path.rglob("city=100%25")
    directory.rename(directory.with_name("city=100%"))
    with pytest.raises(FileNotFoundError, match="city=100%25"):
        ParquetLoader(table)


@pytest.mark.parametrize("name", ["v1.gz.metadata.json", "v1.metadata.json.gz"])
def test_compressed_metadata_file_loads(table, tmp_path, name):
    table.append(create_rows(0, 2))
    (tmp_path / name).write_bytes(gzip.compress(table.metadata.model_dump_json().encode()))
    assert collect_ids(ParquetLoader(tmp_path / name)) == [0, 1]


def test_struct_field_that_a_file_lacks_takes_its_partition_value(table, tmp_path):
    table.update_spec().add_field("user.age", "identity", "age").commit()
    table.append(create_rows(0, 3))
    expected = collect_rows(ParquetLoader(table))
    for path in [*tmp_path.rglob("age=0/*.parquet"), *tmp_path.rglob("age=2/*.parquet")]:
        rows = pq.ParquetFile(path).read()
        field = rows.schema.field("user")
        schema = rows.schema.set(2, field.with_type(pa.struct([field.type.field("visits")])))
        pq.write_table(pa.Table.from_pylist(rows.to_pylist(), schema), tmp_path / "rewritten")
        # The manifest has the file's size, so keep that by padding before the footer.
        data = (tmp_path / "rewritten").read_bytes()
        footer_size = int.from_bytes(data[-8:-4], "little") + 8
        padding = bytes(path.stat().st_size - len(data))
        path.write_bytes(data[:-footer_size] + padding + data[-footer_size:])
    assert collect_rows(ParquetLoader(table)) == expected
    assert sorted(row["user"]["age"] for row in expected) == [0, 1, 2]
