"""Identify a table's rows from a small sample, so that a state for other data is rejected."""

import datetime
import math
import uuid
import zlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from .._utils.columns import ARRAY_TYPES, Index
from .._utils.containers import get_fields, is_container
from .._utils.nesting import describe_field, is_ragged

_SAMPLED_ROWS = 32
_SAMPLED_VALUES = 1 << 16
# Floats may have been preprocessed with other rounding on another machine. Integers need a tight
# tolerance, or the magnitude of ids and timestamps would hide a change in their order.
_FLOAT_TOLERANCE = 1e-4
_INTEGER_TOLERANCE = 1e-12


def get_sample_index(rows: int) -> Index:
    """Return the indices of the evenly spaced rows that a fingerprint samples."""
    return np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), dtype=np.int64)


class Fingerprint:
    """For each field, the norm of its sampled values and an order-dependent weighted sum.

    Attributes:
        checksums: One number per field for ranks to compare. It is a float for float fields.
    """

    def __init__(self) -> None:
        self.checksums: dict[str, float] = {}
        self._sums: dict[str, tuple[float, float]] = {}
        self._tolerances: dict[str, float] = {}

    def add(self, name: str, rows: Any) -> None:
        """Record the field `name`, given its sampled `rows`."""
        values = _to_numeric_sample(rows)
        is_float = values.is_floating_point()
        self._tolerances[name] = _FLOAT_TOLERANCE if is_float else _INTEGER_TOLERANCE
        values = values.double().nan_to_num(0, 0, 0)
        weights = torch.arange(len(values), dtype=torch.float64, device="cpu").square_().cos_()
        norm, weighted_sum = self._sums[name] = values.norm().item(), values.dot(weights).item()
        # Adding the norm keeps the sum away from 0, where a relative tolerance is too strict.
        checksum = abs(weighted_sum) + norm if is_float else zlib.crc32(values.numpy().tobytes())
        self.checksums[f"the checksum of {describe_field((name,) if name else ())}"] = checksum

    def to_dict(self) -> dict[str, list[float]]:
        """Serialize the norm and the weighted sum of each field."""
        return {name: list(sums) for name, sums in self._sums.items()}

    def describe_difference(self, saved: Mapping[str, Sequence[float]]) -> str | None:
        """Describe how `saved` differs, or return None. Only common fields are compared."""
        common = [name for name in self._sums if name in saved]
        if not common:
            return f"its fields are {list(saved)}, not {list(self._sums)}"
        for name in common:
            current = self._sums[name]
            if math.dist(current, saved[name]) > self._tolerances[name] * current[0]:
                return (
                    f"{describe_field((name,) if name else ())} held other values or another order"
                )
        return None


def _to_numeric_sample(rows: Any) -> torch.Tensor:
    """Reduce `rows` to a flat CPU tensor of real values, of bounded size."""
    if isinstance(rows, list):
        return torch.tensor(
            [zlib.crc32(_to_stable_text(row).encode()) for row in rows], device="cpu"
        )
    values: torch.Tensor = (rows.values if is_ragged(rows) else rows).detach().flatten()
    if values.is_meta:
        return torch.zeros(0, device="cpu")
    values = values[:: max(1, len(values) // _SAMPLED_VALUES)].cpu()
    return values.abs() if values.is_complex() else values


def _to_stable_text(item: Any) -> str:
    """Return text that identifies `item` in any run: no address, directory or rounding error."""
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, str | bytes | int):
        return ascii(item)
    if isinstance(item, float):
        return f"{item:.3g}"
    if isinstance(item, Decimal | datetime.date | uuid.UUID):
        return str(item)
    if isinstance(item, PurePath):
        return ascii(item.name)
    if isinstance(item, ARRAY_TYPES):
        return str(tuple(item.shape))
    return ",".join(map(_to_stable_text, get_fields(item).values())) if is_container(item) else ""
