"""Checksums and gzip members, which the loader checks itself where pyarrow does not."""

import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parquet_files import collect_ids, collect_rows, write_columns

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._parquet import decoding

SPARK_FILE = min((Path(__file__).parents[1] / "data/spark/types").glob("*.parquet"))


@pytest.fixture(params=["pyarrow", "the loader"])
def checker(request, monkeypatch):
    if request.param == "the loader":
        monkeypatch.setattr(decoding, "_CHECKSUM_OPTIONS", {})
    elif pa.cpp_version_info.major < 15:
        pytest.skip("pyarrow 14 does not check pages")
    return request.param


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_bytes": 16}])
def test_page_checksums_are_verified(tmp_path, checker, options):
    path, data = tmp_path / "a.parquet", bytearray(SPARK_FILE.read_bytes())
    path.write_bytes(data)
    assert collect_ids(ParquetLoader(path, columns=["id"], **options))
    chunk = pq.read_metadata(path).row_group(0).column(0)
    assert (chunk.path_in_schema, chunk.has_dictionary_page) == ("id", False)
    data[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(data)
    with pytest.raises(OSError, match=r"a.parquet.*checksum"):
        list(ParquetLoader(path, columns=["id"], **options))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["gzip", "snappy"])
def test_valid_pages_load(tmp_path, checker, version, compression):
    columns = {
        "n": range(3_000),
        "s": ["a" * 300, None, "b"] * 1_000,
        "r": [[1], [], [2, 3]] * 1_000,
    }
    options = {"data_page_version": version, "data_page_size": 500, "compression": compression}
    path = write_columns(tmp_path / "a", columns, 2_500, **options)
    assert collect_rows(ParquetLoader(path, 999)) == pa.table(columns).to_pylist()


def encode_gzip_member(data, name=""):
    with gzip.GzipFile(name, "wb", fileobj=(stream := io.BytesIO())) as file:
        file.write(data)
    return stream.getvalue()


def test_page_with_several_gzip_members_is_read_or_refused(tmp_path, checker):
    values = np.arange(1_000) % 100
    table = pa.table({"id": values}, pa.schema([pa.field("id", pa.int64(), nullable=False)]))
    options = {"compression": "gzip", "use_dictionary": False, "data_page_version": "1.0"}
    noise = np.random.default_rng(0).integers(2**62, size=1_000)
    path = write_columns(tmp_path / "a", pa.table({"id": noise}, table.schema), **options)
    chunk, data = pq.read_metadata(path).row_group(0).column(0), bytearray(path.read_bytes())
    start, stop = data.index(b"\x1f\x8b\x08"), chunk.data_page_offset + chunk.total_compressed_size
    # The values replace the noise, and a member's name pads them to the same size.
    first, second = encode_gzip_member(values[:500].tobytes()), values[500:].tobytes()
    padding_bytes = stop - start - len(first + encode_gzip_member(second))
    data[start:stop] = first + encode_gzip_member(second, "x" * (padding_bytes - 1))
    path.write_bytes(data)
    if checker == "pyarrow":
        assert collect_ids(ParquetLoader(path, 999)) == values.tolist()
    else:
        with pytest.raises(ValueError, match=r"'id' has several gzip members.*upgrade pyarrow"):
            list(ParquetLoader(path))


@pytest.mark.parametrize("row_count", [10_000, 15_000, 20_000, 30_000, 100_000])
def test_small_pages_at_the_end_of_a_buffered_chunk_load(tmp_path, row_count):
    path = write_columns(tmp_path / "a", {"id": np.arange(row_count)}, data_page_size=2_000)
    loader = ParquetLoader(path, 1_000, filters=[("id", ">", 0)])
    assert collect_ids(loader) == list(range(1, row_count))
