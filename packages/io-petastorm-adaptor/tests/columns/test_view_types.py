"""Arrow's view types, for which it has no `take` kernel and few casts."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parquet_files import collect_rows, write_columns

from io_petastorm_adaptor import ParquetLoader

pytest.importorskip("pyarrow", "21")

LISTS = [["a", "b"], None, [], ["a", None]] * 500
MAPS = [[("a", "b"), ("c", None)], None, [], [("a", "d")]] * 500
JSON_TEXTS = ['{"a": 1}', None, "2", "[]"] * 500
ARRAY_FACTORIES = {
    "list_view": lambda: pa.array(LISTS, pa.list_view(pa.string())),
    "large_list_view": lambda: pa.array(LISTS, pa.large_list_view(pa.string_view())),
    "map": lambda: pa.array(MAPS, pa.map_(pa.string_view(), pa.string_view())),
    "json": lambda: pa.json_(pa.string_view()).wrap_array(pa.array(JSON_TEXTS, pa.string_view())),
}


@pytest.mark.parametrize("name", ARRAY_FACTORIES)
def test_view_column_is_filtered_and_shuffled(tmp_path, name):
    table = pa.table({"id": range(len(LISTS)), "x": ARRAY_FACTORIES[name]()})
    try:
        path = write_columns(tmp_path / "a", table)
    except pa.ArrowNotImplementedError:
        pytest.skip(f"pyarrow {pa.__version__} cannot write {table['x'].type}")
    rows = collect_rows(ParquetLoader(path, 64, shuffle=True, filters=[("id", ">", 2)]))
    assert sorted(rows, key=lambda row: row["id"]) == pq.read_table(path).to_pylist()[3:]
