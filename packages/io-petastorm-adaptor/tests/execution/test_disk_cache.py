"""`cache_directory` and `max_cache_bytes`."""

import copy
import errno
import io
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pytest
import torch
from budgets import with_min_bytes
from parquet_files import collect_ids, collect_rows, write_columns, write_ids
from PIL import Image, ImageFile

from io_petastorm_adaptor import (
    Downsampler,
    Encoder,
    HashSplit,
    ImageTransform,
    ParquetLoader,
    Vocabulary,
)
from io_petastorm_adaptor._columns.cells.images import ImageReader
from io_petastorm_adaptor._dataset.reading.reader import RowGroupReader
from io_petastorm_adaptor._execution.caching.serialization import ChunkWriter
from io_petastorm_adaptor._execution.chunks import Chunk

ROW_COUNT = 600
SHUFFLED = {"shuffle": True, "shuffle_bytes": 200_000}
SLICED = {"shuffle": True, "shuffle_bytes": 20_000}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def source_reads(monkeypatch):
    """Record the plan of each read from the source."""
    plans, read = [], RowGroupReader.read

    def record_read(reader, scheduled):
        plans.append(scheduled.plan)
        return read(reader, scheduled)

    monkeypatch.setattr(RowGroupReader, "read", record_read)
    return plans


@pytest.fixture
def id_directory(tmp_path):
    """Twelve row groups of 80 kB. The ids are floats, which the cache does not narrow."""
    (directory := tmp_path / "ids").mkdir()
    for index, ids in enumerate(np.arange(120_000.0).reshape(3, -1)):
        write_columns(directory / f"{index}.parquet", {"id": ids}, 10_000)
    return directory


def count_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def read_epochs(loader, epoch_count=2):
    with loader:
        return [collect_rows(loader) for _ in range(epoch_count)]


def encode_jpeg(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((128, 96)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_mixed_columns(path, group_rows):
    ids = np.arange(ROW_COUNT)
    lists = [[row] * (row % 4) for row in range(ROW_COUNT)]
    columns = {
        "id": ids,
        "flag": ids % 3 == 0,
        "price": pa.array(ids / 4, mask=ids % 5 == 0),
        "time": pa.array(ids, pa.timestamp("ms")),
        "word": [f"word {row % 7}" for row in ids],
        "text": [None if row % 9 == 0 else "x" * (row % 11) for row in ids],
        "vector": [[row, 1.5] for row in ids],
        "ragged": lists,
        "padded": [[items, [1]] for items in lists],
        "struct": [{"a": row, "b": str(row)} for row in ids],
        "map": pa.array([[("k", row)] for row in ids], pa.map_(pa.string(), pa.int64())),
    }
    return write_columns(path, columns, group_rows)


@pytest.mark.slow
@pytest.mark.parametrize("group_rows", [25, ROW_COUNT])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_by": "id", "columns": ["id", "flag", "word", "price", "vector"]},
        {"row_sampler": Downsampler("flag", {False: 0.5}, weight_key="weight")},
        SLICED | {"shard": (1, 3), "filters": [("id", "!=", 7)]},
        SLICED | {"map_cells": {"id": lambda value, rng: value + rng.random()}},
    ],
)
def test_batches_of_every_column_kind_are_unchanged(
    tmp_path, cache, source_reads, group_rows, options
):
    path = write_mixed_columns(tmp_path / "a", group_rows)
    options = options | {"fill_nulls": {"price": -1}}
    if "columns" not in options:
        options["pad"] = {"padded": 0}
    options |= {
        "dtypes": {"vector": "bfloat16"},
        "encode": Encoder({"word": Vocabulary()}).fit(path),
    }
    expected = read_epochs(ParquetLoader(path, 32, **options))
    assert read_epochs(ParquetLoader(path, 32, cache_directory=cache, **options)) == expected
    later_loader = ParquetLoader(path, 32, cache_directory=cache, **options)
    source_reads.clear()
    assert read_epochs(later_loader) == expected
    assert not source_reads


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "shard": (1, 3)}])
@pytest.mark.parametrize("storage", ["memory", "disk", "small disk"])
def test_integers_at_the_limits_of_narrow_dtypes_are_unchanged(tmp_path, cache, storage, options):
    limits = [(0, 255), (-1, 255), (-128, 127), (0, 256), (-129, 0), (0, 2**16 - 1), (-1, 2**15)]
    limits += [(0, 2**16), (-(2**31), 2**31 - 1), (0, 2**31), (-(2**63), 2**63 - 1)]
    ids = np.concatenate([np.resize([low, high, 7], 4_200) for low, high in limits])
    columns = {"id": ids, "int32": ids.astype("i4"), "label": ids % 2}
    path = write_columns(tmp_path / "a", columns, 4_200)
    options = options | {"columns": {"stack": ["id", "label"] * 2} | {x: x for x in columns}}
    max_bytes = 500_000 if storage == "small disk" else None
    caching = {"cache_directory": cache, "max_cache_bytes": max_bytes}
    loader = ParquetLoader(
        path, 999, **options, **(caching if "disk" in storage else {"cache": True})
    )
    uncached = ParquetLoader(path, 999, **options)
    for _ in range(2):
        torch.testing.assert_close(list(loader), list(uncached), rtol=0, atol=0)


