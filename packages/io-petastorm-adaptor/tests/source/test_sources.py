"""Local files, directories and globs as sources."""

import os
import runpy
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from parquet_files import (
    collect_ids,
    collect_rows,
    expect_deferred_error,
    read_single_batch,
    write_columns,
    write_ids,
)

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor.__main__ import main


def test_each_kind_of_path_lists_expected_files(tmp_path, monkeypatch):
    for index, name in enumerate(["a.parquet", "b", "deep/er/c.parquet", "z[1].parquet"]):
        write_columns(tmp_path / name, {"id": [index]})
    monkeypatch.chdir(tmp_path)
    for source, expected in [
        (tmp_path, [0, 1, 2, 3]),
        (".", [0, 1, 2, 3]),
        ("b", [1]),
        ("z[1].parquet", [3]),
        ("*.parquet", [0, 3]),
        ("**/*.parquet", [0, 2, 3]),
        ("d*", [2]),
        ("*/*/?.parquet", [2]),
        (tmp_path.as_uri(), [0, 1, 2, 3]),
        ((tmp_path / "z[1].parquet").as_uri(), [3]),
        (f"file:{tmp_path}/b", [1]),
        (f"file://localhost{tmp_path}/b", [1]),
        (["b", "deep/../b", "deep/er/../.."], [1, 0, 2, 3]),
        (["deep", tmp_path / "a.parquet", "a.*"], [2, 0]),
    ]:
        assert collect_ids(ParquetLoader(source)) == expected, source


def test_hidden_files_and_readmes_are_skipped(tmp_path):
    root = tmp_path / "_exports" / ".cache"
    write_columns(root / "_day=1" / "part", {"id": [0]})
    for name in ("_temporary/0/part.parquet", ".staging/part.parquet", "_day=1/.part.crc"):
        write_columns(root / name, {"id": [9]})
    for name in ("_SUCCESS", "README.md", ".gitattributes"):
        (root / name).write_text("")
    for source in (root, root / "*", root / "**" / "part*"):
        assert collect_rows(ParquetLoader(source)) == [{"id": 0, "_day": 1}]


def test_partitions_are_equal_for_directory_glob_and_file_list(tmp_path):
    root = tmp_path / "run=3" / "table"
    files = [
        write_columns(
            root / "n=-1" / "code=007" / "city=a%2Fb c" / "day=1970-01-03" / "p", {"id": [0]}
        ),
        write_columns(
            root / "n=2" / "code=8" / "city=__HIVE_DEFAULT_PARTITION__/day=1970-01-01/p",
            {"id": [1]},
        ),
    ]
    expected = [
        {"id": 0, "n": -1, "code": "007", "city": "a/b c", "day": 2},
        {"id": 1, "n": 2, "code": "8", "city": None, "day": 0},
    ]
    state = ParquetLoader(root).state_dict()
    for source in (root, root / "*/*/*/*/p", files, [root / "n=-1", root / "n=2"]):
        loader = ParquetLoader(source)
        loader.load_state_dict(state)
        assert collect_rows(loader) == expected
    assert read_single_batch(root, columns=["n"])["n"].tolist() == [-1, 2]


def test_added_reordered_and_widened_columns_are_unified(tmp_path):
    write_columns(
        tmp_path / "0", {"n": np.array([1], "i1"), "s": ["a"], "u": [{"x": 1}], "v": pa.nulls(1)}
    )
    later = {"new": [0.5], "s": pa.array(["b"]).dictionary_encode(), "n": [2**40], "v": [3]}
    write_columns(tmp_path / "1", later | {"u": [{"y": "b", "x": 2}]})
    batch = read_single_batch(tmp_path, fill_nulls={"new": 0, "v": 0})
    assert batch["n"].dtype == torch.int64
    assert collect_rows([batch]) == [
        {"n": 1, "s": "a", "u": {"x": 1, "y": None}, "v": 0, "new": 0},
        {"n": 2**40, "s": "b", "u": {"x": 2, "y": "b"}, "v": 3, "new": 0.5},
    ]


