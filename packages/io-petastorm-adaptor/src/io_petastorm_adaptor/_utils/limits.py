"""Limits the decoded size that an encoded cell may declare."""

MAX_CELL_BYTES = 512 << 20  # An RGB image of 178 megapixels.


def check_declared_size(subject: str, declared_bytes: int, max_bytes: int) -> None:
    """Raise `ValueError` if a header declares more than `max_bytes` for one cell."""
    if declared_bytes > max_bytes:
        raise ValueError(
            f"{subject} declares {declared_bytes:,} bytes, more than max_cell_bytes={max_bytes:,}; "
            "raise that limit if the cell really is so large"
        )