def test_small_integers_take_less_space_than_their_tensors(tmp_path, cache):
    values = np.arange(6_000_000) // 15_000  # The chunks of its row group need different dtypes.
    path = write_columns(tmp_path / "a", {"id": values}, len(values))
    for _ in range(2):
        loader = ParquetLoader(path, 1 << 20, cache_directory=cache)
        assert np.array_equal(torch.cat([batch["id"] for batch in loader]), values)
    assert len(values) < count_bytes(cache) < 2 * len(values)


def test_limit_applies_to_the_narrowed_size(tmp_path, cache, source_reads):
    path = write_columns(tmp_path / "a", {"label": np.arange(1_000_000) % 2}, 20_000)
    options = {"cache_directory": cache, "max_cache_bytes": 3_000_000, "shuffle_bytes": 200_000}
    list(loader := ParquetLoader(path, 50_000, **options))
    source_reads.clear()
    list(loader)
    assert not source_reads


def test_modified_batches_do_not_change_the_cache(tmp_path, cache):
    values = np.arange(16 * 20_000.0).reshape(-1, 16)
    path = write_columns(
        tmp_path / "a", {"x": pa.FixedSizeListArray.from_arrays(values.ravel(), 16)}
    )
    with ParquetLoader(path, len(values), cache_directory=cache) as loader:
        for _ in range(3):
            (batch,) = loader
            assert np.array_equal(batch["x"], values)
            batch["x"].zero_()


def test_state_resumes_with_or_without_the_cache(id_directory, cache):
    expected = collect_ids(ParquetLoader(id_directory, 1_000, **SHUFFLED))
    with ParquetLoader(id_directory, 1_000, cache_directory=cache, **SHUFFLED) as loader:
        head = collect_ids(islice(loader, 70))
    uncached = ParquetLoader(id_directory, 1_000, **SHUFFLED)
    for resumed in uncached, copy.deepcopy(loader):
        resumed.load_state_dict(loader.state_dict())
        assert head + collect_ids(resumed) == expected


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("max_bytes", [None, 700_000])
def test_images_are_cached_as_pixels_while_they_fit(
    tmp_path, cache, monkeypatch, source_reads, max_bytes, is_remote
):
    path = write_columns(tmp_path / "a", {"image": list(map(encode_jpeg, range(40)))}, 5)
    options = {"images": {"image": ImageTransform(64, crop="random")}, "shuffle": True}
    if is_remote:
        filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
        path, options = "a", options | {"filesystem": filesystem}
    expected = read_epochs(ParquetLoader(path, 8, **options))
    loader = ParquetLoader(path, 8, cache_directory=cache, max_cache_bytes=max_bytes, **options)
    assert collect_rows(loader) == expected[0]
    are_files, unpack = [], ImageReader.unpack

    def record_cells(reader, buffer, row_count):
        are_files.extend(isinstance(cell, memoryview) for cell in buffer)
        return unpack(reader, buffer, row_count)

    monkeypatch.setattr(ImageReader, "unpack", record_cells)
    source_reads.clear()
    assert collect_rows(loader) == expected[1]
    assert set(are_files) == ({False} if max_bytes is None else {False, True})
    assert count_bytes(cache) <= (max_bytes or 2_000_000)
    assert not (is_remote and source_reads)


