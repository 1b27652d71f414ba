"""Drop-in replacements for `petastorm.pytorch`'s loaders, over any live Petastorm-style reader."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from .._utils.buffers import Selection, gather_rows, slice_rows
from .._utils.checks import validate_integer
from .collate import collate, decimal_friendly_collate, promote_column, promote_row

Block = dict[str, NDArray[Any]]
_Self = TypeVar("_Self", bound="_ReaderLoader")

_BATCHES_PER_BLOCK = 64  # Bounds how many tensors exist before their delivery.


class LiveReader(Protocol):
    """An iterable of named tuples, or of dicts of them for n-grams."""

    def __iter__(self) -> Iterator[Any]: ...
    def stop(self) -> None: ...
    def join(self) -> None: ...


class _ReaderLoader:
    """Iterates over a reader, with shuffling and batching. Subclasses collate the rows."""

    def __init__(self, reader: LiveReader, batch_size: int, capacity: int, seed: int) -> None:
        self.reader = reader
        self.batch_size = validate_integer("batch_size", batch_size, 1)
        self.shuffling_queue_capacity = validate_integer("shuffling_queue_capacity", capacity, 0)
        self._seed = validate_integer("seed", seed, 0)
        self._epoch = 0
        self._pass_count = 0
        self._items: Iterator[Any] | None = None  # The reader's iterator, until it is exhausted.
        self._batches: Iterator[Any] | None = None  # Kept, so that an infinite reader loses no row.

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch that seeds the shuffling queue in the next pass."""
        self._epoch = validate_integer("epoch", epoch, 0)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.reader.stop()
        self.reader.join()

    def __iter__(self) -> Iterator[Any]:
        rng = np.random.default_rng([self._seed, self._epoch])
        self._epoch += 1
        self._pass_count += 1
        pass_number = self._pass_count
        continued = not self._rewind()
        if not continued or self._batches is None:
            self._batches = self._make_batches(self._read(), rng)
        batches = self._batches
        try:
            for batch in batches:
                yield batch
                if self._pass_count != pass_number:
                    raise RuntimeError("a newer iterator of this loader is using the reader")
        except BaseException as error:
            if self._pass_count == pass_number and not isinstance(error, GeneratorExit):
                self._batches = None  # The exception has closed the generator.
            raise
        if continued:
            raise RuntimeError(
                "the reader ended and has no reset(), so this pass omitted the rows that an "
                "earlier pass consumed; create a new reader for each pass"
            )

    def _rewind(self) -> bool:
        """Reset the reader to its first row. Return False if it continues instead."""
        reader, active_iterator = self.reader, self._items
        if active_iterator is not None and getattr(reader, "num_epochs", 1) is None:
            return False
        if hasattr(reader, "reset"):
            if active_iterator is not None:
                deque(active_iterator, maxlen=0)  # Petastorm resets only a reader that has ended
            if active_iterator is not None or getattr(
                reader, "last_row_consumed", self._pass_count > 1
            ):
                reader.reset()
            items = iter(reader)
            # Petastorm's thread pool can raise StopIteration while its last work item is being
            # dispatched. Iterating a second time delivers the remaining rows.
            self._items = chain(items, items) if hasattr(reader, "last_row_consumed") else items
            return True

        items = iter(reader)
        if items is active_iterator:
            return False  # The reader may be infinite. If not, `__iter__` raises at its end.
        if active_iterator is None and self._pass_count > 1:
            if not (first := list(islice(items, 1))):
                raise RuntimeError(
                    "the reader is exhausted and has no reset(); create a new reader for each pass"
                )
            items = chain(first, items)
        self._items = items
        return True

    def _read(self) -> Iterator[Any]:
        # `yield from` would close a reader's own generator when this one is dropped.
        for item in self._items or ():  # noqa: UP028
            yield item
        self._items = None

    def _make_batches(self, items: Iterator[Any], rng: np.random.Generator) -> Iterator[Any]:
        reader = self.reader
        columnar = getattr(reader, "batched_output", getattr(reader, "is_batched_reader", False))
        chunks = (
            _iterate_column_chunks(items)
            if columnar
            else _iterate_row_chunks(items, self.batch_size)
        )
        for block in _regroup_chunks(chunks, self.batch_size, self.shuffling_queue_capacity, rng):
            if columnar:
                yield from self._batch_columns(block)
            else:
                yield from _map_batches(self._batch_rows, block["rows"].tolist(), self.batch_size)

    def _batch_rows(self, rows: list[Any]) -> Any:
        raise NotImplementedError

    def _batch_columns(self, block: Block) -> Iterable[Any]:
        columns = [self._split(column) for column in block.values()]
        return (dict(zip(block, parts, strict=True)) for parts in zip(*columns, strict=True))

    def _split(self, column: NDArray[Any]) -> Iterable[Any]:
        if column.dtype == object:
            return _map_batches(np.ndarray.tolist, column, self.batch_size)
        # Unlike `split`, this gives each batch its own version counter for autograd.
        parts: Iterable[Any] = torch.from_numpy(column).unsafe_split(self.batch_size)
        return parts