def test_conflicting_types_name_both_files_unless_unselected(tmp_path):
    write_columns(tmp_path / "a.parquet", {"id": [0], "x": [1]})
    write_columns(tmp_path / "b.parquet", {"id": [1], "x": ["one"]})
    with expect_deferred_error(
        ValueError, match=r"'x' is int64 in .*a.parquet, but string in .*b.parquet"
    ):
        read_single_batch(tmp_path)
    assert collect_ids(ParquetLoader(tmp_path, columns=["id"])) == [0, 1]


def test_unnamed_pandas_index_is_read_only_when_selected(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"kind": pandas.Categorical(["a", "b"])}, index=[7, 3])
    frame.to_parquet(tmp_path / "a")
    frame.rename_axis("id").to_parquet(tmp_path / "b")
    assert read_single_batch(tmp_path / "a") == {"kind": ["a", "b"]}
    assert read_single_batch(tmp_path / "a", columns={"id": "__index_level_0__"})[
        "id"
    ].tolist() == [7, 3]
    assert read_single_batch(tmp_path / "b")["id"].tolist() == [7, 3]


def test_dataset_without_rows_gives_empty_loader(tmp_path):
    path = write_columns(tmp_path / "a", {"x": [[1]], "s": ["a"]})
    write_columns(path, pa.table({"x": [[1]], "s": ["a"]})[:0])
    loader = ParquetLoader(path, shuffle=True)
    assert (len(loader), list(loader)) == (0, [])


@pytest.mark.parametrize(
    ("log", "format_name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/x", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_table_directories_are_refused_as_plain_files(tmp_path, log, format_name):
    table = tmp_path / "table"
    inner = table / ("data/day=1" if format_name == "Iceberg" else "day=1")
    file = write_columns(inner / "a.parquet", {"id": [0]})
    (table / log).parent.mkdir()
    (table / log).write_text("{}")
    for source in ([table, file], inner, tmp_path, table / "**/*.parquet", tmp_path / "*/**/*"):
        with pytest.raises(ValueError, match=f"table is a {format_name} table.*no longer.* Pass "):
            ParquetLoader(source)
    assert collect_ids(ParquetLoader([file])) == [0]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: data[:-20], "is truncated"),
        (lambda data: data[:5], "is truncated"),
        (lambda data: b"", r"is empty \(0 bytes\)"),
        (lambda data: b"id,label\n1,2\n", "is not a Parquet file"),
    ],
)
def test_invalid_file_error_names_file_and_cause(tmp_path, corrupt, cause):
    valid_path = write_columns(tmp_path / "a.parquet", {"id": [0]})
    (tmp_path / "b.parquet").write_bytes(corrupt(valid_path.read_bytes()))
    with expect_deferred_error(ValueError, match=f"b.parquet {cause}"):
        read_single_batch(tmp_path)


def test_broken_link_raises(tmp_path):
    write_columns(tmp_path / "a.parquet", {"id": [0]})
    (tmp_path / "b.parquet").symlink_to(tmp_path / "nowhere")
    with expect_deferred_error(FileNotFoundError, match=r"b\.parquet"):
        read_single_batch(tmp_path)


