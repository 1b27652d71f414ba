"""Decodes long numeric lists faster than Arrow's list reader.

Parquet stores two levels with each item of a list: a repetition level, which is 0 where a row
starts, and a definition level, which distinguishes an item from a null or an empty list. Arrow
spends most of its time on these. Here it decodes only the items, and the list offsets are computed
from the row starts.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..._utils.arrow_types import get_storage_type, is_list
from ..._utils.buffers import concatenate, to_arrow_array
from ..._utils.dtypes import get_stored_dtype
from ..record_batches import ExtraRowsError, RowQueue
from ..schema import FileSchema, OpenFile
from .pages import (
    PHYSICAL_TYPES,
    SIZE_CHECKED_CODECS,
    EncodedValues,
    Encoding,
    Page,
    PageType,
    StoredPage,
    UnsupportedPageLayoutError,
    create_buffer_reader,
    create_file_reader,
    decode_levels,
    decode_values,
    decompress_pages,
    encode_constant_levels,
    find_row_starts,
    get_first_page_offset,
    iter_chunk_headers,
)

# Below these counts, the calls for each page cost more time than they save.
_MIN_ROW_ITEMS, _MIN_PAGE_ITEMS, _MIN_ROW_GROUP_ITEMS = 12, 1 << 15, 1 << 18
_SMALL_PAGE_ITEMS = 1 << 18
_TYPICAL_PAGE_ITEMS = 1 << 20  # The dictionary indices in a page of 1 MB.
# Arrow decodes levels and narrow integers to 32 bits, which the loader's estimates do not include.
_MAX_NARROW_ITEMS = 1 << 20
_SPEEDUP = 3  # The approximate ratio to Arrow's speed on one core.


def read_long_lists(
    opened: OpenFile,
    columns: list[str],
    decode_with_arrow: Callable[[list[str]], Iterator[pa.RecordBatch]],
    batch_row_count: int | None,
    use_threads: bool,
) -> Iterator[pa.RecordBatch]:
    """Decode `columns`: long numeric lists with `ListReader` if faster, the others with Arrow."""
    supported = _find_list_columns(opened.schema)
    list_columns = {name: supported[name] for name in columns if name in supported}
    row_groups = (
        [opened.metadata.row_group(row_group) for row_group in opened.row_group_indices]
        if list_columns
        else []
    )
    readers = {
        name: ListReader(opened.source, column, row_groups, batch_row_count)
        for name, column in list_columns.items()
        if all(map(column.should_use_fast_path, row_groups))
    }
    # Arrow's threads decode columns in parallel, while list readers run serially.
    if not readers or (use_threads and min(len(readers), pa.cpu_count()) > _SPEEDUP):
        return decode_with_arrow(columns)
    row_count = sum(row_group.num_rows for row_group in row_groups)
    return _iter_combined_batches(
        readers, decode_with_arrow, columns, row_count, batch_row_count or row_count
    )


@lru_cache(maxsize=16)  # Thousands of small files may share a schema.
def _find_list_columns(schema: FileSchema) -> dict[str, "ListColumn"]:
    return {
        field.name: ListColumn(field, schema.leaf_indices_by_column[field.name][0])
        for field in schema.arrow
        if ListColumn.supports_type(field.type)
    }


def _iter_combined_batches(
    readers: dict[str, "ListReader"],
    decode_with_arrow: Callable[[list[str]], Iterator[pa.RecordBatch]],
    columns: list[str],
    total_count: int,
    batch_row_count: int,
) -> Iterator[pa.RecordBatch]:
    """Yield batches of all `columns`. Arrow decodes those whose reader is absent or fails."""
    fallback_columns = [name for name in columns if name not in readers]
    queues: list[tuple[list[str], RowQueue]] = []
    for start in range(0, total_count, batch_row_count):
        row_count = min(batch_row_count, total_count - start)
        arrays = {name: reader.read(row_count) for name, reader in readers.items()}
        for name, array in arrays.items():
            if array is None:
                del readers[name]
                fallback_columns.append(name)
        if fallback_columns:
            queue = RowQueue(decode_with_arrow(fallback_columns))
            for _ in range(start // batch_row_count):
                queue.take(batch_row_count)
            queues.append((fallback_columns, queue))
            fallback_columns = []
        for names, queue in queues:
            table = queue.take(row_count)
            arrays |= {name: table[name] for name in names}
            if start + row_count == total_count:
                queue.check_empty()
        yield from pa.table(arrays).to_batches()


class ListColumn(NamedTuple):
    """A top-level column of lists of numbers, with the index of its leaf in the file."""

    field: pa.Field
    leaf_index: int

    @staticmethod
    def supports_type(data_type: pa.DataType) -> bool:
        data_type = get_storage_type(data_type)
        return is_list(data_type) and get_stored_dtype(data_type.value_type) is not None

    def should_use_fast_path(self, row_group: pq.RowGroupMetaData) -> bool:
        chunk = row_group.column(self.leaf_index)
        return bool(
            row_group.num_rows
            and chunk.num_values >= max(_MIN_ROW_GROUP_ITEMS, _MIN_ROW_ITEMS * row_group.num_rows)
            and chunk.compression in SIZE_CHECKED_CODECS
            and chunk.physical_type == PHYSICAL_TYPES[self.get_dtypes()[1]].name
            and not _has_null_items(chunk, row_group.num_rows)
        )

    def get_dtypes(self) -> tuple[np.dtype[Any], np.dtype[Any]]:
        """Return the dtype of an item, and that of its physical type."""
        dtype = get_stored_dtype(get_storage_type(self.field.type).value_type)
        assert dtype is not None
        return dtype, dtype if dtype.kind == "f" else np.dtype(f"i{max(4, dtype.itemsize)}")


class _DecodedPages(NamedTuple):
    """Consecutive data pages. Their first items may belong to a row that started earlier.

    Attributes:
        starts: The offset in `items` of each row that starts in these pages.
        valid: Whether each of those rows is not null.
        items: Arrays that have yet to be concatenated.
    """

    starts: NDArray[np.int64]
    valid: NDArray[np.bool_]
    items: list[NDArray[Any]]


class ListReader:
    """Reads one column of some row groups, `batch_row_count` at a time or else all at once.

    The pages of a read are decoded together, in few calls that release the GIL.
    """

    def __init__(
        self,
        source: pa.NativeFile,
        column: ListColumn,
        row_groups: Sequence[pq.RowGroupMetaData],
        batch_row_count: int | None,
    ) -> None:
        self._field, self._type = column.field, get_storage_type(column.field.type)
        self._decoders = deque(
            _ChunkDecoder(source, column, row_group, batch_row_count) for row_group in row_groups
        )
        self._buffered: list[_DecodedPages] = []  # Rows that have been decoded but not returned.

    def read(self, row_count: int) -> pa.Array | None:
        """Return the next `row_count` rows, in the column's own type.

        Return None if the pages are unsupported or corrupt. Arrow then decodes them, or raises.
        """
        try:
            return self._read_rows(row_count)
        except ExtraRowsError:
            raise
        except (UnsupportedPageLayoutError, OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return None

    def _read_rows(self, row_count: int) -> pa.Array:
        parts, self._buffered = self._buffered, []
        buffered_count = len(parts)
        # A row has ended only once the next has started.
        missing_count = row_count + 1 - sum(len(part.starts) for part in parts)
        while missing_count > 0 and self._decoders:
            parts.append(self._decoders[0].decode_rows(missing_count))
            missing_count -= len(parts[-1].starts)
            if self._decoders[0].is_exhausted:
                self._decoders.popleft()
        *part_offsets, item_count = accumulate((sum(map(len, x.items)) for x in parts), initial=0)
        part_starts = (x.starts + offset for x, offset in zip(parts, part_offsets, strict=True))
        offsets = np.concatenate([*part_starts, [item_count]])
        valid = np.concatenate([part.valid for part in parts])
        arrays = [array for part in parts for array in part.items]
        # Plain values are read-only views of their page, in which they may be unaligned.
        items = arrays[0] if len(arrays) == 1 and arrays[0].flags.writeable else concatenate(arrays)
        if len(valid) > row_count:
            stop = int(offsets[row_count])
            # A view would retain all decoded items.
            surplus = items[stop:].copy() if len(parts) > buffered_count else items[stop:]
            self._buffered = [
                _DecodedPages(offsets[row_count:-1] - stop, valid[row_count:], [surplus])
            ]
            offsets, valid, items = offsets[: row_count + 1], valid[:row_count], items[:stop]
        return self._build_list_array(offsets, valid, items)

    def _build_list_array(
        self, offsets: NDArray[np.int64], valid: NDArray[np.bool_], items: NDArray[Any]
    ) -> pa.Array:
        data_type = self._type
        buffers = [None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))]
        if isinstance(data_type, pa.FixedSizeListType):
            if (np.diff(offsets) != data_type.list_size).any():
                raise UnsupportedPageLayoutError("a list of fixed size is null or has another size")
        elif isinstance(data_type, pa.LargeListType):
            buffers.append(pa.py_buffer(offsets))
        elif len(items) < 2**31:
            buffers.append(pa.py_buffer(offsets.astype(np.int32)))
        else:
            raise UnsupportedPageLayoutError("the items overflow 32-bit offsets")
        array = pa.Array.from_buffers(
            data_type, len(valid), buffers, children=[to_arrow_array(items)]
        )
        return array if data_type == self._field.type else self._field.type.wrap_array(array)


class _ChunkDecoder:
    """Decodes the pages of a column chunk in order, and checks their counts against the footer."""

    def __init__(
        self,
        source: pa.NativeFile,
        column: ListColumn,
        row_group: pq.RowGroupMetaData,
        batch_row_count: int | None,
    ) -> None:
        self._chunk = chunk = row_group.column(column.leaf_index)
        self._total_value_count, self._total_row_count = chunk.num_values, row_group.num_rows
        self._stored_pages = _iter_stored_pages(source, chunk, row_group.num_rows, batch_row_count)
        self._dtype, self._stored_dtype = column.get_dtypes()
        self._empty_level = int(column.field.nullable)
        is_item_nullable = get_storage_type(column.field.type).value_field.nullable
        self._item_level = self._empty_level + 1 + int(is_item_nullable)
        self._dictionary: EncodedValues | None = None
        self._value_count = self._row_count = 0
        self.is_exhausted = False

    def decode_rows(self, row_count: int) -> _DecodedPages:
        """Decode the next pages, up to those that would hold `row_count` rows of average length."""
        is_first = not self._value_count
        pages = decompress_pages(self._take_pages(row_count), self._chunk)
        if pages[0].header.page_type == PageType.DICTIONARY:
            header, _, data = pages.pop(0)
            self._dictionary = EncodedValues(data, header.value_count, header.encoding)
        starts, valid, item_counts = self._find_rows(pages)
        if is_first and starts[:1].tolist() != [0]:
            raise UnsupportedPageLayoutError("the row group starts inside a row")
        self._row_count += len(starts)
        if self._row_count > self._total_row_count:
            raise ExtraRowsError
        if self.is_exhausted and self._row_count < self._total_row_count:
            raise UnsupportedPageLayoutError("the pages' row count differs from the footer's")
        dtype, items = self._dtype, self._decode_items(pages, item_counts)
        items = [x.view(dtype) if x.itemsize == dtype.itemsize else x.astype(dtype) for x in items]
        return _DecodedPages(starts, valid, items)

    def _take_pages(self, row_count: int) -> list[StoredPage]:
        total_count, pages = self._total_value_count, []
        item_count = row_count * total_count // self._total_row_count
        if self._dtype.itemsize < 4:
            item_count = min(item_count, _MAX_NARROW_ITEMS)
        stop = self._value_count + item_count
        for header, stored in self._stored_pages:
            pages.append((header, stored))
            if header.page_type != PageType.DICTIONARY:
                self._value_count += header.value_count
                if stop <= self._value_count < total_count:
                    return pages
                if self._value_count > total_count:
                    break
        if self._value_count != total_count:
            raise UnsupportedPageLayoutError("the pages' value count differs from the footer's")
        self.is_exhausted = True
        return pages

    def _decode_items(self, pages: list[Page], item_counts: list[int]) -> list[NDArray[Any]]:
        dtype, arrays = self._stored_dtype, []
        values = [  # A page of empty lists has nothing for Arrow to decode.
            EncodedValues(page.data, count, page.header.encoding if count else Encoding.PLAIN)
            for page, count in zip(pages, item_counts, strict=True)
        ]
        for is_plain, run in groupby(values, lambda one: one.encoding == Encoding.PLAIN):
            if not is_plain:
                arrays.append(decode_values(list(run), self._dictionary, dtype))
                continue
            for data, item_count, _ in run:
                if len(data) < item_count * dtype.itemsize:
                    raise OSError("corrupt page: too few values")
                arrays.append(np.frombuffer(data, dtype, item_count))
        return arrays

    def _find_rows(
        self, pages: list[Page]
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_], list[int]]:
        """Return each row's start and validity, and each page's item count.

        A null or empty list has levels, but no item.
        """
        counts = [page.header.value_count for page in pages]
        repetitions, definitions = (
            tuple(zip(levels, counts, strict=True))
            for levels in zip(*(page.levels for page in pages), strict=True)
        )
        empty_level, item_level = self._empty_level, self._item_level
        has_only_items = all(
            levels == encode_constant_levels(item_level, count) for levels, count in definitions
        )
        starts = find_row_starts(repetitions, 1)
        if has_only_items:
            return starts, np.ones(len(starts), np.bool_), counts
        levels = decode_levels(definitions, item_level.bit_length())
        first_levels = levels[starts]
        has_no_items = first_levels <= empty_level
        page_masks = np.split(levels == item_level, list(accumulate(counts[:-1])))
        item_counts = [int(np.count_nonzero(mask)) for mask in page_masks]
        if sum(item_counts) + np.count_nonzero(has_no_items) != len(levels):
            raise UnsupportedPageLayoutError("an item is null")
        item_starts = starts - has_no_items.cumsum() + has_no_items
        return item_starts, first_levels >= empty_level, item_counts


def _iter_stored_pages(
    source: pa.NativeFile,
    chunk: pq.ColumnChunkMetaData,
    row_count: int,
    batch_row_count: int | None,
) -> Iterator[StoredPage]:
    """Yield the dictionary page, if any, and the data pages. Raise if Arrow would be better."""
    # A page is decoded whole, so one that is far larger than a batch would use too much memory.
    batch_items = chunk.num_values * (batch_row_count or row_count) // row_count
    max_page_items = max(batch_items, min(8 * batch_items, _TYPICAL_PAGE_ITEMS), _SMALL_PAGE_ITEMS)
    read, count = create_file_reader(source), 0
    if batch_row_count is None:
        offset = get_first_page_offset(chunk)
        read = create_buffer_reader(read(offset, chunk.total_compressed_size), offset)
    for page_index, (header, body_offset) in enumerate(iter_chunk_headers(read, chunk)):
        if page_index or header.page_type != PageType.DICTIONARY:
            if header.value_count > max_page_items or not header.level_encodings:
                raise UnsupportedPageLayoutError("a page is too large, or holds no data")
            if page_index > 4 + count // _MIN_PAGE_ITEMS or header.value_count <= 0:
                raise UnsupportedPageLayoutError("the pages are too small")
            count += header.value_count
        yield header, read(body_offset, header.compressed_size)


def _has_null_items(chunk: pq.ColumnChunkMetaData, row_count: int) -> bool:
    """Return whether the footer shows null items, which it can only for lists of one length."""
    if chunk.num_values % row_count or (statistics := chunk.statistics) is None:
        return False
    return bool(statistics.null_count)
