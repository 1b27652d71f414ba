"""Directories whose file names follow Hugging Face's conventions for splits."""

import pyarrow as pa
import pytest
from parquet_files import collect_ids, write_columns

from io_petastorm_adaptor import Encoder, HashSplit, ParquetLoader, Vocabulary
from io_petastorm_adaptor.__main__ import main


def write_files(directory, names):
    for index, name in enumerate(names):
        write_columns(directory / f"{name}.parquet", {"id": [index]})
    return directory


@pytest.mark.parametrize(
    ("names", "expected_ids"),
    [
        (
            ["data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001"],
            {"train": [0, 1], "test": [2]},
        ),
        (
            ["en/train_sft-00000-of-00001-0a1b", "en/v1.2-00000-of-00001-2c3d", "en/test"],
            {"train_sft": [0], "v1.2": [1]},
        ),
        (
            ["default/train/0000", "default/partial-test/train"],
            {"train": [0], "test": [1]},
        ),
        (["train", "my_dev1", "contest"], {"train": [0], "validation": [1]}),
    ],
)
def test_directory_with_several_splits_needs_split(tmp_path, names, expected_ids):
    write_files(tmp_path, names)
    for split in (None, HashSplit("id", 0, 0.5)):
        with pytest.raises(ValueError, match=r"has files of the splits .*; pass split='"):
            ParquetLoader(tmp_path, split=split)
    assert {
        name: collect_ids(ParquetLoader(tmp_path, split=name)) for name in expected_ids
    } == expected_ids
    assert ParquetLoader(tmp_path / "**").num_rows == len(names)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002", "data/train-00001-of-00002"],
        ["group=a_train/0", "group=b_test/0"],
        ["constraint", "latest"],
    ],
)
def test_directory_without_several_splits_is_read_whole(tmp_path, names):
    assert collect_ids(ParquetLoader(write_files(tmp_path / "train" / "test", names))) == [0, 1]


def test_pair_selects_files_and_then_rows(tmp_path, capsys):
    train_path = write_columns(tmp_path / "train.parquet", {"id": range(100)})
    write_columns(tmp_path / "test.parquet", {"id": range(100, 200)})
    hash_split = HashSplit("id", 0, 0.5)
    expected_ids = collect_ids(ParquetLoader(train_path, split=hash_split))
    assert collect_ids(ParquetLoader(tmp_path, split=("train", hash_split))) == expected_ids
    encoder = Encoder({"id": Vocabulary()}).fit(tmp_path, split=("train", hash_split))
    assert encoder.sizes == {"id": len(expected_ids) + 1}
    with pytest.raises(ValueError, match="pass split='train'"):
        encoder.fit(tmp_path)
    main([str(tmp_path), "--split", "test"])
    assert capsys.readouterr().out.startswith("100 rows, 1 file")


def test_state_resumes_only_its_own_split(tmp_path):
    write_files(tmp_path, ["train-0", "train-1"])
    loader = ParquetLoader(tmp_path)
    next(iter(loader))
    state = loader.state_dict()
    write_files(tmp_path, ["test-0", "test-1"])
    resumed = ParquetLoader(tmp_path, split="train")
    resumed.load_state_dict(state)
    assert collect_ids(resumed) == [1]
    with pytest.raises(ValueError, match="state"):
        ParquetLoader(tmp_path, split="test").load_state_dict(state)


def test_glob_resumes_a_state_of_the_whole_directory(tmp_path):
    loader = ParquetLoader(write_files(tmp_path, ["data/a", "data/b"]))
    next(iter(loader))
    resumed = ParquetLoader(tmp_path / "**")
    resumed.load_state_dict(loader.state_dict())
    assert collect_ids(resumed) == [1]


def test_invalid_split_is_refused(tmp_path):
    write_files(tmp_path, ["train", "test", "other/a"])
    for source, message in [
        (tmp_path, r"choose one of \['test', 'train'\]"),
        (tmp_path / "train.parquet", r"choose one of \['train'\]"),
        (tmp_path / "other", "have no splits"),
        (pa.table({"id": [0]}), "source is a table"),
    ]:
        with pytest.raises(ValueError, match=f"split is 'valid'.*{message}"):
            ParquetLoader(source, split="valid")
    for split in (0.5, ("train", "test"), (HashSplit("id", 0, 1), "train")):
        with pytest.raises(TypeError, match="or a pair"):
            ParquetLoader(tmp_path, split=split)
