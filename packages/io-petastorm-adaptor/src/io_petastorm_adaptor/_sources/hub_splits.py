"""Recognises the splits of a Hugging Face dataset by the names of its files and directories."""

import re
from collections.abc import Sequence

from .hive import is_partition

# As `push_to_hub` names files: "data/train-00000-of-00004.parquet", perhaps with a hash appended.
_SHARD_NAME = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}")
# The Hub's other convention: a keyword between separators, as in "test/0.parquet" or "my_dev1".
_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF_KEYWORD = {word: split for split, words in _KEYWORDS.items() for word in words}
_SEPARATOR = re.compile(r"[-._ 0-9/]")


def select_split(source_path: str, names: Sequence[str], split_name: str) -> list[bool]:
    """Return which of `names`, which are relative to `source_path`, belong to `split_name`.

    Raises:
        ValueError: If none does.
    """
    splits = _assign_splits(names)
    if split_name not in splits:
        split_names = sorted(set(filter(None, splits)))
        hint = f"choose one of {split_names}" if split_names else "its file names have no splits"
        raise ValueError(f"split is {split_name!r}, which {source_path} does not have; {hint}")
    return [split == split_name for split in splits]


def check_single_split(directory: str, names: Sequence[str]) -> None:
    """Raise `ValueError` if `names`, which are relative to `directory`, span several splits."""
    split_names = sorted(set(filter(None, _assign_splits(names))))
    if len(split_names) > 1:
        example = "train" if "train" in split_names else split_names[0]
        raise ValueError(
            f"{directory} has files of the splits {split_names}; pass split={example!r}, or "
            f"split=({example!r}, HashSplit(...)). To read all splits together, add '/**' to the "
            "source"
        )


def _assign_splits(names: Sequence[str]) -> list[str | None]:
    """Return each file's split, by the first convention that any Parquet file follows."""
    paths = [name.split("/") if name.endswith(".parquet") else [""] for name in names]
    for find_split in (_find_shard_split, _find_directory_split, _find_file_split):
        if any(splits := list(map(find_split, paths))):
            break
    return splits


def _find_shard_split(path: list[str]) -> str | None:
    match = _SHARD_NAME.match(path[-1])
    return match[1] if match else None


def _find_directory_split(path: list[str]) -> str | None:
    return _find_keyword("/".join(name for name in path[:-1] if not is_partition(name)))


def _find_file_split(path: list[str]) -> str | None:
    return _find_keyword(path[-1])


def _find_keyword(text: str) -> str | None:
    return next(filter(None, map(_SPLIT_OF_KEYWORD.get, _SEPARATOR.split(text))), None)
