"""`Hashed`: ids from a hash, which need no list of the values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._columns.arrays import get_null_mask
from .._utils.checks import validate_integer
from .fitted import FittedEncoding
from .values import hash_keys, to_categories, to_keys


@dataclass(frozen=True)
class Hashed:
    """Encodes values as int64 ids in `[0, size)`, alike in every process and release. Null is 0.

    It needs no fitting, and unseen values get ids too, but several values may share an id.

    Attributes:
        size: The number of ids.
    """

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", validate_integer("size", self.size, 1))
        if self.size >= 2**63:
            raise ValueError(f"size must be below 2**63, as ids are int64, not {self.size}")

    def _to_dict(self) -> dict[str, Any]:
        return {"size": self.size}

    def _create_fitter(self) -> "HashEncoding":
        return HashEncoding(self)

    def _restore(self, parameters: dict[str, Any]) -> FittedEncoding:
        return HashEncoding(self)


class HashEncoding(FittedEncoding):
    """Has no parameters to fit, and so is its own fitter."""

    is_categorical = True

    def __init__(self, settings: Hashed) -> None:
        super().__init__(settings)
        self.size, self._modulus = settings.size, np.uint64(settings.size)

    def encode(self, values: pa.Array) -> NDArray[np.int64]:
        keys = to_keys(to_categories(values))
        ids = (hash_keys(keys) % self._modulus).view(np.int64)
        if keys.null_count:
            ids[get_null_mask(keys)] = 0
        return ids

    @property
    def identity(self) -> str:
        return f"Hashed({self.size})"

    def to_dict(self) -> dict[str, Any]:
        return {}

    def add(self, values: pa.Array) -> None:
        pass

    def finish(self) -> FittedEncoding:
        return self
