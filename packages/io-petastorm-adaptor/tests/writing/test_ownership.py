"""`write_parquet` deletes or replaces only files that it wrote."""

import os
import random
from collections import Counter
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parquet_files import write_columns
from pyarrow import fs

from io_petastorm_adaptor import write_parquet
from io_petastorm_adaptor._writing import staged_file

BATCHES = [{"id": [7]}]
STAGING_NAME = f"_staging-{'0' * 32}"
NOTE_0_2 = "write_parquet has not finished this folder. If it was stopped, run it again.\n"


def read_tree(root):
    """Return each file's bytes, each link's target, and None for each directory."""

    def read_entry(path):
        if path.is_symlink():
            return path.readlink()
        return path.read_bytes() if path.is_file() else None

    entries = (Path(parent, n) for parent, dirs, files in os.walk(root) for n in dirs + files)
    return {path: read_entry(path) for path in entries}


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def assert_refused(root, directory, message, **options):
    tree, batches = read_tree(root), iter(BATCHES)
    with pytest.raises(FileExistsError, match=message):
        write_parquet(batches, directory, overwrite=True, **options)
    assert (read_tree(root), list(batches)) == (tree, BATCHES)


def write_result_0_2(directory):
    for rank in range(2):
        write_columns(directory / f"part-{rank:05}.parquet", {"id": [rank]})
    (directory / "_SUCCESS").touch()


def write_interrupted_result_0_2(directory):
    write_columns(directory / "part-00001.parquet", {"id": [1]})
    write_columns(directory / STAGING_NAME / "part-00000.1", {"id": [0]})
    for name in ("incomplete.parquet", f"{STAGING_NAME}/note.txt"):
        (directory / name).write_text(NOTE_0_2)


def test_overwrite_replaces_result_of_version_0_2(tmp_path):
    write_result_0_2(tmp_path)
    write_parquet(BATCHES, tmp_path, overwrite=True)
    assert list_names(tmp_path) == ["_SUCCESS", "part-00000.parquet"]
    assert pq.read_table(tmp_path).to_pydict() == BATCHES[0]


def test_interrupted_result_of_version_0_2_is_replaced_without_overwrite(tmp_path):
    write_interrupted_result_0_2(tmp_path)
    write_parquet(BATCHES, tmp_path)
    assert list_names(tmp_path) == ["_SUCCESS", "part-00000.parquet"]


@pytest.mark.parametrize(
    "name",
    [
        *("a.parquet", "day=1/000000_0", "incomplete.parquet", "part-00003.parquet"),
        *("_common_metadata", "_SUCCESS", "inner/part-00000.parquet"),
    ],
)
@pytest.mark.parametrize("write_result", [write_result_0_2, lambda d: write_parquet(BATCHES, d)])
def test_overwrite_refuses_other_parquet_data(tmp_path, write_result, name):
    write_result(tmp_path)
    write_columns(tmp_path / name, {"id": [1]})
    assert_refused(tmp_path, tmp_path, "not part of a result of write_parquet")


def test_overwrite_refuses_part_files_of_other_writers(tmp_path):
    path = write_columns(tmp_path / "part-00000.parquet", {"id": [1]})
    assert_refused(tmp_path, tmp_path, "not part of a result")
    assert_refused(tmp_path, path, "needs a directory")
    (tmp_path / "_SUCCESS").touch()
    pq.write_table(pa.table({"id": [1]}, metadata={"pandas": "{}"}), path)
    assert_refused(tmp_path, tmp_path, "not part of a result")


def test_file_that_appears_during_the_call_is_kept(tmp_path):
    def generate_batches():
        yield from BATCHES
        write_columns(tmp_path / "part-00000.parquet", {"id": [1]})

    with pytest.raises(FileExistsError, match="not part of a result"):
        write_parquet(generate_batches(), tmp_path, overwrite=True)
    assert list_names(tmp_path) == ["part-00000.parquet"]
    assert pq.read_table(tmp_path).to_pydict() == {"id": [1]}


def test_call_whose_staged_files_were_deleted_keeps_the_other_result(tmp_path, monkeypatch):
    def generate_batches():
        yield {"id": [1]}
        write_parquet(BATCHES, tmp_path)  # A second job, which deletes the staging directory.

    monkeypatch.setattr(staged_file, "ROW_GROUP_BYTES", 1)
    with pytest.raises(FileNotFoundError, match="one call at a time"):
        write_parquet(generate_batches(), tmp_path, overwrite=True)
    assert list_names(tmp_path) == ["_SUCCESS", "part-00000.parquet"]
    assert pq.read_table(tmp_path).to_pydict() == BATCHES[0]


@pytest.mark.parametrize(
    ("log_name", "format_name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/a", "Hudi"), ("metadata/v1.metadata.json", "Ice")],
)
def test_directory_inside_or_around_a_table_is_refused(tmp_path, log_name, format_name):
    table = tmp_path / "lake" / "table"
    write_columns(table / log_name, {"id": [1]})
    (table / "day=1").mkdir()
    (tmp_path / "link").symlink_to(table / "day=1")
    for directory in (table, table.parent, table / "day=1", table / "a" / "b", tmp_path / "link"):
        assert_refused(tmp_path, directory, f"{format_name}.* table .*lake/table;")


