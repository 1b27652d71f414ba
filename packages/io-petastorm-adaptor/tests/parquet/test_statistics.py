"""Footers whose bounds are unpaired, or shorter than their column's fixed-width type."""

import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parquet_files import collect_rows, write_columns

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._parquet.pages import thrift
from io_petastorm_adaptor._parquet.pages.pages import append_file_trailer


def split_footer(path):
    """Return the bytes before the footer, and the footer with another writer's name."""
    data = path.read_bytes()
    footer_start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = data[footer_start:-8].replace(b"parquet-cpp-arrow", b"parquet-rs-writer")
    return data[:footer_start], footer


def truncate_bounds(path, length):
    """Shorten the first column's bounds."""
    pages, footer = split_footer(path)
    statistics = pq.read_metadata(path).row_group(0).column(0).statistics
    for bound in (statistics.min_raw, statistics.max_raw):
        assert thrift.encode(bound) in footer
        footer = footer.replace(thrift.encode(bound), thrift.encode(bound[:length]))
    path.write_bytes(pages + append_file_trailer(footer))


@pytest.mark.parametrize(
    ("values", "length"),
    [
        (pa.array([b"a" * 100, None, b"b" * 100], pa.binary(100)), 64),
        (pa.array([decimal.Decimal(7), None, decimal.Decimal(9)], pa.decimal128(20)), 0),
    ],
)
def test_short_bounds_are_ignored(tmp_path, values, length):
    table = pa.table({"x": values, "id": [0, 1, 2]})
    truncate_bounds(path := write_columns(tmp_path / "a", table), length)
    assert collect_rows(ParquetLoader(path)) == table.to_pylist()
    loader = ParquetLoader(path, filters=[("x", "=", values[2].as_py())])
    assert collect_rows(loader) == table.to_pylist()[2:]


@pytest.mark.parametrize("field_ids", [(1, 5), (2, 6)], ids=["no maximum", "no minimum"])
@pytest.mark.parametrize("data_type", [pa.decimal128(20), pa.int64(), pa.string()], ids=str)
def test_unpaired_bound_is_ignored(tmp_path, data_type, field_ids):
    table = pa.table({"x": pa.array([-(2**62), 2**62]).cast(data_type)})
    pages, footer = split_footer(path := write_columns(tmp_path / "a", table))
    removed = {(4, 0, 1, 0, 3, 12, field_id) for field_id in field_ids}
    path.write_bytes(pages + append_file_trailer(thrift.remove_fields(footer, removed)))
    for row in table.to_pylist():
        loader = ParquetLoader(path, filters=[("x", "=", row["x"])], dtypes={"x": object})
        assert collect_rows(loader) == [row]