class DataLoader(_ReaderLoader):
    """Batches from a live Petastorm reader; replaces `petastorm.pytorch.DataLoader`.

    Each pass gives every row once, and the last batch may be short. After an early `break`, the
    next pass drains and resets the reader; a reader whose `num_epochs` is `None` just continues.
    Leaving a `with` block stops, then joins, the reader.

    int8 becomes int16, uint16 int32, uint32 int64 and bool uint8. A `None` or an array of strings
    raises `TypeError`.

    Args:
        reader: A row, batch or n-gram reader: an iterable with `stop()` and `join()`.
        batch_size: The number of rows in a batch.
        collate_fn: Makes a batch from a list of row dicts. With the default, a batch reader's
            data stays in columns, which is much faster.
        shuffling_queue_capacity: How many rows to hold and shuffle; 0 keeps the reader's order.
        seed: Seeds the shuffling queue, together with the epoch.

    Examples:
        >>> from collections import namedtuple
        >>> Row = namedtuple("Row", "id name")
        >>> class Reader(list):
        ...     def stop(self): pass
        ...     def join(self): pass
        >>> with DataLoader(Reader([Row(1, "a"), Row(2, "b"), Row(3, "c")]), 2) as loader:
        ...     list(loader)
        [{'id': tensor([1, 2]), 'name': ['a', 'b']}, {'id': tensor([3]), 'name': ['c']}]
    """

    def __init__(
        self,
        reader: LiveReader,
        batch_size: int = 1,
        collate_fn: Callable[[list[Any]], Any] = decimal_friendly_collate,
        shuffling_queue_capacity: int = 0,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(reader, batch_size, shuffling_queue_capacity, seed)
        self.collate_fn = collate_fn

    def _batch_rows(self, rows: list[Any]) -> Any:
        return self.collate_fn(rows)

    def _batch_columns(self, block: Block) -> Iterable[Any]:
        if self.collate_fn is decimal_friendly_collate:
            return super()._batch_columns(block)
        rows = [dict(zip(block, row, strict=True)) for row in zip(*block.values(), strict=True)]
        return _map_batches(self.collate_fn, rows, self.batch_size)


class BatchedDataLoader(_ReaderLoader):
    """Batches from a live Petastorm reader; replaces `petastorm.pytorch.BatchedDataLoader`.

    Passes, promotions and errors are those of `DataLoader`.

    Args:
        reader: A row, batch or n-gram reader: an iterable with `stop()` and `join()`.
        batch_size: The number of rows in a batch.
        transform_fn: Converts each numeric column of a batch, a NumPy array. By default it
            becomes a tensor.
        shuffling_queue_capacity: How many rows to hold and shuffle; 0 keeps the reader's order.
        seed: Seeds the shuffling queue, together with the epoch.
    """

    def __init__(
        self,
        reader: LiveReader,
        batch_size: int = 1,
        transform_fn: Callable[[NDArray[Any]], Any] | None = None,
        shuffling_queue_capacity: int = 0,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(reader, batch_size, shuffling_queue_capacity, seed)
        self.transform_fn = transform_fn

    def _batch_rows(self, rows: list[Any]) -> Any:
        return collate(rows, self.transform_fn or torch.from_numpy)

    def _split(self, column: NDArray[Any]) -> Iterable[Any]:
        if self.transform_fn is None or column.dtype == object:
            return super()._split(column)
        return _map_batches(self.transform_fn, column, self.batch_size)


def _iterate_row_chunks(items: Iterator[Any], size: int) -> Iterator[Block]:
    """Yield rows as one column of dicts, so that row and batch readers share the shuffle."""
    while rows := [promote_row(item) for item in islice(items, size)]:
        yield {"rows": np.fromiter(rows, object, len(rows))}


def _iterate_column_chunks(items: Iterator[Any]) -> Iterator[Block]:
    layouts = None
    for item in items:
        chunk = {name: promote_column(column, name) for name, column in item._asdict().items()}
        lengths = {name: len(column) for name, column in chunk.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the reader gave columns of different lengths: {lengths}")
        if not any(lengths.values()):
            continue
        layouts = layouts or {
            name: (column.dtype, column.shape[1:]) for name, column in chunk.items()
        }
        for name, (dtype, shape) in layouts.items():
            if chunk[name].dtype != dtype or chunk[name].shape[1:] != shape:
                raise TypeError(
                    f"field {name!r} changed from {dtype} {shape} to {chunk[name].dtype} "
                    f"{chunk[name].shape[1:]} between row groups, as when Petastorm turns integers "
                    "with nulls into floats; fix its type in a TransformSpec, or use ParquetLoader"
                )
        yield chunk


def _regroup_chunks(
    chunks: Iterator[Block], batch_size: int, capacity: int, rng: np.random.Generator
) -> Iterator[Block]:
    """Regroup rows into blocks that own their memory. Only the last has a partial batch."""
    buffered: list[Block] = []
    row_count = 0
    for chunk in chain(chunks, [None]):
        if chunk is not None:
            buffered.append(chunk)
            row_count += len(next(iter(chunk.values())))
            if row_count < capacity + batch_size:
                continue
        if not row_count:
            return
        # Emitting a quarter of the queue at once bounds how often a row is copied.
        output_row_count = (
            row_count
            if chunk is None
            else (row_count - capacity * 3 // 4) // batch_size * batch_size
        )
        order = Selection(rng.permutation(row_count), row_count) if capacity else None
        pool = {name: _join([part[name] for part in buffered], order) for name in buffered[0]}
        step = batch_size * _BATCHES_PER_BLOCK
        for start in range(0, output_row_count, step):
            yield slice_rows(pool, start, min(start + step, output_row_count))
        buffered, row_count = (
            [slice_rows(pool, output_row_count, row_count)],
            row_count - output_row_count,
        )


def _join(parts: list[NDArray[Any]], order: Selection | None) -> Any:
    if parts[0].dtype != object:
        return gather_rows(parts, order)
    joined = np.concatenate(parts)
    return joined[order.indices] if order else joined


def _map_batches(function: Callable[[Any], Any], rows: Any, size: int) -> Iterator[Any]:
    # With `map`, a StopIteration from `function` would silently end the iteration.
    return (function(rows[start : start + size]) for start in range(0, len(rows), size))