def test_links_are_not_followed_on_any_local_file_system(tmp_path):
    write_parquet(BATCHES, tmp_path / "other")
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores" / "part-00000.parquet").symlink_to("../other/part-00000.parquet")
    for directory, filesystem in [
        (tmp_path / "scores", None),
        (tmp_path / "scores", fsspec.filesystem("file")),
        ("scores", fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())),
    ]:
        assert_refused(tmp_path, directory, "is a symbolic link", filesystem=filesystem)


@pytest.mark.parametrize("filesystem", [None, fsspec.filesystem("file")])
def test_empty_path_is_an_error(tmp_path, monkeypatch, filesystem):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="folder is ''"):
        write_parquet(BATCHES, "", filesystem=filesystem)
    assert list_names(tmp_path) == []


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_directory_name_is_not_expanded_as_a_glob(tmp_path, protocol, is_wrapped):
    filesystem = fsspec.filesystem(protocol)
    subtree = fs.SubTreeFileSystem(str(tmp_path), fs.PyFileSystem(fs.FSSpecHandler(filesystem)))
    for row, name in enumerate(["run1", "run[1]", "run[1]"]):
        directory, wrapper = (name, subtree) if is_wrapped else (tmp_path / name, filesystem)
        write_parquet([{"id": [row]}], directory, overwrite=True, filesystem=wrapper)
    for row, name in [(0, "run1"), (2, "run[1]")]:
        paths = sorted(filesystem.ls(str(tmp_path / name), detail=False))
        assert [Path(path).name for path in paths] == ["_SUCCESS", "part-00000.parquet"]
        table = pq.read_table(pa.BufferReader(filesystem.cat_file(paths[1])))
        assert table.to_pydict() == {"id": [row]}
    filesystem.rm(str(tmp_path), recursive=True)


USER_NAMES = (
    *("README.md", "notes.txt", ".config", "_notes/a.parquet", "raw/2025.parquet", "day=1/a"),
    *("incomplete.parquet", "incomplete.parquet/a", "_SUCCESS", "_SUCCESS/a", "_metadata"),
    *("part-00000.parquet", "part-00004.parquet", "part-00000_00001.parquet", "part-00000.1"),
    *("_staging-2025/note.txt", "_staging-2025/part-00000.1", f"{STAGING_NAME}/a.parquet"),
    *(f"_staging-{'1' * 32}{name}" for name in ("", "/note.txt", "/part-00000.1")),
)


def create_user_entry(path, rng, link_targets):
    path.parent.mkdir(exist_ok=True)
    entry_type = rng.choice(["parquet", "text", "directory", "link"])
    if entry_type == "parquet":
        pq.write_table(pa.table({"id": [1]}, metadata={"author": "user"}), path)
    elif entry_type == "text":
        path.write_text(f"text {rng.random()}")
    elif entry_type == "directory" and not path.name.startswith("_staging-"):
        path.mkdir()
    else:
        path.symlink_to(rng.choice(link_targets))


@pytest.mark.slow
def test_other_entries_are_unchanged_or_the_call_is_refused(tmp_path):
    rng, outcomes, external = random.Random(0), Counter(), tmp_path / "external"
    write_interrupted_result_0_2(external)
    write_parquet(BATCHES, external / "result")
    external_tree = read_tree(external)
    link_targets = [external, tmp_path / "missing", *sorted(external_tree)]
    initializers = [
        lambda directory: None,
        lambda directory: write_parquet(BATCHES, directory),
        write_result_0_2,
        write_interrupted_result_0_2,
    ]
    for trial_index in range(300):
        directory = tmp_path / str(trial_index)
        directory.mkdir()
        rng.choice(initializers)(directory)
        own_paths = set(read_tree(directory))
        for path in (directory / name for name in rng.sample(USER_NAMES, rng.randint(1, 3))):
            parent = path.parent
            is_creatable = not os.path.lexists(parent) or parent.is_dir()
            if is_creatable and not parent.is_symlink() and not os.path.lexists(path):
                create_user_entry(path, rng, link_targets)
        tree_before = read_tree(directory)
        try:
            write_parquet([{"id": [8]}], directory, overwrite=rng.random() < 0.7)
        except FileExistsError:
            outcomes["refused"] += 1
            assert read_tree(directory) == tree_before
        else:
            outcomes["written"] += 1
            user_entries = {p: value for p, value in tree_before.items() if p not in own_paths}
            assert user_entries.items() <= read_tree(directory).items()
            assert pq.read_table(directory / "part-00000.parquet").to_pydict() == {"id": [8]}
    assert read_tree(external) == external_tree
    assert min(outcomes["refused"], outcomes["written"]) > 50
