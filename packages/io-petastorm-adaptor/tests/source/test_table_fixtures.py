"""Delta and Iceberg tables from other writers give their expected rows."""

from uuid import UUID

import pytest
from external_fixtures import compute_row_digest, get_fixture_path, parametrize_fixtures
from parquet_files import collect_rows

from io_petastorm_adaptor import ParquetLoader


def assert_expected_rows(source, fixture):
    as_objects = dict.fromkeys(fixture["columns"].split(), object)
    loader = ParquetLoader(source, 7, dtypes=as_objects, shuffle=True, shuffle_bytes=2_000)
    rows = collect_rows(loader)
    assert len(rows) == loader.num_rows == fixture["rows"]
    for row in rows:
        if uuid := row.get("col_uuid"):  # DuckDB gave it as text.
            row["col_uuid"] = str(UUID(bytes=getattr(uuid, "bytes", uuid)))
    assert compute_row_digest(rows) == fixture["digest"], rows[:3]


@parametrize_fixtures("tables/delta")
def test_delta_fixture_gives_expected_rows(fixture):
    pytest.importorskip("deltalake")
    assert_expected_rows(get_fixture_path(fixture), fixture)


@parametrize_fixtures("tables/iceberg")
def test_iceberg_fixture_gives_expected_rows(fixture, monkeypatch):
    pytest.importorskip("pyiceberg")
    directory = get_fixture_path(fixture)
    # The paths in these tables are relative to tables/iceberg.
    monkeypatch.chdir(directory.parents[fixture["path"].count("/") - 2])
    source = directory / "metadata" / fixture["metadata"]
    if "equality" in fixture["path"]:
        with pytest.raises(ValueError, match="equality deletes"):
            ParquetLoader(source)
    else:
        assert_expected_rows(source, fixture)
