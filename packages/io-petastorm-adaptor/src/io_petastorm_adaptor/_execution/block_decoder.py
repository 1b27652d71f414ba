"""Decodes the cells of a block, applies `map_rows`, and leaves out undecodable rows."""

from typing import Any, NamedTuple

import numpy as np

from .._columns.base import CellColumn, DecodeOptions, Ragged, RowIds
from .._columns.batch_schema import BatchSchema
from .._columns.cells.row_locations import add_location, locate_row
from .._columns.errors import CellError
from .._dataset.dataset import Dataset
from .._utils.buffers import Selection, gather_rows
from .blocks import Batch, Block, split_block
from .chunks import Chunk


class DecodedBlock(NamedTuple):
    """The batches of a block.

    Attributes:
        errors: By the index of a batch, an error for each row that was left out of it.
    """

    batches: list[Any]
    errors: dict[int, list[CellError]]


class BlockDecoder(NamedTuple):
    """Converts blocks to batches. The last buffer of a block with cells holds its row ids."""

    dataset: Dataset
    schema: BatchSchema
    seed: int
    max_skipped_rows: int

    def decode(self, block: Block, epoch: int, options: DecodeOptions) -> DecodedBlock:
        try:
            try:
                return DecodedBlock(self._build_batches(block, epoch, options), {})
            except CellError:
                if not self.max_skipped_rows:
                    raise
            return self._decode_valid_rows(block, epoch, options)
        except CellError as error:
            raise add_location(error, self.dataset) from error.error

    def record_skipped_rows(
        self, errors: list[CellError], skipped_rows: list[tuple[str, int]]
    ) -> None:
        """Append the rows of `errors` to `skipped_rows`, or raise if that exceeds the limit."""
        located = {locate_row(self.dataset, error.row_id): error for error in errors}
        # A batch is built again after a resume if `transform` failed on it.
        new_rows = [row for row in located if row not in skipped_rows]
        if excess_rows := new_rows[max(0, self.max_skipped_rows - len(skipped_rows)) :]:
            error = located[excess_rows[0]]
            suffix = f"; more than max_skipped_rows={self.max_skipped_rows} rows cannot be decoded"
            raise add_location(error, self.dataset, suffix) from error.error
        skipped_rows.extend(new_rows)

    def _build_batches(self, block: Block, epoch: int, options: DecodeOptions) -> list[Batch]:
        entries, mapper, buffers = self.schema.entries, self.schema.row_mapper, block.chunk.buffers
        row_ids = RowIds(buffers[-1], self.seed, epoch)
        if mapper is None:
            return list(split_block(entries, block, row_ids, options))
        # The entry of a sampler's weights follows the function's inputs, and bypasses it.
        input_count = len(mapper.columns)
        batches = mapper.decode(buffers[:input_count], row_ids, block.batch_size, options)
        remainder = Block(Chunk(buffers[input_count:], block.chunk.row_count), block.batch_size)
        other_values = split_block(entries[input_count:], remainder, row_ids, options)
        for batch, values in zip(batches, other_values, strict=False):
            batch.update(values)
        return batches

    def _decode_valid_rows(self, block: Block, epoch: int, options: DecodeOptions) -> DecodedBlock:
        """Decode `block` again without its corrupt rows, so that valid blocks pay nothing."""
        errors_by_row = self._find_errors(block.chunk, epoch, options)
        result = DecodedBlock([], {})
        for batch_index, start in enumerate(range(0, block.chunk.row_count, block.batch_size)):
            chunk = block.chunk.slice_rows(start, start + block.batch_size)
            row_ids = chunk.buffers[-1]
            is_corrupt = np.isin(row_ids, list(errors_by_row))
            result.errors[batch_index] = [
                errors_by_row[row] for row in row_ids[is_corrupt].tolist()
            ]
            if is_corrupt.all():  # The batch is still delivered, so that ranks stay in step.
                result.batches.append(self._create_empty_batch(chunk))
                continue
            selection = Selection(np.flatnonzero(~is_corrupt), chunk.row_count)
            buffers = [gather_rows([buffer], selection) for buffer in chunk.buffers]
            valid_block = Block(Chunk(buffers, len(buffers[-1])), len(buffers[-1]))
            result.batches.extend(self._build_batches(valid_block, epoch, options))
        return result

    def _find_errors(
        self, chunk: Chunk, epoch: int, options: DecodeOptions
    ) -> dict[int, CellError]:
        errors: dict[int, CellError] = {}

        def check_rows(start: int, stop: int) -> None:
            buffers = chunk.slice_rows(start, stop).buffers
            row_ids = RowIds(buffers[-1], self.seed, epoch)
            for entry, buffer in zip(self.schema.entries, buffers, strict=False):
                if isinstance(entry.column, CellColumn):
                    for error in entry.column.find_decoding_errors(buffer, row_ids):
                        errors.setdefault(error.row_id, error)

        options.run_tasks(check_rows, chunk.row_count)
        return errors

    def _create_empty_batch(self, chunk: Chunk) -> Batch:
        mapper = self.schema.row_mapper
        batch = mapper.create_placeholder() if mapper else {}
        pairs = zip(self.schema.entries, chunk.slice_rows(0, 1).buffers, strict=False)
        for (key, column, _), buffer in list(pairs)[len(mapper.columns) if mapper else 0 :]:
            if not isinstance(column, CellColumn):
                (batch[key],) = column.split(gather_rows([buffer]), 1)
            elif column.with_lengths:
                batch[key], batch[f"{key}_lengths"] = column.create_placeholder()
            else:
                batch[key] = column.create_placeholder()
        return {key: _remove_rows(value) for key, value in batch.items()}


def _remove_rows(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_rows(item) for key, item in value.items()}
    return Ragged(value.values[:0], value.offsets[:1]) if isinstance(value, Ragged) else value[:0]
