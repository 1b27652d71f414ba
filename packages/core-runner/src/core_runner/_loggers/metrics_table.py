"""Appends to a CSV file of metrics, and restores it to the rows that a checkpoint had seen.

Between two runs, a spreadsheet or an editor may save the file again with a byte order mark, other
quoting, other line endings or rounded values. The rows are therefore identified by their parsed
content, not by a byte offset.
"""

import csv
import hashlib
import io
import itertools
import logging
import math
import os
import uuid
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

HEADER = ["epoch", "step", "loader", "metric", "value"]
_VALUE_TOLERANCE = 1e-5  # Spreadsheets save at least six significant digits of a large value.
_logger = logging.getLogger("core_runner")


class Row(NamedTuple):
    epoch: int
    step: int
    loader: str
    metric: str
    value: float


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Identifies a sequence of rows: the first four columns exactly, and values up to rounding."""

    row_count: int = 0
    key_checksum: int = 0
    value_sum: float = 0.0

    def extend(self, rows: Sequence[Row]) -> "Fingerprint":
        key_checksum, value_sum = self.key_checksum, self.value_sum
        for epoch, step, loader, metric, value in rows:
            key_checksum = zlib.crc32(f"{epoch},{step},{loader},{metric}\n".encode(), key_checksum)
            value_sum += abs(value) if math.isfinite(value) else 0
        return Fingerprint(self.row_count + len(rows), key_checksum, value_sum)

    def matches(self, rows: Sequence[Row]) -> bool:
        other = Fingerprint().extend(rows)
        has_same_keys = (other.row_count, other.key_checksum) == (self.row_count, self.key_checksum)
        return has_same_keys and math.isclose(
            other.value_sum, self.value_sum, rel_tol=_VALUE_TOLERANCE
        )


class MetricsTable:
    """One run's rows in the file at `path`. Any other content is backed up before it is removed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fingerprint = Fingerprint()
        self._expected_size: int | None = None  # In bytes, after this object's last write.

    def has_foreign_header(self) -> bool:
        """Return whether the file exists and holds something other than a table of metrics."""
        if not self._path.exists():
            return False
        with self._path.open("rb") as file:
            first_line = file.readline(1024)
        return bool(first_line) and _parse(first_line)[0] is None

    def append(self, rows: Sequence[Row]) -> None:
        if not self._path.exists() or self._path.stat().st_size != self._expected_size:
            self._restore()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(_serialize(rows if file.tell() else [HEADER, *rows]))
            self._expected_size = file.tell()
        self._fingerprint = self._fingerprint.extend(rows)

    def state_dict(self) -> dict[str, Any]:
        if self._fingerprint.row_count and self._path.exists():
            with self._path.open("ab") as file:
                os.fsync(file.fileno())
        return {
            "row_count": self._fingerprint.row_count,
            "key_checksum": self._fingerprint.key_checksum,
            "value_sum": self._fingerprint.value_sum,
            # An earlier run's file is backed up only by this run's first write.
            "has_earlier_content": self._expected_size is None and self._path.exists(),
        }

    def load_state_dict(
        self, state: dict[str, Any], *, may_drop_rows: bool, is_exclusive: bool
    ) -> None:
        """Reduce the file to the rows that `state` identifies.

        Args:
            state: A result of `state_dict`.
            may_drop_rows: Whether this run's later rows may be removed without a backup.
            is_exclusive: Whether no other run writes to the file. If `state` has no rows, nothing
                else shows which run wrote the later ones.
        """
        if "size" in state:  # Releases up to 0.2 stored only the file's size.
            rows = _parse(self._path.read_bytes())[0] if self._path.exists() else None
            self._fingerprint = Fingerprint().extend(_select_by_size(rows or [], state["size"]))
            has_rows = state["size"] > 0
        else:
            self._fingerprint = Fingerprint(
                state["row_count"], state["key_checksum"], state["value_sum"]
            )
            has_rows = state["row_count"] > 0
        if has_rows:
            self._restore(may_drop_rows=may_drop_rows)
        elif may_drop_rows and is_exclusive and not state.get("has_earlier_content", True):
            self._restore(may_drop_rows=True)

    def _restore(self, *, may_drop_rows: bool = False) -> None:
        """Reduce the file to the rows of the fingerprint, or to none if it lacks them."""
        content = self._path.read_bytes() if self._path.exists() else b""
        rows, is_fully_parsed = _parse(content)
        kept_rows = (rows or [])[: self._fingerprint.row_count]
        if not self._fingerprint.matches(kept_rows):
            kept_rows, may_drop_rows = [], False
        # Rows that follow this run's rows are those that it logged after the checkpoint.
        loses_rows = len(kept_rows) < len(rows or []) and not may_drop_rows
        if content and (loses_rows or not is_fully_parsed):
            self._write_backup(content)
        restored = _serialize([HEADER, *kept_rows])
        if content.startswith(restored):
            os.truncate(self._path, len(restored))
        elif content:
            _write_atomically(self._path.resolve(), restored)
        self._fingerprint, self._expected_size = Fingerprint().extend(kept_rows), len(restored)

    def _write_backup(self, content: bytes) -> None:
        digest = hashlib.sha256(content).hexdigest()[:12]
        backup = self._path.with_name(f"{self._path.stem}.{digest}{self._path.suffix}")
        if not backup.exists():
            _write_atomically(backup, content)
        _logger.warning(
            "%s held content that this run does not continue or cannot parse; it is kept as %s",
            self._path.name,
            backup.name,
        )


def _serialize(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _parse(content: bytes) -> tuple[list[Row] | None, bool]:
    """Return the rows up to the first invalid one, and whether all were valid.

    The rows are None if the header is not `HEADER`.
    """
    text = io.StringIO(content.decode("utf-8-sig", "replace"), newline="")
    records = filter(any, csv.reader(text))  # Spreadsheets save empty rows as ",,,,".
    rows: list[Row] | None = None
    try:
        if next(records, None) != HEADER:
            return None, False
        rows = []
        for epoch, step, loader, metric, value in records:
            rows.append(Row(int(epoch), int(step), loader, metric, float(value)))
    except (csv.Error, ValueError):
        return rows, False
    return rows, True


def _select_by_size(rows: list[Row], size: int) -> list[Row]:
    """Return the leading rows that take exactly `size` bytes with the header, or none."""
    sizes = itertools.accumulate(len(_serialize([row])) for row in [HEADER, *rows])
    return next((rows[:count] for count, total in enumerate(sizes) if total == size), [])


def _write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
