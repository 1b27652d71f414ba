"""The interface between the loader and its columns.

A column's rows pass through three steps:

1. `prepare` converts an Arrow array to a `ColumnBuffer`, in a decoding thread.
2. The loader concatenates, shuffles and slices buffers, without interpreting them.
3. `split` or `split_pinned` converts a buffer to the values of consecutive batches, in any thread.
   A `CellColumn` has `decode` instead.
"""

import builtins
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch.utils._pytree import _register_namedtuple

from .._dataset.dataset import Dataset
from .._dataset.reading.batches import iter_batches
from .._dataset.statistics import ColumnStatistics
from .._petastorm.unischema import Field
from .._transforms.image_transform import ImageTransform
from .._transforms.row_rng import RowKey
from .._utils.arrow_types import get_storage_type, is_list
from .._utils.buffers import ColumnBuffer
from .._utils.dtypes import to_bfloat16_tensors, to_numpy_dtype, to_pinned_tensors, to_tensors
from .._utils.limits import MAX_CELL_BYTES
from .._utils.pinning import pin_batch
from .errors import CellError
from .fields import FieldPath, get_field


class Ragged(NamedTuple):
    """A batch of lists of varying length: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Attributes:
        values: The items of all rows, concatenated.
        offsets: int64, with one entry more than there are rows. It starts at 0.

    Examples:
        >>> lists = Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
        >>> lists.offsets.diff().tolist()
        [2, 0, 1]
    """

    values: torch.Tensor
    offsets: torch.Tensor


# `torch.export.save` stores the structure of a model's inputs by name, and pickles its examples.
# A server loads them before it creates a `Ragged`, so only the import can register the class.
# Neither call affects another class, or how torch flattens and traces this one.
_register_namedtuple(Ragged, serialized_type_name="io_petastorm_adaptor.Ragged")
torch.serialization.add_safe_globals([Ragged])


class Encoding(ABC):
    """A thread-safe mapping from stored values to numbers, with 0 for null.

    Attributes:
        dtype: The dtype of the numbers.
        size: The number of distinct ids, or None if the numbers are not ids.
        list_shape: For each level of lists in the fitted rows, their common length, else None.
        is_fitted: Whether a fit has confirmed the column's name and type.
    """

    dtype: torch.dtype
    size: int | None = None
    list_shape: tuple[int | None, ...] = ()
    is_fitted = True

    @abstractmethod
    def __call__(self, values: pa.Array) -> NDArray[Any]:
        """Return one number per value. Raise `ValueError` for an unsupported type."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """A short string that differs between encodings that give different numbers."""

    def extends(self, identity: str) -> bool:
        """Return whether this encoding keeps every id and score of the one with `identity`."""
        return identity == self.identity


class ColumnSpec(NamedTuple):
    """A stored column or struct field, with the options that apply to it.

    Attributes:
        path: The column's name, followed by the names of struct fields.
        type: The type of the arrays that `prepare` receives. Never a dictionary type.
        dtype: From `dtypes`.
        fill_value: From `fill_nulls`.
        pad_value: From `pad`.
        is_ragged: Whether `ragged` names the column.
        is_image: Whether `images` names the column.
        image_transform: From `images`.
        function: From `map_cells`.
        rng_stream: Which of a row's generators `image_transform` and `function` use.
        is_shape_per_epoch: Whether the shape of the decoded values may differ between epochs.
        is_row_input: Whether the values are passed to `map_rows`.
        may_skip_rows: Whether `max_skipped_rows` is positive.
        encoding: From `encode`.
        petastorm_field: The column's field in a Petastorm schema.
        json_paths: The paths, relative to `path`, of the JSON strings to parse.
        stack_key: The key of the entry that stacks this column with others.
        stack_fill_value: The number that `fill_nulls` gives for `stack_key`.
        is_exact: Whether `dtype` was inferred, in which case a cast must not round integers.
    """

    path: FieldPath
    type: pa.DataType
    statistics: ColumnStatistics
    dataset: Dataset
    dtype: torch.dtype | builtins.type[object] | None = None
    fill_value: Any = None
    pad_value: Any = None
    is_ragged: bool = False
    is_image: bool = False
    image_transform: ImageTransform | None = None
    function: Callable[..., Any] | None = None
    rng_stream: int = 0
    is_shape_per_epoch: bool = False
    is_row_input: bool = False
    may_skip_rows: bool = False
    encoding: Encoding | None = None
    petastorm_field: Field | None = None
    json_paths: tuple[FieldPath, ...] = ()
    stack_key: str | None = None
    stack_fill_value: Any = None
    is_exact: bool = False
    time_unit: str = "us"
    max_cell_bytes: int = MAX_CELL_BYTES

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def numeric_fill_value(self) -> Any:
        """The replacement for a null number, or None."""
        return self.stack_fill_value if self.fill_value is None else self.fill_value

    @property
    def may_have_nulls(self) -> bool:
        """Whether any footer reports nulls, even in rows that the filters exclude."""
        # Footers count empty lists as nulls, so only Petastorm fields rely on a list's null count.
        is_ambiguous = is_list(get_storage_type(self.type)) and self.petastorm_field is None
        return self.path in self.statistics.null_files and not is_ambiguous

    def read(self, file: str, *fields: str) -> Iterator[pa.Array]:
        """Yield the filtered rows of this column, or of its nested field `fields`, in `file`."""
        dataset, name = self.dataset, self.path[0]
        file_index = [file.path for file in dataset.files].index(file)
        row_group_indices = np.flatnonzero(dataset.file_indices == file_index).tolist()
        for arrays in iter_batches(dataset, [name], row_group_indices):
            yield get_field(arrays[name], (*self.path[1:], *fields))

    def read_sample(self, row_count: int) -> pa.Array:
        """Read up to `row_count` rows from the first row group, ignoring the filters."""
        return get_field(self.statistics.read_sample(self.path[0], row_count), self.path[1:])


class Column(ABC):
    """Converts a stored column to a value of the same type in every batch. Must be picklable.

    Attributes:
        row_bytes: The size of a prepared row, where footers would understate it. The shuffled
            order depends on it.
        is_stack: Whether `prepare` takes a list with an array for each stacked column.
        is_padded: Whether `split` pads lists, which the loader then does in its threads.
        is_cast: Whether `split` casts to bfloat16, which the loader also does in its threads.
        pixel_key: For an image column, a string that differs if the cached pixels would.
    """

    row_bytes = 0
    is_stack = False
    is_padded = False
    is_cast = False
    pixel_key: str | None = None

    @abstractmethod
    def describe(self) -> str:
        """Return the type of a batch's value, such as `float32[rows, 4]`."""

    def prepare(self, array: pa.Array) -> ColumnBuffer:
        """Convert `array` to a buffer for the shuffle window. The result may share its memory."""
        return array

    def to_cacheable(self, buffer: ColumnBuffer, decode_pixels: bool) -> ColumnBuffer:
        """Convert a prepared `buffer` to numeric arrays, Arrow arrays, or dicts of those.

        Args:
            decode_pixels: Whether an image column stores pixels instead of encoded files.
        """
        return buffer

    def from_cached(self, stored: ColumnBuffer) -> ColumnBuffer:
        """Invert `to_cacheable`, for any range of its rows, without copying."""
        return stored

    @abstractmethod
    def split(self, buffer: Any, batch_size: int) -> Iterable[Any]:
        """Return one value per `batch_size` rows, which divides the length of `buffer`.

        The values may share memory with `buffer`, which the caller must not use afterwards.
        """

    def split_pinned(self, buffer: Any, batch_size: int) -> Iterable[Any]:
        """Like `split`, with every tensor in pinned memory."""
        return map(pin_batch, self.split(buffer, batch_size))

    def count_padded_row_bytes(
        self, buffer: Any, row_indices: NDArray[np.int64], batch_offsets: NDArray[np.int64]
    ) -> NDArray[np.int64] | int:
        """Return, for each batch, the size of one row after `split` pads it. 0 means no padding.

        Args:
            row_indices: The rows of `buffer` that the batches hold.
            batch_offsets: The index in `row_indices` at which each batch starts, then their end.
        """
        return 0