def test_source_without_files_raises(tmp_path):
    for source, message in [
        (tmp_path, "no data files"),
        (tmp_path / "*.parquet", "no data files"),
        (tmp_path / "typo" / "*", "no data files"),
        (tmp_path / "typo", "does not exist"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            ParquetLoader(source)
    with pytest.raises(ValueError, match=r"source is \[\]"):
        ParquetLoader([])
    for source in (None, b"data", [pa.table({"id": [0]})]):
        with pytest.raises(TypeError, match="give a file, directory, glob or URL"):
            ParquetLoader(source)


@pytest.mark.parametrize("name", ["00000.parquet", "00019.parquet"])
@pytest.mark.parametrize("change", ["rewrite", "remove"])
def test_file_changed_during_pass_raises(tmp_path, name, change):
    directory = write_ids(tmp_path, [[10]] * 20)
    batches = iter(ParquetLoader(directory, 10, shuffle_bytes=80, num_threads=1))
    next(batches)
    modified = (directory / name).stat().st_mtime_ns
    if change == "remove":
        (directory / name).unlink()
    else:
        write_columns(directory / name, {"id": range(500, 510)})
        os.utime(directory / name, ns=(modified + 1, modified + 1))
    delivered_ids = []
    with pytest.raises(OSError, match=f"{name} has (changed|gone)"):
        delivered_ids.extend(int(batch["id"].max()) for batch in batches)
    assert max(delivered_ids) < 200


def test_negative_row_count_error_names_file(tmp_path):
    path = write_columns(tmp_path / "a.parquet", {"id": range(37)})
    # In Thrift, these are the fields that hold 37 and -38.
    path.write_bytes(path.read_bytes().replace(b"\x16\x4a", b"\x16\x4b"))
    with pytest.raises(OSError, match=r"a\.parquet: corrupt footer"):
        ParquetLoader(path)


def test_command_describes_each_column(tmp_path, capsys):
    columns = {"n": [1, None, 3], "f": [None, None, 0.5], "v": [[1.0, 2.0]] * 3, "s": ["a"] * 3}
    write_columns(tmp_path / "day=1" / "a", columns, 2)
    main([str(tmp_path)])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:8] == [
        "3 rows, 1 file, 2 row groups",
        "",
        "column stored as nulls arrives as",
        "n int64 1 int64[rows], with fill_nulls",
        "f double 2 float64[rows]",
        "v list<element: double> 0 float64[rows, 2]",
        "s string 0 list of str",
        "day int64 0 int64[rows]",
    ]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_command_fails_without_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "typo")])
    with pytest.raises(SystemExit) as raised:
        runpy.run_module("io_petastorm_adaptor", run_name="__main__")
    assert raised.value.code == f"error: {tmp_path}/typo does not exist"


def test_windows_files_are_skipped_and_lfs_pointer_raises(tmp_path):
    write_columns(tmp_path / "a", {"id": [0]})
    for name in ("Thumbs.db", "desktop.ini", "a:Zone.Identifier"):
        (tmp_path / name).write_text("[ZoneTransfer]")
    assert collect_ids(ParquetLoader(tmp_path)) == [0]
    (tmp_path / "b").write_text("version https://git-lfs.github.com/spec/v1\n")
    with expect_deferred_error(ValueError, match=r"/b is only a pointer.*git lfs pull"):
        read_single_batch(tmp_path)


def test_glob_below_directory_with_brackets_matches(tmp_path):
    write_columns(tmp_path / "run[1]" / "a.parquet", {"id": [0]})
    assert collect_ids(ParquetLoader(tmp_path / "run[1]" / "*.parquet")) == [0]


def test_float_partitions_are_inferred_from_canonical_text(tmp_path):
    write_columns(tmp_path / "rate=0.5" / "version=1.10" / "a", {"id": [0]})
    write_columns(tmp_path / "rate=1" / "version=2" / "a", {"id": [1]})
    batch = read_single_batch(tmp_path)
    assert (batch["rate"].tolist(), batch["version"]) == ([0.5, 1], ["1.10", "2"])


def test_widened_tensors_keep_their_shape(tmp_path):
    def write_tensors(name, shape, dtype):
        column = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, *shape), dtype))
        write_columns(tmp_path / name, {"x": column})

    write_tensors("a", (2, 3), "f4")
    write_tensors("b", (2, 3), "f8")
    write_columns(tmp_path / "c", {"x": pa.nulls(1)})
    expected = [[[value] * 3] * 2 for value in (1, 1, 0)]
    assert read_single_batch(tmp_path, fill_nulls={"x": 0})["x"].tolist() == expected
    write_tensors("d", (3, 2), "f4")
    with expect_deferred_error(ValueError, match=r"'x' is .*/a, but .*/d"):
        read_single_batch(tmp_path)


def test_lossy_widening_error_names_column(tmp_path):
    write_columns(tmp_path / "a", {"x": [2**53 + 1]})
    write_columns(tmp_path / "b", {"x": [0.5]})
    with expect_deferred_error(
        ValueError, match=r"/a: column 'x' is int64 here, but must be double"
    ):
        read_single_batch(tmp_path)
