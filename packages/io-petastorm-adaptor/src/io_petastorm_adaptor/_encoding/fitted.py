"""The interfaces of a fitted encoding and of its fitter, and their binding to a column."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import pyarrow as pa
import torch
from numpy.typing import NDArray

from .._columns.base import Encoding
from .dictionaries import DictionaryCache
from .values import ValueKind, get_value_kind


class FittedEncoding(ABC):
    """An immutable mapping from values to numbers, which several columns may share.

    Attributes:
        settings: The `Vocabulary`, `Hashed`, `Standardized` or `Bucketized` that it came from.
        dtype: The type of the numbers.
        size: The number of distinct ids, or None if the numbers are not ids.
        is_categorical: Whether every digit of a value matters to its id.
    """

    dtype = torch.int64
    size: int | None = None
    is_categorical = False

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def encode(self, values: pa.Array) -> NDArray[Any]:
        """Return a number for each of `values`, which is not a dictionary array."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """A short string that determines the mapping. It is stored in states."""

    def extends(self, identity: str) -> bool:
        """Return whether this mapping keeps every id and score of the one with `identity`."""
        return identity == self.identity

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the fitted parameters, as the JSON data that `settings._restore` takes."""


class Fitter(Protocol):
    """Accumulates values. The result depends neither on their order nor on their batching."""

    def add(self, values: pa.Array) -> None: ...

    def finish(self) -> FittedEncoding | None:
        """Return the result, or None if all values must be added once more."""


class ColumnEncoding(Encoding):
    """A fitted encoding, with what `fit` observed about the column that it applies to.

    Attributes:
        value_kind: For `Hashed`, whether the fitted column held text or numbers, if that is known.
            Equal-looking values of the other kind have other hashes, and so are refused.
    """

    def __init__(
        self,
        fitted: FittedEncoding,
        list_shape: tuple[int | None, ...] = (),
        value_kind: ValueKind | None = None,
        *,
        is_fitted: bool = True,
        cache_count: int = 1,
    ) -> None:
        self.fitted, self.list_shape, self.value_kind = fitted, list_shape, value_kind
        self.dtype, self.size = fitted.dtype, fitted.size
        self.is_fitted = is_fitted
        self._encode = DictionaryCache(fitted.encode, cache_count)

    def copy(self, cache_count: int) -> "ColumnEncoding":
        """Return an equal encoding with its own `DictionaryCache`, which is freed with it."""
        return ColumnEncoding(
            self.fitted,
            self.list_shape,
            self.value_kind,
            is_fitted=self.is_fitted,
            cache_count=cache_count,
        )

    def __call__(self, values: pa.Array) -> NDArray[Any]:
        if self.value_kind is not None and differs_in_kind(values, self.value_kind):
            raise ValueError(
                f"its type is {values.type}, but the encoder was fitted on {self.value_kind}, "
                "which hash to other ids; convert the column, or fit the encoder again"
            )
        return self._encode(values)

    @property
    def identity(self) -> str:
        return self.fitted.identity

    def extends(self, identity: str) -> bool:
        return self.fitted.extends(identity)


def differs_in_kind(values: pa.Array, expected: ValueKind) -> bool:
    """Return whether `values` holds text where numbers are `expected`, or the reverse.

    An array of only nulls matches either kind, since pandas types it as floats. An empty array is
    judged by its type, which is how a loader checks a column before reading it.
    """
    if get_value_kind(values.type) in (expected, None):
        return False
    return len(values) == 0 or values.is_null(nan_is_null=True).false_count > 0


@contextmanager
def name_column_in_errors(name: str) -> Iterator[None]:
    """Prefix the message of a `ValueError` from the block with the column's `name`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"column {name!r}: {error}") from None
