"""Merges and splits byte ranges, and reads them from local and remote files."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._utils.buffers import allocate_array, join_bytes

Range = tuple[int, int]  # A start and an exclusive stop.

MAX_GAP_BYTES = 256 << 10  # Fetching this many unused bytes costs less than another request.
MAX_REQUEST_BYTES = 8 << 20  # Concurrent requests of this size finish before a single long one.


def merge_ranges(ranges: Iterable[Range], max_gap: int = MAX_GAP_BYTES) -> list[Range]:
    """Sort `ranges`, and merge those that are at most `max_gap` apart."""
    merged: list[Range] = []
    for start, stop in sorted(ranges):
        if merged and start - merged[-1][1] <= max_gap:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


def split_ranges(ranges: Iterable[Range], max_bytes: int) -> list[Range]:
    """Split each range into equal requests of at most `max_bytes` and `MAX_REQUEST_BYTES`."""
    requests: list[Range] = []
    for start, stop in ranges:
        count = -(-(stop - start) // min(max_bytes, MAX_REQUEST_BYTES))
        edges = [start + (stop - start) * index // count for index in range(1, count)]
        requests += zip([start, *edges], [*edges, stop], strict=True)
    return requests


def count_range_bytes(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def join_buffers(buffers: Sequence[pa.Buffer]) -> pa.Buffer:
    """Concatenate `buffers`. A single buffer is not copied."""
    return buffers[0] if len(buffers) == 1 else pa.py_buffer(join_bytes(buffers))


class LocalRangeReader:
    """Reads byte ranges of an open local file."""

    def __init__(self, source: pa.NativeFile) -> None:
        self._source = source

    def read(self, offset: int, length: int) -> pa.Buffer:
        self._source.seek(offset)
        return self._source.read_buffer(length)

    def read_ranges(self, ranges: Sequence[Range]) -> NDArray[np.uint8]:
        """Return the concatenated bytes of `ranges`, truncated at the end of the file."""
        data, size = allocate_array((count_range_bytes(ranges),), np.dtype(np.uint8)), 0
        for start, stop in ranges:
            self._source.seek(start)
            size += self._source.readinto(data[size : size + stop - start])
        return data[:size]


class RemoteRangeReader:
    """Reads byte ranges of a remote file, and requests them before they are read.

    Args:
        fetch: Starts the request for one range.
        ranges: The ranges that will be read.
        lookahead_bytes: How many bytes are requested beyond the last read, which requires reads
            in ascending order. With None, all ranges are requested at once and retained, and any
            thread may read them in any order.

    Attributes:
        end: The offset after the last range.
    """

    def __init__(
        self,
        fetch: Callable[[Range], Future[pa.Buffer]],
        ranges: Iterable[Range],
        lookahead_bytes: int | None,
    ) -> None:
        request_bytes = MAX_REQUEST_BYTES
        if lookahead_bytes is not None:  # At least two requests must fit in the lookahead.
            request_bytes = max(MAX_GAP_BYTES, min(MAX_REQUEST_BYTES, lookahead_bytes) // 2)
            lookahead_bytes = max(lookahead_bytes, 2 * request_bytes)
        self._fetch, self._lookahead_bytes = fetch, lookahead_bytes
        self._requests = split_ranges(merge_ranges(ranges), request_bytes)
        self._stops = [stop for _, stop in self._requests]
        self._cumulative_bytes = [0, *accumulate(stop - start for start, stop in self._requests)]
        self.end = max(self._stops, default=0)
        self._responses: dict[int, Future[pa.Buffer]] = {}
        if lookahead_bytes is None:
            self._responses = dict(enumerate(map(fetch, self._requests)))
        self._advance_lookahead(0, 0)

    def read(self, offset: int, length: int) -> pa.Buffer:
        """Return `length` bytes from `offset`, truncated at `end`."""
        return join_buffers(self._read_buffers(offset, min(offset + length, self.end)))

    def read_ranges(self, ranges: Sequence[Range]) -> NDArray[np.uint8]:
        """Return the concatenated bytes of `ranges`."""
        return join_bytes(buffer for span in ranges for buffer in self._read_buffers(*span))

    def _read_buffers(self, offset: int, end: int) -> list[pa.Buffer]:
        first_index = bisect_right(self._stops, offset)
        stop_index = bisect_left(self._stops, end) + 1
        self._advance_lookahead(first_index, stop_index)
        buffers = []
        for index in range(first_index, min(stop_index, len(self._requests))):
            start, stop = self._requests[index]
            if not start <= offset < end:
                break
            buffers.append(self._responses[index].result()[offset - start : end - start])
            offset = stop
        if offset < end:  # The remaining bytes lie outside the declared ranges.
            buffers.append(self._fetch((offset, end)).result())
        if len(buffers) > 2:  # The responses would otherwise duplicate a large page.
            self._advance_lookahead(stop_index - 1, stop_index)
        return buffers

    def _advance_lookahead(self, first_index: int, stop_index: int) -> None:
        """Drop responses before `first_index`, and request the lookahead after `stop_index`."""
        if self._lookahead_bytes is None:
            return
        # The lookahead counts from the end of the read, so a long read leaves requests pending.
        last_index = min(max(first_index, stop_index - 1), len(self._requests))
        max_bytes = self._cumulative_bytes[last_index] + self._lookahead_bytes
        stop_index = max(stop_index, bisect_right(self._cumulative_bytes, max_bytes) - 1)
        self._responses = {
            index: self._responses.get(index) or self._fetch(self._requests[index])
            for index in range(first_index, min(len(self._requests), stop_index))
        }


RangeReader = LocalRangeReader | RemoteRangeReader