def test_views_of_one_image_column_share_their_pixels(tmp_path):
    images = list(map(encode_jpeg, range(16)))
    table = pa.table({"image": images[:8], "other": images[8:], "id": range(8)})
    view = ImageTransform(96, crop="random")

    def count_cached_images(columns, transforms):
        cache = tmp_path / "-".join(columns)
        options = {"columns": columns, "images": transforms}
        expected = read_epochs(ParquetLoader(table, 4, **options))
        assert read_epochs(ParquetLoader(table, 4, cache_directory=cache, **options)) == expected
        return count_bytes(cache) // (128 * 96 * 3)

    columns = {"a": "image", "id": "id", "b": "image"}
    assert count_cached_images(columns, {"a": view, "b": view}) == 8
    assert count_cached_images({"c": "image", "d": "other"}, {"c": view, "d": view}) == 16
    transforms = {"e": view, "f": ImageTransform(96, mode="L")}
    assert count_cached_images({"e": "image", "f": "image"}, transforms) == 8 + 8 // 3


def test_highly_compressed_images_are_decoded_in_small_batches(cache, monkeypatch):
    Image.new("1", (1_000, 1_000)).save(file := io.BytesIO(), "PNG")
    sizes, write = [], ChunkWriter.write

    def record_size(writer, chunk):
        sizes.append(chunk.byte_count)
        write(writer, chunk)

    monkeypatch.setattr(ChunkWriter, "write", record_size)
    table, images = pa.table({"scan": [file.getvalue()] * 12}), {"scan": ImageTransform(4)}
    read_epochs(ParquetLoader(table, 4, images=images, cache_directory=cache), 1)
    assert sum(sizes) > 12 * 3_000_000
    assert max(sizes) < 8 << 20


def test_stack_with_an_image_member_is_cached(cache):
    table = pa.table({"image": list(map(encode_jpeg, range(4))), "id": range(4)})
    options = {"columns": {"features": ["image", "id"]}, "images": ["image"]}
    options["map_cells"] = {"image": lambda image: image.mean((0, 1))}
    expected = read_epochs(ParquetLoader(table, 2, **options))
    assert read_epochs(ParquetLoader(table, 2, cache_directory=cache, **options)) == expected


@pytest.mark.parametrize("max_bytes", [100, 82_000, 500_000])
def test_concurrent_ranks_stay_within_the_limit(id_directory, cache, max_bytes):
    def read_rank(rank, **options):
        loader = ParquetLoader(id_directory, 5_000, shard=(rank, 3), **SHUFFLED, **options)
        with loader:
            return [collect_ids(loader) for _ in range(2)]

    options = {"cache_directory": cache, "max_cache_bytes": max_bytes}
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda rank: read_rank(rank, **options), range(3)))
    assert actual == list(map(read_rank, range(3)))
    assert max_bytes - 3 * 82_000 < count_bytes(cache) <= max_bytes


def test_rewrite_with_equal_footer_and_time_is_not_served_from_the_cache(tmp_path, cache):
    ids, path = np.arange(20_000), tmp_path / "a"

    def write_values():
        write_columns(path, {"id": ids}, compression="none", use_dictionary=False)
        os.utime(path, (1, 1))

    write_values()
    with ParquetLoader(path, 5_000, cache_directory=cache) as loader:
        assert collect_ids(loader) == ids.tolist()
        ids[[9_000, 9_001]] = 9_001, 9_000
        write_values()
        assert collect_ids(ParquetLoader(path, 5_000, cache_directory=cache)) == ids.tolist()
        assert collect_ids(loader) == ids.tolist()
        write_columns(path, {"id": [1]})
        with pytest.raises(OSError, match="has changed"):
            list(loader)


