"""Dictionary-encoded columns with unusual pages or values."""

import gc

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from parquet_files import PAGE_CHECKSUMS, collect_rows, read_single_batch, write_columns

from io_petastorm_adaptor import Encoder, Hashed, ParquetLoader, Vocabulary
from io_petastorm_adaptor._encoding import dictionaries
from io_petastorm_adaptor._encoding.vocabulary import VocabularyEncoding
from io_petastorm_adaptor._parquet.pages import dictionary_reader, pages
from io_petastorm_adaptor._utils.dictionary_arrays import decode_dictionary

PAGE_ROW_COUNT = 1_000


def mark_null_pages_as_plain(path, page_indexes):
    """Change these data pages of the second column as Impala writes them."""
    data, chunk = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(0).column(1)
    headers = list(pages.iter_chunk_headers(pages.create_buffer_reader(bytes(data)), chunk))
    for index in page_indexes:
        previous_header, previous_body = headers[index]  # The dictionary page comes first.
        start = previous_body + previous_header.compressed_size
        # The page's encoding, then those of its two kinds of levels.
        data[data.index(b"\x15\x06\x15\x06", start) - 1] = pages.Encoding.PLAIN
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("value_type", [pa.float64(), pa.string()])
@pytest.mark.parametrize("has_page_index", [False, True])
@pytest.mark.parametrize("is_remote", [False, True])
def test_dictionary_pages_may_follow_a_plain_page(tmp_path, value_type, has_page_index, is_remote):
    ids, null_pages = np.arange(40 * PAGE_ROW_COUNT), [0, 3, 11, 12, 25]
    values = pa.array(ids % 7, mask=np.isin(ids // PAGE_ROW_COUNT, null_pages)).cast(value_type)
    options = {"data_page_size": 1, "write_batch_size": PAGE_ROW_COUNT, "use_dictionary": ["value"]}
    options |= {"write_page_index": has_page_index, "data_page_version": "1.0"}
    path = write_columns(tmp_path / "a", {"id": ids, "value": values}, **options)
    mark_null_pages_as_plain(path, null_pages)
    expected = pq.read_table(path).to_pylist()
    assert [row["value"] for row in expected] == values.to_pylist()

    filesystem = pyarrow.fs.LocalFileSystem()
    if is_remote:
        path, filesystem = "a", pyarrow.fs.SubTreeFileSystem(str(tmp_path), filesystem)
    options = {"shuffle": True, "shuffle_bytes": 30_000, "dtypes": {"value": object}}
    rows = collect_rows(ParquetLoader(path, 1000, filesystem=filesystem, **options))
    assert sorted(rows, key=lambda row: row["id"]) == expected


def test_one_large_dictionary_value_does_not_reserve_its_size_for_each_row():
    indices = pa.array([0] * 5_000 + [1, None] + [0] * 5_000, pa.int8())
    array = pa.DictionaryArray.from_arrays(indices, ["", "x" * 100_000])
    default_pool = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(default_pool))
    try:
        values = decode_dictionary(array).to_pylist()
    finally:
        pa.set_memory_pool(default_pool)
    assert values == array.to_pylist()
    assert 100_000 < pool.max_memory() < 1_000_000


@pytest.fixture
def decoded_row_counts(monkeypatch):
    """Let `dictionary_reader` take chunks of any size, and record those that it decodes."""
    row_counts, read_chunk = [], dictionary_reader._read_chunk

    def read_and_record(*args):
        array = read_chunk(*args)
        row_counts.append(len(array))
        return array

    monkeypatch.setattr(dictionary_reader, "_MIN_ENTRY_COUNT", 1)
    monkeypatch.setattr(dictionary_reader, "_read_chunk", read_and_record)
    return row_counts


def write_texts(path, value_type="string", *, is_nullable=True, **options):
    """Write two row groups of several pages, with `id` before and `score` after the text."""
    ids = np.arange(1_000)
    numbers = np.random.default_rng(0).integers(300, size=len(ids))
    mask = ids % 7 == 0 if is_nullable else None
    texts = pa.array(["é" * (number % 3) + str(number or "") for number in numbers], mask=mask)
    field = pa.field("text", value_type, is_nullable)
    schema = pa.schema([("id", pa.int64()), field, ("score", pa.int64())])
    table = pa.table([ids, texts.cast(field.type), numbers], schema=schema)
    pq.write_table(table, path, 600, data_page_size=1, write_batch_size=100, **options)
    return table.to_pylist()


@pytest.mark.parametrize(
    ("value_type", "options"),
    [
        ("string", {}),
        ("binary", {"compression": "none", "is_nullable": False}),
        ("large_string", {"compression": "zstd", "data_page_version": "2.0"}),
        ("large_binary", {"compression": "gzip", "version": "1.0"}),
        ("string", {"compression": "lz4", **PAGE_CHECKSUMS}),
    ],
)
def test_dictionary_reader_returns_stored_values(tmp_path, decoded_row_counts, value_type, options):
    expected = write_texts(tmp_path / "a", value_type, **options)
    loader = ParquetLoader(tmp_path, 1_000, num_threads=1)
    assert collect_rows(loader) == expected
    assert decoded_row_counts == [600, 400]


def test_dictionary_reader_decodes_downloaded_chunks(tmp_path, decoded_row_counts):
    texts = [f"text {row % 100}" for row in range(1_000)]
    unselected = np.random.default_rng(0).random((1_000, 100)).tolist()
    write_columns(tmp_path / "a", {"unselected": unselected, "text": texts})
    filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    batch = read_single_batch("a", filesystem=filesystem, columns=["text"], num_threads=1)
    assert batch["text"] == texts
    assert decoded_row_counts == [1_000]


def test_overflowed_dictionary_is_decoded_by_arrow(tmp_path, decoded_row_counts):
    expected = write_texts(tmp_path / "a", dictionary_pagesize_limit=1_000)
    assert collect_rows(ParquetLoader(tmp_path, 1_000, num_threads=1)) == expected
    assert decoded_row_counts == []


@pytest.mark.skipif(not PAGE_CHECKSUMS, reason="pyarrow 14 writes no checksums")
@pytest.mark.parametrize("page_index", [0, 2])
@pytest.mark.usefixtures("decoded_row_counts")
def test_dictionary_reader_detects_checksum_mismatch(tmp_path, page_index):
    write_texts(path := tmp_path / "a", compression="none", **PAGE_CHECKSUMS)
    data, chunk = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(1)
    headers = list(pages.iter_chunk_headers(pages.create_buffer_reader(bytes(data)), chunk))
    header, body_offset = headers[page_index]
    data[body_offset + header.compressed_size - 1] ^= 1
    path.write_bytes(data)
    with pytest.raises(OSError, match="checksum"):
        read_single_batch(path, num_threads=1)


def test_each_loader_encodes_each_dictionary_once(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    columns = {name: [f"{name}{x}" for x in rng.integers(100, size=30_000)] for name in "ab"}
    table = pa.table(columns)
    write_columns(tmp_path / "a", table, 3_000)
    encoder = Encoder({("a", "b"): Vocabulary()}).fit(table)
    value_counts, encode = [], VocabularyEncoding.encode

    def record_and_encode(self, values):
        value_counts.append(len(values))
        return encode(self, values)

    monkeypatch.setattr(VocabularyEncoding, "encode", record_and_encode)
    options = {"encode": encoder, "shuffle": True, "shuffle_bytes": 200_000, "num_threads": 1}
    for _ in range(2):
        value_counts.clear()
        assert len(list(ParquetLoader(tmp_path, 1_000, **options))) == 30
        assert list(filter(None, value_counts)) == [100] * 20


@pytest.mark.parametrize(("column_count", "is_cached"), [(1, True), (8, False)])
def test_cached_dictionaries_of_all_columns_share_one_limit(
    tmp_path, monkeypatch, column_count, is_cached
):
    monkeypatch.setattr(dictionaries, "_MAX_TOTAL_BYTES", max_bytes := 200_000)
    texts = pa.array([f"{row // 200:0100}" for row in range(80_000)])  # 10 KB for each row group.
    table = pa.table({f"c{index}": texts for index in range(column_count)})
    write_columns(tmp_path / "a", table, 20_000)
    encoder = Encoder(dict.fromkeys(table.column_names, Hashed(1_000)))
    loader = ParquetLoader(tmp_path, len(table), encode=encoder, num_threads=1)
    gc.collect()
    initial_bytes = pa.total_allocated_bytes()
    (ids,) = (batch["c0"].tolist() for batch in loader)
    gc.collect()
    retained_bytes = pa.total_allocated_bytes() - initial_bytes
    assert retained_bytes <= max_bytes
    assert (retained_bytes >= 40_000) == is_cached
    assert ids == encoder(table)["c0"].tolist()
