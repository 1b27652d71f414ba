"""Converts a file's record batches into chunks."""

from collections.abc import Hashable

import pyarrow as pa

from .._columns.base import CellColumn
from .._columns.batch_schema import BatchSchema
from .._columns.cells.row_locations import find_cell_row
from .._columns.errors import StoredCellError
from .._dataset.dataset import Dataset
from .._dataset.unification import cast_array
from .._parquet.sizes import compute_materialized_bytes
from .._utils.errors import ColumnError
from .chunks import Chunk


class ChunkConverter:
    """Takes record batches as `RowGroupReader` yields them.

    Attributes:
        has_cell_columns: Whether an entry is decoded per cell, which needs the rows' indices.
        owns_buffers: Whether no two entries share a buffer.
    """

    def __init__(self, dataset: Dataset, schema: BatchSchema) -> None:
        self.dataset, self.schema = dataset, schema
        self.has_cell_columns = any(isinstance(one.column, CellColumn) for one in schema.entries)
        self.owns_buffers = sum(len(entry.paths) for entry in schema.entries) == len(schema.names)
        self._materialized_names = [
            name for name in schema.names if name not in schema.dictionary_columns
        ]
        self._has_partition_values = bool(
            dataset.snapshot.nested_partitions or dataset.partitions.keys() & schema.names
        )

    def get_conversion_key(self, file_index: int) -> Hashable:
        """Return a value that is equal for two files only if `convert` treats their rows alike."""
        return (
            file_index if self._has_partition_values else self.dataset.footers[file_index].mapping
        )

    def measure_variable_bytes(self, file_index: int, batch: pa.RecordBatch) -> int:
        """Return the size that the text and lists of `batch` will have after conversion."""
        schema = self.dataset.footers[file_index].schema
        if not schema.variable_leaves:
            return 0
        return sum(
            compute_materialized_bytes(batch[name])
            for name in self.dataset.get_stored_names(file_index, self._materialized_names)
            if not schema.variable_leaves.isdisjoint(schema.leaf_indices_by_column[name])
        )

    def estimate_bytes(self, file_index: int, batch: pa.RecordBatch) -> int:
        """Estimate the converted size. `batch.nbytes` would take a call for each column."""
        return len(batch) * self.schema.row_bytes + self.measure_variable_bytes(file_index, batch)

    def convert(self, file_index: int, batch: pa.RecordBatch) -> Chunk:
        schema, file_schema = self.schema, self.dataset.footers[file_index].schema
        for name in file_schema.nested_columns.intersection(batch.schema.names):
            array, index = batch[name], batch.schema.get_field_index(name)
            if array.type != file_schema.types[name]:
                # The copy drops the items outside a slice, which must not be materialized.
                array = cast_array(pa.concat_arrays([array]), file_schema.types[name])
                columns = [*batch.columns[:index], array, *batch.columns[index + 1 :]]
                batch = pa.record_batch(columns, batch.schema.names)
        arrays = self.dataset.to_common_types(
            file_index, batch, schema.names, schema.dictionary_columns
        )
        try:
            return Chunk(schema.prepare(arrays), batch.num_rows)
        except StoredCellError as error:
            row_index = find_cell_row(self.dataset, file_index, error.column, error.cell)
            raise ColumnError(f"row {row_index} of {error}") from error
