"""The memory limits of a pass. No order depends on them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryBudget:
    """Three limits that follow from `shuffle_bytes`, and the sizes that are derived from them.

    Attributes:
        shuffle_bytes: The loader's argument of that name.
        min_bytes: The lower bound of the limits. Enforcing a smaller one costs more time than the
            memory is worth.
        open_bytes: The size of the row groups that an interleaved order keeps open, or else 0.
    """

    shuffle_bytes: int
    min_bytes: int = 32 << 20
    open_bytes: int = 0

    @property
    def fetched_bytes(self) -> int:
        """The limit on remote bytes that are fetched ahead of decoding."""
        return max(self.min_bytes, 3 * self.shuffle_bytes)

    @property
    def decoding_bytes(self) -> int:
        """The limit on the pages that threads are decoding, and on the batches they build."""
        return 4 * self.max_read_bytes

    @property
    def decoded_bytes(self) -> int:
        """The limit on what the cursors of partly read row groups retain between windows."""
        return max(self.min_bytes // 16, 6 * self.shuffle_bytes, 2 * self.open_bytes)

    @property
    def max_read_bytes(self) -> int:
        """Row groups that decode to more than this are decoded incrementally."""
        return max(self.min_bytes, self.shuffle_bytes)

    @property
    def small_row_group_bytes(self) -> int:
        """A row group up to this size is decoded whole, even if only a slice is needed."""
        return self.shuffle_bytes // 2

    @property
    def max_streamed_page_bytes(self) -> int:
        """A stream retains a buffer as large as its largest page, which may not exceed this."""
        return self.min_bytes // 2

    @property
    def max_streamed_dictionary_bytes(self) -> int:
        """A stream holds several copies of a text dictionary, which may not exceed this."""
        return self.min_bytes // 4
