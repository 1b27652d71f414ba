"""`ParquetLoader`: validates its options and implements the loader protocol."""

import copy
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from typing import Any, Literal

import numpy as np
from torch.utils.data import get_worker_info

from ._columns.options import ColumnOptions, Columns, TimeUnit
from ._dataset.dataset import Dataset
from ._dataset.filters.parsing import Filters
from ._dataset.filters.splits import Split, parse_split
from ._dataset.versions.version_resolver import VersionResolver
from ._encoding.compatibility import require_extended_encodings
from ._encoding.encoder import Encoder, copy_encodings
from ._encoding.preprocessor import Preprocessor, create_preprocessor
from ._execution.blocks import Batch
from ._execution.caching.disk_cache import parse_disk_cache_options
from ._execution.epoch_executor import EpochExecutor
from ._execution.loader_plan import LoaderPlan
from ._order.groups import SlidingWindow
from ._order.planner import OrderOptions
from ._order.rank_assignment import RankAssignment, Shard, get_job_shard
from ._order.sampling import Downsampler
from ._order.sizing import Sizing
from ._order.state import EpochPosition, LoaderState, reshard_position
from ._sources.opening import SourceLike, open_source
from ._transforms.batch_function import BatchFunction
from ._transforms.image_transform import ImageTransform
from ._utils.checks import check_callable, validate_integer
from ._utils.limits import MAX_CELL_BYTES
from ._utils.pinning import PinningLoader, pin_batch, validate_pin_memory
from ._utils.threads import get_default_thread_count
from ._utils.trainers import ResumableLoader

SHUFFLE_BYTES = 64 << 20
_TRIAL_ROW_COUNT = 16
_DEFERRAL_NOTE = (
    "The loader raises this error on first use, unless it is given the state of a run that began "
    "before this data was added"
)


