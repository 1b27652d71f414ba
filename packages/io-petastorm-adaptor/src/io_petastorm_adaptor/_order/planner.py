"""Collects the inputs of a loader's order: its options, its row groups and their sizes."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .._utils.hashing import compute_digest
from .groups import SlidingWindow
from .interleaving import INTERLEAVING_FORMAT, InterleavedOrder, plan_interleaving
from .plan import RowOrder, ShuffledOrder, StoredOrder
from .sampling import Downsampler
from .sizing import (
    SLICE_BYTES,
    ChunkSizes,
    Sizing,
    compute_max_band_row_groups,
    estimate_reader_bytes,
    estimate_row_group_bytes,
)


class OrderOptions(NamedTuple):
    """The arguments of `ParquetLoader` that determine the order.

    `may_interleave` is whether `shuffle_bytes` has its default, which large rows may exceed.
    """

    shuffle: bool
    seed: int
    shuffle_bytes: int
    group_by: str | None = None
    sliding_window: SlidingWindow | None = None
    row_sampler: Downsampler | None = None
    may_interleave: bool = False

    def check_item_options(self) -> None:
        """Raise if `group_by`, `sliding_window` and `row_sampler` are invalid or conflict."""
        for name, expected_type, description in [
            ("group_by", str, "a column name"),
            ("sliding_window", SlidingWindow, "a SlidingWindow(length)"),
            ("row_sampler", Downsampler, "a Downsampler(column, rates)"),
        ]:
            if (value := getattr(self, name)) is not None and not isinstance(value, expected_type):
                raise TypeError(f"{name} must be {description} or None, got {value!r}")
        if self.group_by is None and self.sliding_window is not None:
            raise ValueError(
                "sliding_window needs group_by, the column that identifies a series; for a single "
                "series, add a constant column"
            )
        if self.group_by is not None and self.row_sampler is not None:
            raise ValueError(
                "row_sampler cannot be combined with group_by, since it would remove rows from "
                "groups; select groups with filters or split instead"
            )

    def describe_items(self) -> str:
        """Describe the options that determine the items of an epoch, for messages."""
        names = "group_by", "sliding_window", "row_sampler"
        options = [(name, getattr(self, name)) for name in names]
        return ", ".join(f"{name}={value!r:.200}" for name, value in options if value is not None)


class RowLayout(NamedTuple):
    """What a loader reads of each row.

    Attributes:
        requested_columns: The names in the `columns` argument, or None for all columns.
        read_columns: The top-level columns that are read.
        row_bytes: A lower bound on the size of a decoded row.
        leaf_count: The number of Parquet leaf columns in `read_columns`.
    """

    requested_columns: Collection[str] | None
    read_columns: Collection[str]
    row_bytes: int
    leaf_count: int


class RowGroups(Protocol):
    """The members of `Dataset` that the order depends on."""

    row_counts: NDArray[np.int64]

    def get_footer_row_bytes(self, columns: Collection[str] | None) -> NDArray[np.int64]: ...

    def get_chunk_sizes(
        self, columns: Collection[str], row_group_index: int
    ) -> list[ChunkSizes]: ...


class OrderPlanner:
    """Creates the order of each epoch.

    Args:
        sizing: The `Sizing` of a resumed state. By default, it is computed from `layout`.

    Attributes:
        row_group_bytes: Each row group's decoded size with `layout`, for memory limits. A resumed
            order uses the sizes that follow from its `sizing` instead.
        interleaving: None unless epochs of order format 3 use an `InterleavedOrder`.
    """

    def __init__(
        self,
        row_groups: RowGroups,
        layout: RowLayout,
        options: OrderOptions,
        sizing: Sizing | None = None,
    ) -> None:
        self._row_groups, self.options = row_groups, options
        columns = None if layout.requested_columns is None else sorted(layout.requested_columns)
        self.row_group_bytes = self._estimate_bytes(columns, layout.row_bytes)
        if sizing is None:
            band_limit = self._compute_band_limit(layout.read_columns) if options.shuffle else 1
            sizing = Sizing(columns, layout.row_bytes, layout.leaf_count, band_limit, SLICE_BYTES)
            self._planned_bytes = self.row_group_bytes
        else:
            self._planned_bytes = self._estimate_bytes(sizing.columns, sizing.row_bytes)
        self.sizing, self.interleaving = sizing, None
        if options.shuffle and options.may_interleave:
            self.interleaving = plan_interleaving(
                row_groups.row_counts, self._planned_bytes, options.shuffle_bytes
            )

    def create_order(
        self, order_format: int, window_bytes: int, max_unsliced_bytes: int
    ) -> RowOrder:
        """Return the order. The two sizes only divide a `StoredOrder` into units of work."""
        row_counts = self._row_groups.row_counts
        if self.interleaving and order_format >= INTERLEAVING_FORMAT:
            return InterleavedOrder(row_counts, self.interleaving, self.options.seed)
        if self.options.shuffle:
            return self._create_shuffled_order(order_format)
        return StoredOrder(row_counts, self.row_group_bytes, window_bytes, max_unsliced_bytes)

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return plain data that differs if the order of the same rows does."""
        shuffle, seed, shuffle_bytes = self.options[:3]
        inputs = self._planned_bytes[:0]
        if shuffle:
            inputs = self._create_shuffled_order(order_format=1).get_fingerprint_inputs()
        return {
            "shuffle": shuffle,
            "seed": seed,
            "shuffle_bytes": shuffle_bytes if shuffle else None,
            "window": compute_digest(inputs),
            "interleaved": self.interleaving is not None,
        }

    def _create_shuffled_order(self, order_format: int) -> ShuffledOrder:
        return ShuffledOrder(
            self._row_groups.row_counts,
            self._planned_bytes,
            self.sizing,
            self.options.seed,
            self.options.shuffle_bytes,
            order_format,
        )

    def _estimate_bytes(self, columns: list[str] | None, row_bytes: int) -> NDArray[np.int64]:
        footer_row_bytes = self._row_groups.get_footer_row_bytes(columns)
        return estimate_row_group_bytes(self._row_groups.row_counts, footer_row_bytes, row_bytes)

    def _compute_band_limit(self, columns: Collection[str]) -> int:
        """Return how many row groups like the largest one may be open at once."""
        sizes, shuffle_bytes = self.row_group_bytes, self.options.shuffle_bytes
        open_bytes = int(sizes.max(initial=1))
        if sizes.sum() > shuffle_bytes:
            chunks = self._row_groups.get_chunk_sizes(columns, int(sizes.argmax()))
            open_bytes = min(open_bytes, estimate_reader_bytes(chunks))
        return compute_max_band_row_groups(open_bytes, shuffle_bytes)
