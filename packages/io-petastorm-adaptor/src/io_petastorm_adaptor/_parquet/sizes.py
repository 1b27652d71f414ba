"""Estimates the memory that columns take during and after decoding."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .._utils.arrow_types import get_storage, has_nested_dictionary
from .pages.pages import PageType, ReadBytes, get_first_page_offset, read_header
from .schema import FileSchema

_OFFSET_BYTES = 4
_PAGE_BYTES = 320 << 10
_SMALL_TEXT_BYTES = 1 << 20


def estimate_decoded_bytes(
    row_group: pq.RowGroupMetaData, schema: FileSchema, leaf_indices: Iterable[int]
) -> int:
    """Return the size that the footer shows, in which a dictionary's text counts only once."""
    total_bytes = 0
    for leaf_index in leaf_indices:
        width, chunk = schema.value_bytes[leaf_index], row_group.column(leaf_index)
        total_bytes += chunk.num_values * (width or _OFFSET_BYTES)
        total_bytes += 0 if width else chunk.total_uncompressed_size
    return total_bytes


def estimate_stream_bytes(read: ReadBytes, chunks: list[pq.ColumnChunkMetaData]) -> int:
    """Estimate what Arrow retains between two batches: dictionaries, and one or two pages."""
    total_bytes = 0
    for chunk in chunks:
        size = chunk.total_uncompressed_size
        dictionary_bytes = max(0, chunk.data_page_offset - get_first_page_offset(chunk))
        total_bytes += 2 * dictionary_bytes * size // max(1, chunk.total_compressed_size)
        total_bytes += min(2 * size, _PAGE_BYTES)
    # Some writers put a whole column in one page.
    largest = max(chunks, key=lambda chunk: chunk.total_uncompressed_size)
    return (
        total_bytes + 2 * read_header(read, largest.data_page_offset, largest)[0].uncompressed_size
    )


def has_repeated_text(read: ReadBytes, chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether a text column takes much less memory as a dictionary array.

    It is then decoded as one, because no footer shows its materialized size.
    """
    size = chunk.total_uncompressed_size
    if chunk.num_values * size <= _SMALL_TEXT_BYTES:
        return False
    header = read_header(read, get_first_page_offset(chunk), chunk)[0]
    materialized_bytes = chunk.num_values * header.uncompressed_size // max(1, header.value_count)
    return bool(header.page_type == PageType.DICTIONARY and materialized_bytes >= 2 * size)


def compute_materialized_bytes(array: pa.Array) -> int:
    """Return the size of `array` after its text dictionaries are replaced by their values."""
    array = get_storage(array)
    if isinstance(array, pa.DictionaryArray):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return (pc.sum(lengths).as_py() or 0) + _OFFSET_BYTES * len(array)
    if not has_nested_dictionary(array.type):
        return int(array.nbytes)
    if isinstance(array, pa.StructArray):
        return sum(map(compute_materialized_bytes, array.flatten()))
    if isinstance(array, pa.MapArray):
        return compute_materialized_bytes(
            array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]
        )
    return compute_materialized_bytes(array.flatten())
