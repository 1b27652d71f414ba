"""The rows of small files are merged before they are converted."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parquet_files import expect_deferred_error

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._execution.chunk_converter import ChunkConverter


def write_files(directory, create_columns):
    for index in range(12):
        path = directory / f"day={index // 4}" / f"{index:02}.parquet"
        path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": [2 * index, 2 * index + 1]} | create_columns(index)), path)


def test_files_with_one_schema_are_converted_together(tmp_path, monkeypatch):
    write_files(tmp_path, lambda index: {})
    row_counts, convert = [], ChunkConverter.convert

    def record_and_convert(self, file_index, batch):
        row_counts.append(len(batch))
        return convert(self, file_index, batch)

    monkeypatch.setattr(ChunkConverter, "convert", record_and_convert)
    (batch,) = ParquetLoader(tmp_path, 24, columns=["id"])
    assert batch["id"].tolist() == list(range(24))
    assert row_counts == [24]


@pytest.mark.parametrize("partition_names", [[], ["day"]])
@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_keep_dictionary_types_and_partition_of_their_file(tmp_path, partition_names, shuffle):
    def create_columns(index):
        texts = pa.array([f"text {2 * index}", f"text {2 * index + 1}"]).dictionary_encode()
        scores = pa.array([index, index], pa.int8() if index < 6 else pa.int64())
        return {"text": texts} | ({} if index == 2 else {"score": scores})

    write_files(tmp_path, create_columns)
    columns = ["id", "text", "score", *partition_names]
    (batch,) = ParquetLoader(
        tmp_path, 24, columns=columns, shuffle=shuffle, fill_nulls={"score": 2}
    )
    ids = batch["id"].tolist()
    assert sorted(ids) == list(range(24))
    assert batch["text"] == [f"text {row}" for row in ids]
    assert batch["score"].tolist() == [row // 2 for row in ids]
    for name in partition_names:
        assert batch[name].tolist() == [row // 8 for row in ids]


def test_conversion_error_names_the_file_with_the_invalid_row(tmp_path):
    write_files(tmp_path, lambda index: {"pair": [[1], [1, 2, 3]] if index == 7 else [[1, 2]] * 2})
    with pytest.raises(ValueError, match=r"^\S+/07\.parquet: column 'pair' has a list of 1 items"):
        list(ParquetLoader(tmp_path, 24, columns=["id", "pair"]))


@pytest.mark.parametrize(("offset", "message"), [(-1, "is truncated"), (-40, "thrift")])
def test_footer_error_names_the_corrupt_file_of_a_block(tmp_path, offset, message):
    write_files(tmp_path, lambda index: {})
    path = tmp_path / "day=1" / "07.parquet"
    data = path.read_bytes()
    path.write_bytes(data[:offset] + b"\xff" * min(-offset, 32) + data[len(data) + offset + 32 :])
    with expect_deferred_error((ValueError, OSError), rf"/07\.parquet.*{message}"):
        list(ParquetLoader(tmp_path, 24))
