"""The column that decodes each cell, applies `map_cells`, and collates the results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import torch

from ..._transforms.row_rng import RowKey
from ..._transforms.seeded_function import SeededFunction
from ..._utils.buffers import ColumnBuffer
from ..._utils.errors import ColumnError
from ..._utils.pinning import allocate_pinned, pin_batch
from ..base import CellColumn, ColumnSpec, DecodeOptions, RowIds
from ..errors import CellError
from ..fields import FieldPath
from ..scalars import check_no_nulls
from .collation import (
    DenseCollator,
    ListCollator,
    NestedListCollator,
    PaddedCollator,
    choose_collator,
    infer_cell_shape,
    infer_collator,
)
from .images import ImageReader
from .readers import CellReader

SAMPLE_ROWS = 32


class DecodedColumn(CellColumn):
    """Passes each cell through `reader`, then `function` if there is one, then `collator`."""

    def __init__(
        self,
        path: FieldPath,
        reader: CellReader,
        function: SeededFunction | None,
        collator: ListCollator,
    ) -> None:
        self._path = path
        self.reader, self._function, self.collator = reader, function, collator
        self.with_lengths = isinstance(collator, PaddedCollator)
        self.pixel_key = reader.pixel_key if isinstance(reader, ImageReader) else None

    def describe(self) -> str:
        return self.collator.describe()

    def prepare(self, array: pa.Array) -> ColumnBuffer:
        return self.reader.prepare(array)

    def to_cacheable(self, buffer: ColumnBuffer, decode_pixels: bool) -> ColumnBuffer:
        if isinstance(self.reader, ImageReader):
            return self.reader.to_cacheable(buffer, decode_pixels)
        return buffer

    def from_cached(self, stored: ColumnBuffer) -> ColumnBuffer:
        return self.reader.from_cached(stored) if isinstance(self.reader, ImageReader) else stored

    def decode(
        self, buffer: ColumnBuffer, row_ids: RowIds, batch_size: int, options: DecodeOptions
    ) -> list[Any]:
        collator, row_count = self.collator, len(row_ids.ids)
        cells = self.reader.unpack(buffer, row_count)
        pinned = None
        if (
            options.pin_memory
            and isinstance(collator, DenseCollator)
            and collator.dtype != torch.bfloat16  # NumPy cannot view it.
        ):
            pinned = allocate_pinned((row_count, *collator.fixed_shape), collator.dtype)
        output = collator.allocate(row_count) if pinned is None else pinned.numpy()

        def decode_rows(start: int, stop: int) -> None:
            self._decode_rows(cells, row_ids, output, start, stop)

        options.run_tasks(decode_rows, row_count)
        if pinned is not None:
            return list(pinned.unsafe_split(batch_size))
        starts = range(0, row_count, batch_size)
        values = [collator.finish(output[start : start + batch_size]) for start in starts]
        return list(map(pin_batch, values)) if options.pin_memory else values

    def find_decoding_errors(self, buffer: ColumnBuffer, row_ids: RowIds) -> list[CellError]:
        errors = []
        for index, cell in enumerate(self.reader.unpack(buffer, len(row_ids.ids))):
            key = row_ids.get_key(index)
            try:
                if cell is not None or self.reader.rejects_nulls:
                    self.reader.check_decodable(cell, key)
            except ColumnError:  # The cell is intact. `decode` raises this error again.
                continue
            except ValueError as error:
                errors.append(CellError(error, key.row_id, self._path))
        return errors

    def create_placeholder(self) -> Any:
        return self.collator.create_placeholder()

    def compute_value(self, cell: Any, key: RowKey) -> Any:
        """Decode and map `cell`, which belongs to the row `key`. A null stays `None`."""
        if cell is None and not self.reader.rejects_nulls:
            return None
        try:
            value = self.reader.decode(cell, key)
            return value if self._function is None else self._function(value, key)
        except Exception as error:
            raise CellError(error, key.row_id, self._path) from error

    def _decode_rows(
        self, cells: Sequence[Any], row_ids: RowIds, output: Any, start: int, stop: int
    ) -> None:
        """Decode `cells[start:stop]` into the same rows of `output`."""
        remaining: Iterable[int] = range(start, stop)
        if self._function is None and isinstance(self.collator, DenseCollator):
            range_ids = RowIds(row_ids.ids[start:stop], row_ids.seed, row_ids.epoch)
            offsets = self.reader.decode_into(cells[start:stop], range_ids, output[start:stop])
            remaining = [start + offset for offset in offsets]
        for index in remaining:
            key = row_ids.get_key(index)
            value = self.compute_value(cells[index], key)
            try:
                output[index] = self.collator.convert(value)
            except Exception as error:
                raise CellError(error, key.row_id, self._path) from error


def create_decoded_column(spec: ColumnSpec, reader: CellReader) -> DecodedColumn:
    """Create a column whose shape is declared by `reader`, or else inferred from its first rows."""
    sample = spec.read_sample(SAMPLE_ROWS)
    reader.inspect_sample(sample)
    if reader.rejects_nulls and not spec.may_skip_rows:
        check_no_nulls(spec)
    nullable = reader.nullable and not reader.rejects_nulls
    values = _decode_sample(sample, reader, has_nulls=spec.may_have_nulls)
    function, shape = None, reader.declared_shape
    if spec.function:
        function = SeededFunction(
            f"map_cells[{spec.name!r}]",
            spec.function,
            takes_images=isinstance(reader, ImageReader),
            rng_stream=spec.rng_stream,
        )
        collator = infer_collator(spec, function.run_trial(values), nullable=nullable)
    elif reader.list_depth and spec.pad_value is None:
        collator = NestedListCollator(spec, None)
    else:
        shape = shape or infer_cell_shape(values, spec)
        collator = choose_collator(spec, shape, nullable=nullable)
    return DecodedColumn(spec.path, reader, function, collator)


def _decode_sample(sample: pa.Array, reader: CellReader, *, has_nulls: bool) -> Iterator[Any]:
    """Yield the values of the valid cells in `sample`, and the fill value if it will occur."""
    sample = sample.drop_null()
    if reader.fills_nulls and has_nulls:
        sample = pa.concat_arrays([sample, pa.nulls(1, sample.type)])
    for index in range(len(sample)):
        # Filters may exclude an invalid cell. If they do not, the pass raises its error.
        with suppress(ValueError):
            (cell,) = reader.unpack(reader.prepare(sample[index : index + 1]), 1)
            if cell is not None:
                yield reader.decode(cell, RowKey(0, 0, 0))
