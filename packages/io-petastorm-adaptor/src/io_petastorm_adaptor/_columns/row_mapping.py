"""Construction of the `RowMapper` for `map_rows`, whose results determine a batch's entries."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice

import pyarrow as pa

from .._dataset.dataset import Dataset
from .._dataset.reading.batches import iter_batches
from .._utils.buffers import ColumnBuffer
from .._utils.errors import ColumnError
from .base import ColumnSpec
from .cells.decoded_column import SAMPLE_ROWS, DecodedColumn
from .cells.row_mapper import RowMapper
from .entries import BatchEntry
from .options import ColumnOptions


def create_row_mapper(
    dataset: Dataset, options: ColumnOptions, entries: Sequence[BatchEntry], names: Sequence[str]
) -> RowMapper:
    """Try `map_rows` on the first rows of `entries`, which read the columns `names`."""
    assert options.map_rows is not None
    inputs = {key: column for key, column, _ in entries if isinstance(column, DecodedColumn)}
    mapper, statistics = RowMapper(options.map_rows, inputs), dataset.compute_statistics(())

    def create_result_spec(key: str) -> ColumnSpec:
        return ColumnSpec(
            (key,),
            pa.null(),
            statistics,
            dataset,
            dtype=options.dtypes.get(key),
            pad_value=options.pad.get(key),
            is_ragged=key in options.ragged,
            is_shape_per_epoch=any(
                transform and callable(transform.size) for transform in options.images.values()
            ),
        )

    with closing(iter_batches(dataset, names)) as batches:
        rows = _iter_prepared_rows(batches, entries[: len(inputs)])
        max_row_count = SAMPLE_ROWS + options.max_skipped_rows
        mapper.infer_collators(islice(rows, max_row_count), create_result_spec)
    return mapper


def check_result_names(
    mapper: RowMapper, options: ColumnOptions, input_names: Collection[str]
) -> None:
    """Raise if `dtypes`, `pad` or `ragged` has a name for which it would have no effect."""
    if not (result_keys := list(map(str, mapper.collators))):
        return  # The pass raises the error of the first row.
    # Inputs are always ragged. Only a stack's dtype and `object` apply to them.
    typed_inputs = [key for key, entry in (options.columns or {}).items() if type(entry) is list]
    typed_inputs += [name for name in input_names if options.dtypes.get(name) is object]
    for option, names in [("ragged", input_names), ("dtypes", typed_inputs), ("pad", ())]:
        for name in getattr(options, option):
            if name not in result_keys and name not in names:
                raise ValueError(
                    f"{option} names {name!r}, but it applies to the results of map_rows, which "
                    f"have the keys {result_keys}"
                )


def _iter_prepared_rows(
    batches: Iterable[Mapping[str, pa.Array]], entries: Sequence[BatchEntry]
) -> Iterator[list[ColumnBuffer]]:
    for arrays in batches:
        for index in range(len(next(iter(arrays.values())))):
            row = {name: array[index : index + 1] for name, array in arrays.items()}
            with suppress(ColumnError):  # The pass raises it, with the file's path.
                yield [entry.prepare(row) for entry in entries]
