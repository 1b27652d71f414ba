"""The `split` argument, which chooses files by a split's name and rows by a `HashSplit`."""

from .hash_split import HashSplit

Split = HashSplit | str | tuple[str, HashSplit]


def parse_split(split: Split | None) -> tuple[str | None, HashSplit | None]:
    """Return the split's name and the `HashSplit`, either of which may be None."""
    match split:
        case None | HashSplit():
            return None, split
        case str():
            return split, None
        case (str() as name, HashSplit() as hash_split):
            return name, hash_split
    raise TypeError(
        "split must be a HashSplit(key, start, stop), the name of a Hugging Face split, or a pair "
        f"of a name and a HashSplit, not {split!r}"
    )