class TensorColumn(Column):
    """A column whose buffer is one NumPy array `[rows, *shape]`."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> None:
        self.dtype = dtype
        self.shape = shape
        self.is_cast = dtype == torch.bfloat16
        self.row_bytes = to_numpy_dtype(dtype).itemsize * math.prod(shape)

    def describe(self) -> str:
        return describe_tensor(self.dtype, self.shape)

    def split(self, buffer: NDArray[Any], batch_size: int) -> Iterable[torch.Tensor]:
        if self.is_cast:
            return to_bfloat16_tensors(buffer, [batch_size] * (len(buffer) // batch_size))
        return to_tensors(
            buffer.reshape(len(buffer) // batch_size, batch_size, *self.shape), self.dtype
        )

    def split_pinned(self, buffer: NDArray[Any], batch_size: int) -> Iterable[torch.Tensor]:
        return to_pinned_tensors(buffer, self.dtype, [batch_size] * (len(buffer) // batch_size))


@dataclass(frozen=True)
class RowIds:
    """Identifies the rows of a buffer, and the pass that reads them."""

    ids: NDArray[np.int64]
    seed: int
    epoch: int

    def get_key(self, index: int) -> RowKey:
        return RowKey(self.seed, self.epoch, int(self.ids[index]))


class DecodeOptions(NamedTuple):
    """Settings for `CellColumn.decode`.

    Attributes:
        pin_memory: Whether every tensor of the result is in pinned memory.
        run_tasks: Takes `decode_rows(start, stop)` and a row count. It calls that function for
            ranges that cover the rows, in any threads, and raises the first range's error.
    """

    pin_memory: bool
    run_tasks: Callable[[Callable[[int, int], None], int], None]


SERIAL_DECODING = DecodeOptions(False, lambda decode_rows, row_count: decode_rows(0, row_count))


class CellColumn(Column):
    """A column whose cells are expensive to decode, or large once decoded.

    The shuffle window holds the encoded cells, which are decoded a few batches before delivery.

    Attributes:
        with_lengths: Whether each value is a pair whose second item is the entry `NAME_lengths`.
    """

    with_lengths = False

    @abstractmethod
    def decode(
        self, buffer: Any, row_ids: RowIds, batch_size: int, options: DecodeOptions
    ) -> list[Any]:
        """Like `split`, for the rows `row_ids`. Raises `CellError` for an invalid row."""

    @abstractmethod
    def find_decoding_errors(self, buffer: Any, row_ids: RowIds) -> list[CellError]:
        """Return an error for each of the rows `row_ids` whose cell is corrupt."""

    @abstractmethod
    def create_placeholder(self) -> Any:
        """Return the value of a batch with one row of arbitrary values."""

    def split(self, buffer: Any, batch_size: int) -> Iterable[Any]:
        raise TypeError(f"{type(self).__name__} has decode instead of split")


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_tensor(dtype: torch.dtype, shape: Iterable[int | None]) -> str:
    """Format a batch's tensor type. `None` in `shape` marks a padded axis."""
    axes = ("longest" if length is None else str(length) for length in shape)
    return f"{format_dtype(dtype)}[{', '.join(['rows', *axes])}]"
