"""Cut documents into chunks and assign the chunks to rows, using only their lengths."""

from collections.abc import Iterator

import numpy as np

from .._utils.columns import Index


def chunk_documents(lengths: Index, row_length: int) -> Index:
    """Return the chunk lengths if each document is cut after every `row_length` tokens."""
    counts = -(-lengths // row_length)
    chunks = np.full(counts.sum(), row_length, np.int64)
    chunks[counts.cumsum() - 1] = lengths - (counts - 1) * row_length
    return chunks


def chunk_stream(lengths: Index, row_length: int) -> Index:
    """Return the chunk lengths if the concatenated documents are cut every `row_length` tokens."""
    ends = lengths.cumsum()
    return np.diff(np.union1d(ends, np.arange(0, ends[-1], row_length)))


def pack_rows(sizes: Index, row_length: int) -> Iterator[list[int]]:
    """Yield each row's chunk indices: the oldest while they fit, then the best fit for the gap.

    Only the chunks that fill a gap are reordered, so the inner loader's shuffle is preserved. A row
    ends when no chunk fits it, so the order of the chunks alone determines the row boundaries.
    """
    count = len(sizes)
    lengths: list[int] = sizes.tolist()
    is_used = [False] * count
    # Chunks of one length are used oldest first, so a length is available until its newest is used.
    first_by_length, next_same_length = _link_by_length(lengths)
    is_available = bytearray(row_length + 1)  # By length. 0 is a sentinel for `rfind`.
    for length in 0, *first_by_length:
        is_available[length] = True

    def compute_waste(free_length: int) -> int:
        return free_length - is_available.rfind(True, 0, free_length + 1)

    oldest = 0
    while is_available.find(True, 1) > 0:
        chunks, free_length = [], row_length
        while oldest < count and (is_used[oldest] or lengths[oldest] <= free_length):
            if not is_used[oldest]:
                length = lengths[oldest]
                first_by_length[length] = next_same_length[oldest]
                is_available[length] = next_same_length[oldest] < count
                chunks.append(oldest)
                free_length -= length
            oldest += 1
        # If short chunks are rare, removing the last one can make the gap easier to fill.
        waste = compute_waste(free_length)
        if (
            waste > 1
            and len(chunks) > 1
            and compute_waste(free_length + lengths[chunks[-1]]) < waste - 1
        ):
            oldest = chunks.pop()
            length = lengths[oldest]
            first_by_length[length], is_available[length] = oldest, True
            free_length += length
        while length := free_length - compute_waste(free_length):
            chunk = first_by_length[length]
            first_by_length[length] = next_same_length[chunk]
            is_available[length] = next_same_length[chunk] < count
            is_used[chunk] = True
            chunks.append(chunk)
            free_length -= length
        yield chunks


def _link_by_length(lengths: list[int]) -> tuple[dict[int, int], list[int]]:
    """Link chunks of equal length: return each list's head, and each chunk's successor.

    The last chunk of a list has `len(lengths)` as its successor.
    """
    count = len(lengths)
    first_by_length: dict[int, int] = {}
    next_same_length = [count] * count
    for chunk in reversed(range(count)):
        next_same_length[chunk] = first_by_length.get(lengths[chunk], count)
        first_by_length[lengths[chunk]] = chunk
    return first_by_length, next_same_length