class ParquetLoader(PinningLoader, ResumableLoader):
    """Loads batches of tensors from Parquet files, tables or a Petastorm dataset.

    A batch is a dict, and each entry has the same type and layout in every batch. Threads decode
    ahead, so the loader needs no `DataLoader` around it. Each pass yields every row once, in an
    order that depends only on the data, the settings, the seed and the epoch.

    Args:
        source: A file, directory, glob or URL, or a list of them; a Delta or Iceberg table; or an
            Arrow, pandas or Polars table in memory.
        batch_size: The number of rows in a batch.
        columns: A list of column names, or a mapping from a batch's key to a column or to a list
            of columns that become one `[rows, n]` tensor. By default, all columns.
        shuffle: Whether each epoch has a new random order.
        seed: Seeds the order and the generators of `map_cells` and `map_batches`.
        drop_last: Whether to yield only full batches.
        filters: A pyarrow expression, a list of `(column, operator, value)` that must all hold,
            or a list of such lists of which one must hold.
        split: A `HashSplit`, which keeps the rows whose key hashes into a range; the name of a
            split in a Hugging Face dataset's directory; or a pair of a name and a `HashSplit`.
        fill_nulls: Maps a column or key to the value that replaces its nulls.
        dtypes: Maps a column or key to a tensor type, or to `object` for Python values.
        ragged: List columns to load as `Ragged` even if their first rows have equal lengths.
        pad: Maps a list column to its padding value. Adds the entry `NAME_lengths`.
        time_unit: The unit of the int64 values that timestamps, times and durations become.
        encode: A fitted `Encoder`, which converts its columns to ids and standard scores.
        images: The columns to decode as RGB images, or a mapping from columns to `ImageTransform`s.
            A column may hold bytes, paths, Hugging Face image structs, or lists of those.
        max_skipped_rows: The number of undecodable rows that each rank may leave out of its
            batches in a pass. `skipped_rows` lists them.
        map_cells: Maps a column to `function(value, rng)`, which runs in the loader's threads.
            The NumPy generator depends only on the seed, the epoch and the row.
        map_rows: `function(row, rng)`, which gets a dict of one row's values after `map_cells`, and
            returns a dict with any keys. `dtypes`, `pad` and `ragged` then apply to those keys.
        map_batches: `function(batch, rng)`, which runs in the loader's threads and returns the
            batch to deliver. The generator depends on the seed, the epoch and the batch's offset
            in the order.
        map_batches_concurrency: The number of `map_batches` calls that may overlap. With 1, calls
            are serialized among all such loaders in the process, so they can share a tokenizer.
        transform: A function that is applied last to each batch, in the caller's thread.
        group_by: A column whose equal values are stored together. Each group is then one row of a
            batch: that column has one value per group, and other entries are `Ragged` or padded.
        sliding_window: A `SlidingWindow`, which makes each row of a batch a window of consecutive
            rows of one group.
        row_sampler: A `Downsampler`, which draws a new sample of the rows in each epoch.
        shard: `(rank, world_size)`, None for all rows, or "auto" to follow the process group,
            else the environment variables `RANK` and `WORLD_SIZE`.
        shuffle_bytes: The approximate size of the decoded data that is shuffled together. By
            default it is 64 MiB, and data with large rows is mixed in up to 1.5 GiB.
        cache: Whether to keep all decoded columns in memory for later epochs.
        cache_directory: A local directory in which to cache those columns instead, with images as
            pixels while they fit. Ranks and later runs share it.
        max_cache_bytes: The limit on the cache in `cache_directory`. By default, half of the
            disk's free space. Row groups that do not fit are read from `source`.
        pin_memory: Whether tensors are delivered in pinned memory, if there is an accelerator.
            With None, `request_pinned_memory` turns it on, which core-runner calls.
        num_threads: The number of decoding threads. By default, the cores available to this rank,
            and at least 2.
        filesystem: A pyarrow or fsspec file system. By default, it is derived from `source`.
        max_cell_bytes: The largest decoded size that an array or image may declare.

    Examples:
        >>> import tempfile, pyarrow as pa, pyarrow.parquet as pq
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     table = pa.table({"a": [1, 2, 3], "b": [4, 5, 6]})
        ...     pq.write_table(table, f"{directory}/0.parquet")
        ...     loader = ParquetLoader(directory, 2, columns={"x": ["a", "b"]})
        ...     [batch["x"].tolist() for batch in loader]
        [[[1, 4], [2, 5]], [[3, 6]]]
    """

    def __init__(
        self,
        source: SourceLike,
        batch_size: int = 1,
        *,
        columns: Columns | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        filters: Filters | None = None,
        split: Split | None = None,
        fill_nulls: Mapping[str, Any] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        ragged: Sequence[str] = (),
        pad: Mapping[str, float] | None = None,
        time_unit: TimeUnit = "us",
        encode: Encoder | None = None,
        images: Sequence[str] | Mapping[str, ImageTransform] = (),
        max_skipped_rows: int = 0,
        map_cells: Mapping[str, Callable[[Any, np.random.Generator], Any]] | None = None,
        map_rows: Callable[..., Mapping[Any, Any]] | None = None,
        map_batches: Callable[..., Any] | None = None,
        map_batches_concurrency: int = 1,
        transform: Callable[[Any], Any] | None = None,
        group_by: str | None = None,
        sliding_window: SlidingWindow | None = None,
        row_sampler: Downsampler | None = None,
        shard: Literal["auto"] | tuple[int, int] | None = "auto",
        shuffle_bytes: int | None = None,
        cache: bool = False,
        cache_directory: str | os.PathLike[str] | None = None,
        max_cache_bytes: int | None = None,
        pin_memory: bool | None = None,
        num_threads: int | None = None,
        filesystem: Any = None,
        max_cell_bytes: int = MAX_CELL_BYTES,
    ) -> None:
        self._batch_size = validate_integer("batch_size", batch_size, 1)
        self._drop_last = bool(drop_last)
        self._thread_count = (
            None if num_threads is None else validate_integer("num_threads", num_threads, 1)
        )
        self._shard = shard if shard in ("auto", None) else _validate_shard(shard)
        self._order_options = OrderOptions(
            bool(shuffle),
            validate_integer("seed", seed, -(2**63)),
            SHUFFLE_BYTES
            if shuffle_bytes is None
            else validate_integer("shuffle_bytes", shuffle_bytes, 1),
            group_by,
            sliding_window,
            row_sampler,
            may_interleave=shuffle_bytes is None,
        )
        self._order_options.check_item_options()
        for name, function in [("map_batches", map_batches), ("transform", transform)]:
            if function is not None:
                check_callable(name, function)
        concurrency = validate_integer("map_batches_concurrency", map_batches_concurrency, 1)
        self._batch_function = None
        if map_batches is not None:
            self._batch_function = BatchFunction(map_batches, self._batch_size, concurrency)
        elif concurrency > 1:
            raise ValueError(
                f"map_batches_concurrency={concurrency} has no effect without map_batches; drop it"
            )
        self.pin_memory = validate_pin_memory(pin_memory)
        self._transform = transform
        self._cache = parse_disk_cache_options(cache_directory, max_cache_bytes) or bool(cache)
        split_name, hash_split = parse_split(split)
        self._column_options = ColumnOptions(
            columns,
            fill_nulls,
            dtypes,
            ragged,
            pad,
            time_unit,
            images,
            map_cells,
            max_cell_bytes,
            copy_encodings(encode),
            row_sampler=row_sampler,
            map_rows=map_rows,
            max_skipped_rows=max_skipped_rows,
        )
        if group_by is not None and (map_rows or max_skipped_rows):
            raise ValueError(
                "map_rows and max_skipped_rows cannot be combined with group_by; use map_cells or "
                "map_batches, and exclude undecodable rows with filters"
            )

        self._resolver = VersionResolver(
            open_source(source, filesystem, split_name),
            self._column_options.get_requested_columns(),
            filters,
            hash_split,
            time_unit,
        )
        self._plan_or_error = self._plan_latest_data()
        self._deferred_error = (
            self._plan_or_error if isinstance(self._plan_or_error, Exception) else None
        )
        self._position = EpochPosition(epoch=0)
        self._executors: weakref.WeakSet[EpochExecutor] = weakref.WeakSet()
        self._process_id = os.getpid()

    @property
    def batch_size(self) -> int:
        """The number of rows in a full batch."""
        return self._batch_size

    @property
    def num_rows(self) -> int:
        """The number of rows, groups or windows in an epoch, on all ranks together."""
        return self._plan.item_count

    @property
    def shard(self) -> Shard | None:
        """`(rank, world_size)` if the loader yields only this rank's rows, else None."""
        return get_job_shard() if isinstance(self._shard, str) else self._shard

    @property
    def class_names(self) -> dict[str, list[str]]:
        """The names of each Hugging Face `ClassLabel` feature, by column and by key in a batch.

        Raises:
            ValueError: If two files give different names for a column.
        """
        return self._plan.schema.class_names

    @property
    def skipped_rows(self) -> list[tuple[str, int]]:
        """The file and row index of each row that this rank left out of its latest pass."""
        return list(self._position.skipped_rows)

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in a whole pass."""
        if isinstance(
            self._plan_or_error, Exception
        ):  # Trainers call `len` before loading a state.
            raise TypeError(f"the loader has no length yet. {self._plan_or_error}")
        batch_runs = self._assign_epoch().plan_batches(self._batch_size, self._drop_last)
        return sum(batch_count for _, batch_count in batch_runs)

    def set_epoch(self, epoch: int) -> None:
        """Select the order of the next pass. A state of this `epoch` that was just loaded stays."""
        epoch = validate_integer("epoch", epoch, 0)
        if self._position.is_started or self._position.epoch != epoch:
            self._position = EpochPosition(epoch)

    def fingerprint(self) -> dict[str, dict[str, Any]]:
        """Return plain values that identify the rows and their order. All ranks' must be equal."""
        plan = self._plan
        order = plan.order_identity if self._order_options.shuffle else {"shuffle": False}
        rows = {key: value for key, value in plan.rows_identity.items() if key != "filters"}
        if plan.items_identity:
            rows["items"] = plan.items_identity.digest
        return {"rows": rows, "order": dict(order)}

    def state_dict(self) -> dict[str, Any]:
        """Return plain data that identifies the next batch that has not been delivered."""
        plan, shard = self._plan_or_error, self.shard or (0, 1)
        if isinstance(plan, Exception):
            return LoaderState.create_without_data(shard, self._position.epoch).to_dict()
        position = self._position.get_resume_position(self._batch_size, self._drop_last)
        return LoaderState(
            fingerprint=plan.state_fingerprint,
            shard=position.assignment.shard if position.assignment else shard,
            position=position,
            version=plan.dataset.version,
            sizing=plan.planner.sizing,
            entries=plan.schema.get_description(),
            checksums=plan.checksums.get_checksums(),
            items=plan.items_identity,
        ).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`, which any rank may have saved at that step.

        Raises:
            ValueError: If the rows, their order, the columns or the number of ranks differ. The
                loader is then unchanged.
        """
        saved = LoaderState.from_dict(state)
        plan = self._plan_saved_data([saved])
        self._position = saved.derive_position(self.shard)
        self._plan_or_error = plan

    def load_sharded_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass yield this rank's part of the rows that remain in `states`.

        Args:
            states: The `state_dict` of every former rank, saved at the same step.

        Raises:
            ValueError: If the rows, their order or the columns differ, or a state is missing.
        """
        if isinstance(states, Mapping):
            raise TypeError("load_sharded_state takes a list of states; load_state_dict takes one")
        saved = [LoaderState.from_dict(state) for state in states]
        position = reshard_position(saved, self.shard)
        self._plan_or_error, self._position = self._plan_saved_data(saved), position

    def create_preprocessor(self) -> Preprocessor:
        """Return a `Preprocessor`, which converts raw rows to this loader's batches for serving.

        Raises:
            ValueError: If a batch depends on a Python function, on `group_by` or on decoded cells.
        """
        functions = {
            "map_cells": self._column_options.map_cells or None,
            "map_rows": self._column_options.map_rows,
            "map_batches": self._batch_function,
            "transform": self._transform,
        }
        if names := [name for name, function in functions.items() if function is not None]:
            raise ValueError(
                f"a Preprocessor cannot save a Python function, but the loader has {names}; create "
                "it from a loader without them, and call the functions yourself"
            )
        if self._order_options.group_by is not None:
            raise ValueError(
                "a Preprocessor converts single rows, but the loader has group_by; create it from "
                "a loader without that, and pass it the rows of one group"
            )
        return create_preprocessor(self._plan.dataset, self._plan.schema, self._column_options)

    def check_encodings(self, states: Sequence[Any]) -> None:
        """Verify that a model that was trained with `states` can continue on this loader.

        core-runner calls this for `warm_start`. The loader is not modified.

        Args:
            states: The `state_dict` of each loader of the earlier run. They may be nested in the
                states of wrappers, and those of other loader classes are ignored.

        Raises:
            ValueError: If a column's encoding differs, except by `Encoder.update_vocabularies`.
        """
        description = self._plan.schema.get_description()
        require_extended_encodings(description, self._column_options.encodings, states)

    def close(self) -> None:
        """Stop all open passes and release threads, files and the cache. A new pass may follow."""
        for executor in list(self._executors):
            executor.close()
        if isinstance(self._plan_or_error, LoaderPlan):
            self._plan_or_error.clear_caches()

    def __enter__(self) -> "ParquetLoader":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_executors"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _executors=weakref.WeakSet())

    @property
    def _plan(self) -> LoaderPlan:
        if isinstance(self._plan_or_error, Exception):
            raise copy.copy(self._plan_or_error)
        return self._plan_or_error

    def _create_plan(self, dataset: Dataset, sizing: Sizing | None = None) -> LoaderPlan:
        plan = LoaderPlan(dataset, self._column_options, self._order_options, self._cache, sizing)
        if self._batch_function is not None and plan.item_count:
            sample = plan.read_sample_batch(min(self._batch_size, _TRIAL_ROW_COUNT))
            self._batch_function.check_determinism(sample)
        return plan

    def _plan_latest_data(self) -> LoaderPlan | Exception:
        """Return the plan for the current data, or a data error that a state may still avoid."""
        try:
            return self._create_plan(self._resolver.open_latest())
        except (ValueError, OSError) as error:
            if not self._resolver.should_defer(error, self._create_plan):
                raise
            warnings.warn(f"{error}\n{_DEFERRAL_NOTE}", stacklevel=3)
            # A subclass may not survive `copy` and `pickle`.
            is_missing = isinstance(error, FileNotFoundError)
            os_error_class = FileNotFoundError if is_missing else OSError
            return (os_error_class if isinstance(error, OSError) else ValueError)(str(error))

    def _plan_saved_data(self, states: Sequence[LoaderState]) -> LoaderPlan | Exception:
        """Return the plan with the files and the order that the run of `states` began with."""
        saved = states[0]
        if not saved.has_data:  # A wrapper loads such a state to undo a resume on older files.
            return self._deferred_error or self._plan_or_error
        plan = self._plan_or_error if isinstance(self._plan_or_error, LoaderPlan) else None
        current_dataset = plan.dataset if plan else None
        dataset = self._resolver.open_saved(saved.version, saved.fingerprint, current_dataset)
        sizing = saved.sizing if self._order_options.shuffle else None
        if not plan or dataset is not current_dataset or sizing not in (None, plan.planner.sizing):
            plan = self._create_plan(dataset, sizing)
        for state in states:
            upgraded = state._replace(fingerprint=dataset.upgrade_fingerprint(state.fingerprint))
            upgraded.check_fingerprint(plan.state_fingerprint)
            state.check_items(plan.items_identity)
        if differences := plan.schema.find_differences(saved.entries or {}):
            raise ValueError(f"the state is for other columns ({'; '.join(differences)})")
        plan.checksums.verify(saved.checksums or {})
        return plan

    def _assign_epoch(self) -> RankAssignment:
        return RankAssignment.from_ranges([(0, self.num_rows)], self.shard)

    def _open_pass(self) -> Iterator[Any]:
        if get_worker_info() is not None and os.getpid() != self._process_id:
            raise RuntimeError(
                "each DataLoader worker would repeat this ParquetLoader's rows, and its epoch and "
                "state would be lost with the worker. Loop over the loader itself, or pass "
                "num_workers=0: it decodes in its own threads, and runs map_cells there."
            )
        if isinstance(self._plan_or_error, Exception):
            return _raise_on_next(self._plan_or_error)  # Lightning loads a state after `iter`.
        if self._position.is_started:
            self._position = EpochPosition(self._position.epoch + 1)
        position = self._position
        if position.assignment is None:
            position.assignment, position.skipped_rows = self._assign_epoch(), []
        position.is_started = True
        thread_count = self._thread_count or get_default_thread_count()
        pin_memory = self._should_pin_memory()
        executor = EpochExecutor(
            self._plan, position, thread_count, self._batch_function, pin_memory=pin_memory
        )
        self._executors.add(executor)
        return self._deliver_batches(executor, position, position.assignment)

    def _deliver_batches(
        self, executor: EpochExecutor, position: EpochPosition, assignment: RankAssignment
    ) -> Iterator[Any]:
        batch_runs = assignment.plan_batches(self._batch_size, self._drop_last)
        transform, checksums = self._transform, self._plan.checksums
        if transform is not None and executor.pin_memory:
            transform = partial(_transform_and_pin, transform)
        with closing(executor), closing(checksums):
            executor.check_open()
            try:
                for block in executor.iter_blocks(assignment.ranges, batch_runs):
                    checksums.start_prefetch()  # Any earlier, it would delay the first batch.
                    for batch in block:
                        delivered = batch if transform is None else transform(batch)
                        position.batch_count += 1
                        yield delivered
                        if executor.closed:
                            executor.check_open()
            except CancelledError as error:
                executor.check_open()
                raise RuntimeError(
                    "Python shut down the loader's threads because the main thread has ended; "
                    "make the main thread join the thread that iterates over the loader"
                ) from error
        position.is_finished = True


def _transform_and_pin(transform: Callable[[Any], Any], batch: Batch) -> Any:
    return pin_batch(transform(dict(batch)), source=batch)


def _raise_on_next(error: Exception) -> Iterator[Any]:
    yield from ()
    raise copy.copy(error)


def _validate_shard(shard: Any) -> Shard:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be 'auto', None or (rank, world_size), not {shard!r}")
    rank = validate_integer("shard's rank", shard[0], 0)
    world_size = validate_integer("world_size", shard[1], 1)
    if rank >= world_size:
        raise ValueError(f"shard's rank must be below the world size, got shard={shard!r}")
    return rank, world_size