def test_other_options_do_not_share_cached_rows(tmp_path, cache):
    path = write_mixed_columns(tmp_path / "a", 200)
    encoders = [
        Encoder({"word": Vocabulary()}).fit(path, filters=[("id", "<", n)]) for n in (3, ROW_COUNT)
    ]
    for options in [
        {"fill_nulls": {"price": 1}},
        {"fill_nulls": {"price": 2}},
        {"time_unit": "ms"},
        {"dtypes": {"id": "int32"}},
        {"split": HashSplit("id", 0, 0.5)},
        {"split": HashSplit("id", 0.5, 1)},
        *({"encode": encoder} for encoder in encoders),
    ]:
        options = {"columns": ["id", "price", "time", "word"], "fill_nulls": {"price": 0}} | options
        actual = read_epochs(ParquetLoader(path, 100, cache_directory=cache, **options), 1)
        assert actual == read_epochs(ParquetLoader(path, 100, **options), 1)


def test_filters_with_equal_masks_in_other_row_groups_do_not_share_cached_rows(tmp_path, cache):
    path = write_columns(tmp_path / "a", {"id": range(20)}, 10)
    for excluded_id in 3, 13:
        loader = ParquetLoader(path, 5, filters=[("id", "!=", excluded_id)], cache_directory=cache)
        assert collect_ids(loader) == [row for row in range(20) if row != excluded_id]


def test_truncated_image_that_another_run_accepted_still_raises(cache, monkeypatch):
    table = pa.table({"image": [encode_jpeg(0)[:-100]]})
    options = {"images": {"image": ImageTransform(4)}, "cache_directory": cache}
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        read_epochs(ParquetLoader(table, **options), 1)
    with pytest.raises(ValueError, match="truncated"):
        read_epochs(ParquetLoader(table, **options), 1)


def test_eviction_spares_open_loaders_and_foreign_files(id_directory, cache, source_reads):
    options = {"cache_directory": cache, "max_cache_bytes": 1_100_000}
    first = ParquetLoader(id_directory, 5_000, **options)
    list(first)
    (directory,) = cache.iterdir()
    foreign = [cache / "notes", directory / f"{'0' * 32}-1.rows"]
    foreign.append(directory / f"{'0' * 32}-1.{'0' * 32}.tmp")
    for path in foreign:
        path.write_text("not the cache's")
    second = ParquetLoader(id_directory, 5_000, columns={"key": "id"}, **options)
    list(second)
    source_reads.clear()
    list(first)
    assert not source_reads
    first.close()
    list(second)
    source_reads.clear()
    list(second)
    assert not source_reads
    assert count_bytes(cache) <= 1_100_000
    assert all(path.read_text() == "not the cache's" for path in foreign)


def test_corrupt_files_are_replaced(id_directory, cache, source_reads):
    list(loader := ParquetLoader(id_directory, 5_000, cache_directory=cache))
    zeroed, truncated, *_ = cache.glob("*/*.rows")
    data = zeroed.read_bytes()
    zeroed.write_bytes(data[:4_096] + bytes(4_096) + data[8_192:])
    os.utime(zeroed, (1, 1))
    os.truncate(truncated, 5_000)
    for _ in range(3):
        source_reads.clear()
        assert collect_ids(loader) == list(range(120_000))
    assert not source_reads


KILLED_WRITER = """
import os, signal, sys
from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._storage.cache_directory import CacheDirectory

def publish_or_die(directory, file, publish=CacheDirectory.publish):
    if file.index == 5:
        with directory._lock_usage():
            os.kill(os.getpid(), signal.SIGKILL)
    publish(directory, file)

CacheDirectory.publish = publish_or_die
list(ParquetLoader(sys.argv[1], 5_000, cache_directory=sys.argv[2]))
"""


