"""Arrow, pandas and Polars tables in memory."""

import datetime
import pickle

import numpy as np
import pyarrow as pa
import pytest
from parquet_files import collect_ids, collect_rows, write_columns

from io_petastorm_adaptor import ParquetLoader

TABLE = pa.table(
    {
        "id": np.arange(60, dtype="u2"),
        "score": [0.5, 1.5, None] * 20,
        "name": ["a", None, "c"] * 20,
        "kind": pa.array(["x", "y"] * 30).dictionary_encode(),
        "tokens": [[1, 2], [], [3]] * 20,
        "vector": [[0.5, 1.5]] * 60,
        "user": [{"age": row, "tags": ["t"]} for row in range(60)],
        "at": pa.array([datetime.datetime(2024, 1, 1)] * 60, pa.timestamp("ms", "Europe/Paris")),
    }
)
CONVERTERS = {
    "table": lambda table: table,
    "batch": lambda table: table.to_batches()[0],
    "stream": lambda table: table.to_reader(7),
    "pandas": lambda table: pytest.importorskip("pandas") and table.to_pandas()[::-1][::-1],
    "polars": lambda table: pytest.importorskip("polars").from_arrow(table),
}


@pytest.mark.filterwarnings("ignore:Series.values")  # pyarrow's own use of pandas
@pytest.mark.parametrize("converter_name", CONVERTERS)
def test_table_gives_same_batches_as_file(tmp_path, converter_name):
    options = {"shuffle": True, "filters": [("kind", "=", "x")], "fill_nulls": {"score": -1}}
    from_file = ParquetLoader(write_columns(tmp_path / "a", TABLE), 8, shard=(1, 2), **options)
    loader = ParquetLoader(CONVERTERS[converter_name](TABLE), 8, shard=(1, 2), **options)
    batches, expected = list(pickle.loads(pickle.dumps(loader))), list(from_file)
    assert collect_rows(batches) == collect_rows(expected)
    assert repr(batches[0]) == repr(expected[0])  # The repr includes the dtypes.


def test_state_depends_on_values_but_not_on_chunking():
    values = np.arange(100)
    loader = ParquetLoader(pa.table({"id": values}), 10, shuffle=True)
    batches = iter(loader)
    next(batches)
    chunked = pa.table({"id": pa.chunked_array([values[:7], values[7:]])})
    resumed = ParquetLoader(chunked, 10, shuffle=True)
    resumed.load_state_dict(state := loader.state_dict())
    values[[40, 41]] = 41, 40  # The loaders have their own copies.
    assert collect_ids(resumed) == collect_ids(batches)
    with pytest.raises(ValueError, match="other contents"):
        ParquetLoader(pa.table({"id": values}), 10, shuffle=True).load_state_dict(state)


def test_data_frame_edge_cases_load_or_raise(tmp_path):
    pandas = pytest.importorskip("pandas")
    assert collect_rows(ParquetLoader(pandas.DataFrame(np.eye(2), index=[7, 3]))) == [
        {"0": 1, "1": 0},
        {"0": 0, "1": 1},
    ]
    assert list(ParquetLoader(pandas.DataFrame({"id": [1]})[:0])) == []
    with pytest.raises(ValueError, match=r"cannot hold.*column mixed"):
        ParquetLoader(pandas.DataFrame({"mixed": [1, "a"]}))
    assert collect_ids(
        ParquetLoader(pandas.Series([str(write_columns(tmp_path / "a", {"id": [4]}))]))
    ) == [4]


def test_large_table_keeps_row_order():
    rows = np.arange(3_000_000)
    loader = ParquetLoader(pa.table({"id": rows}), 1_000_000)
    np.testing.assert_array_equal(np.concatenate([batch["id"].numpy() for batch in loader]), rows)
