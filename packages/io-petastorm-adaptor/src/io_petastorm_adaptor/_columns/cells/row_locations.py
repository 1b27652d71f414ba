"""The file and index of a row, for error messages and `skipped_rows`."""

from contextlib import closing, suppress
from typing import Any

import numpy as np

from ..._dataset.dataset import Dataset
from ..._dataset.reading.batches import iter_batches
from ..._utils.locations import redact_text
from ..arrays import get_list_levels
from ..errors import CellError
from ..fields import FieldPath, get_field, get_field_type
from .image_cells import has_path_field


def add_location(cell_error: CellError, dataset: Dataset, suffix: str = "") -> Exception:
    """Return the original error with its column, file and row, and of its type if possible."""
    error, row_id, path = cell_error.error, cell_error.row_id, cell_error.path
    subject = "map_rows" if path is None else f"column {'.'.join(path)!r}"
    file_path, row_index = locate_row(dataset, row_id)
    location = f"{subject} of {file_path}, row {row_index}"
    with suppress(OSError, ValueError):  # The original error matters more.
        if path and (stored_path := _read_path_field(dataset, path, row_id)):
            location += f" (path {redact_text(repr(stored_path))})"
    if not isinstance(error, StopIteration):  # It would be mistaken for the end of the data.
        with suppress(Exception):
            return type(error)(f"{location}: {error}{suffix}")
    return RuntimeError(f"{location}: {error!r}{suffix}")


def locate_row(dataset: Dataset, row_id: int) -> tuple[str, int]:
    """Return the file, or the table in memory, with the row `row_id`, and the row's index in it."""
    file_index, row_index = _find_stored_row(dataset, row_id)
    if (table_name := dataset.snapshot.table_name) is None:
        return dataset.files[file_index].path, row_index
    return table_name, row_index + sum(sum(x.row_counts) for x in dataset.footers[:file_index])


def find_cell_row(dataset: Dataset, file_index: int, column: str, cell: bytes | None) -> int | None:
    """Return the index in its file of the first kept row whose `column` equals `cell`."""
    row_group_indices = np.flatnonzero(dataset.file_indices == file_index).tolist()
    row_id = int(dataset.row_offsets[row_group_indices[0]])
    with closing(iter_batches(dataset, [column], row_group_indices)) as batches:
        for arrays in batches:
            if cell in (cells := arrays[column].to_pylist()):
                return _find_stored_row(dataset, row_id + cells.index(cell))[1]
            row_id += len(cells)
    return None


def _find_stored_row(dataset: Dataset, row_id: int) -> tuple[int, int]:
    """Return the index of the file with the row `row_id`, and the row's index in that file."""
    row_group_index, offset = _find_row_group(dataset, row_id)
    file_index = int(dataset.file_indices[row_group_index])
    earlier_counts = dataset.footers[file_index].row_counts[
        : dataset.indices_in_file[row_group_index]
    ]
    stored_offset = np.flatnonzero(dataset.read_mask(row_group_index))[offset]
    return file_index, sum(earlier_counts) + int(stored_offset)


def _find_row_group(dataset: Dataset, row_id: int) -> tuple[int, int]:
    index = int(np.searchsorted(dataset.row_offsets, row_id, "right")) - 1
    return index, row_id - int(dataset.row_offsets[index])


def _read_path_field(dataset: Dataset, path: FieldPath, row_id: int) -> Any:
    """Read the `path` field of an image or audio struct again, as buffers do not retain it."""
    _, item_type = get_list_levels(get_field_type(dataset.get_type(path[0]), path[1:]))
    if not has_path_field(item_type):
        return None
    row_group_index, offset = _find_row_group(dataset, row_id)
    with closing(iter_batches(dataset, path[:1], [row_group_index])) as batches:
        for arrays in batches:
            if offset < len(array := arrays[path[0]]):
                return get_field(array, (*path[1:], "path"))[offset].as_py()
            offset -= len(array)
    return None