@pytest.mark.slow
def test_killed_writer_leaves_a_usable_cache(id_directory, cache, source_reads):
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, id_directory, cache])
    assert process.returncode == -signal.SIGKILL
    assert list(cache.glob("*/*.tmp"))
    loader = ParquetLoader(id_directory, 5_000, cache_directory=cache, max_cache_bytes=1_000_000)
    assert collect_ids(loader) == list(range(120_000))
    assert [one.row_group_index for read in source_reads for one in read.slices] == [*range(5, 12)]
    assert not list(cache.glob("*/*.tmp"))
    assert len(list(cache.glob("*/*.rows"))) == 12


@pytest.mark.parametrize("options", [{}, SHUFFLED])
def test_rejected_writes_fall_back_to_the_source(tmp_path, cache, caplog, options):
    directory = write_ids(tmp_path / "ids", [[1_000, 400_000, 1_000]])
    expected = collect_ids(ParquetLoader(directory, 5_000, **options))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        actual = collect_ids(ParquetLoader(directory, 5_000, cache_directory=cache, **options))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert actual == expected
    assert caplog.text.count("cannot write to") == 1
    assert not list(cache.glob("*/*.tmp"))


def test_disk_that_fills_during_a_write_leaves_no_partial_file(id_directory, cache, monkeypatch):
    expected = collect_ids(ParquetLoader(id_directory, 5_000, **SHUFFLED))
    free_bytes = 200_000

    def write_while_space_remains(descriptor, parts):
        nonlocal free_bytes
        if free_bytes <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        data = b"".join(parts)[:free_bytes]
        free_bytes -= len(data)
        return os.write(descriptor, data)

    options = {"cache_directory": cache, **SHUFFLED}
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", write_while_space_remains)
        assert collect_ids(ParquetLoader(id_directory, 5_000, **options)) == expected
    assert not list(cache.glob("*/*.tmp"))
    assert len(list(cache.glob("*/*.rows"))) <= 2
    assert collect_ids(ParquetLoader(id_directory, 5_000, **options)) == expected
    assert len(list(cache.glob("*/*.rows"))) == 12


def test_short_writes_of_many_columns_are_continued(cache, monkeypatch, source_reads):
    table, writev = pa.table({f"c{n}": np.full(3, n, np.int16) for n in range(700)}), os.writev
    monkeypatch.setattr(
        os, "writev", lambda file, parts: writev(file, [*parts[:-1], parts[-1][:5]])
    )
    list(ParquetLoader(table, 3, cache_directory=cache))
    source_reads.clear()
    assert collect_rows(ParquetLoader(table, 3, cache_directory=cache)) == table.to_pylist()
    assert not source_reads


def test_oversized_window_from_the_cache_is_split(tmp_path, cache, monkeypatch):
    path = write_columns(
        tmp_path / "a", {"id": range(2_032), "x": [""] * 32 + ["a" * 2_000] * 2_000}
    )
    options = {"shuffle": True, "shuffle_bytes": 200_000}
    expected = read_epochs(ParquetLoader(path, 16, **options))
    sizes, slice_rows = [], Chunk.slice_rows

    def record_size(chunk, start, stop):
        sizes.append(chunk.buffers[1].nbytes)
        return slice_rows(chunk, start, stop)

    monkeypatch.setattr(Chunk, "slice_rows", record_size)
    loader = with_min_bytes(ParquetLoader(path, 16, cache_directory=cache, **options), 200_000)
    assert read_epochs(loader) == expected
    assert max(sizes) < 600_000


def test_cache_inside_the_source_is_not_listed_as_data(id_directory):
    for _ in range(2):
        loader = ParquetLoader(id_directory, 50_000, cache_directory=id_directory)
        assert collect_ids(loader) == list(range(120_000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_cache_bytes": 1}, "without cache_directory"),
        ({"cache_directory": "memory://cache"}, "must be a local path"),
        ({"cache_directory": Path("unused"), "max_cache_bytes": 0}, "max_cache_bytes"),
    ],
)
def test_invalid_cache_options_raise(id_directory, options, message):
    with pytest.raises(ValueError, match=message):
        ParquetLoader(id_directory, **options)
