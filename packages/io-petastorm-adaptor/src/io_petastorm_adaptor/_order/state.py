"""Serializes a loader's position, and checks that a saved position belongs to the same order.

All states have the same keys, and each value whose shape varies is wrapped in a tuple of one item:
`torch.distributed.checkpoint` loads only the keys of a fresh state, and a tuple as one value.
For the same reason, a field that released states lack is stored in the JSON text of "version".
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from .rank_assignment import RankAssignment, Shard
from .sizing import Sizing

FORMAT = 3
_REQUIRED_KEYS = {"format", "order", "epoch", "shard", "share"}
_FINGERPRINT_KEYS = (
    *("files", "rows", "filters", "file names", "file sizes", "footers", "row counts"),
    *("filtered rows", "shuffle", "seed", "shuffle_bytes", "window"),
)
# Released states lack these keys, which are compared only if a state has them.
_OPTIONAL_FINGERPRINT_KEYS = ("selected_counts", "interleaved")
# These values follow from others, so a message names them only if nothing else differs.
_DERIVED_FINGERPRINT_KEYS = ("window", *_OPTIONAL_FINGERPRINT_KEYS)
# For fingerprint values that are digests, which would mean nothing in a message.
_MISMATCH_MESSAGES = {
    "file names": "the files have other names",
    "file sizes": "the files have other sizes",
    "footers": "a file was rewritten, as its footer differs",
    "row counts": "the row groups have other row counts",
    "filtered rows": "the filters keep other rows",
    "selected_counts": "the filters keep other rows",
    "window": "the shuffle window holds other rows, as the columns differ in size",
    "interleaved": "only one has shuffle_bytes=None, which interleaves large rows",
}


@dataclass
class EpochPosition:
    """A rank's position in an epoch.

    Attributes:
        assignment: The rows that remained when this pass began, or None for all of the rank's rows.
        order_format: The format of the state that began the epoch, which keeps its order.
        skipped_rows: The file and row index of each undecodable row in this or the last pass.
        batch_count: The batches delivered since the pass began.
        is_started: Whether an iterator uses this position, so that the next needs a new one.
        is_finished: Whether that iterator has raised `StopIteration`.
    """

    epoch: int
    assignment: RankAssignment | None = None
    order_format: int = FORMAT
    skipped_rows: list[tuple[str, int]] = field(default_factory=list)
    batch_count: int = field(default=0, init=False)
    is_started: bool = field(default=False, init=False)
    is_finished: bool = field(default=False, init=False)

    def get_resume_position(self, batch_size: int, drop_last: bool) -> "EpochPosition":
        """Return the position of the next batch that has not been delivered."""
        if self.is_finished:
            return EpochPosition(self.epoch + 1, skipped_rows=self.skipped_rows)
        remaining = self.assignment and self.assignment.advance(
            self.batch_count, batch_size, drop_last
        )
        return EpochPosition(self.epoch, remaining, self.order_format, self.skipped_rows)


class ItemFingerprint(NamedTuple):
    """Identifies the items of an epoch if they are groups, sliding windows or sampled rows.

    Attributes:
        item_count: The number of items, which a state's ranges refer to.
        digest: Differs if the items do.
        description: The loader's options, for messages.
    """

    item_count: int
    digest: str
    description: str

    def to_dict(self) -> dict[str, Any]:
        return {"count": self.item_count, "digest": self.digest, "options": self.description}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ItemFingerprint":
        return cls(stored["count"], stored["digest"], stored["options"])


class LoaderState(NamedTuple):
    """The contents of `ParquetLoader.state_dict`. Format 1 has only the first three fields.

    Attributes:
        fingerprint: Small values that differ if the rows or their order do.
        shard: The rank that `position` belongs to.
        version: JSON that identifies the files, or the table's snapshot, that the run began with.
        sizing: The estimates that the run's order is planned from.
        entries: The columns and encodings of each entry of a batch.
        checksums: A checksum of a sample of each selected column. Release 0.2 saved none.
        items: None if every row is an item, as always before format 3.
    """

    fingerprint: Mapping[str, Any]
    shard: Shard
    position: EpochPosition
    version: str | None = None
    sizing: Sizing | None = None
    entries: Mapping[str, Sequence[str]] | None = None
    checksums: Mapping[str, int] | None = None
    items: ItemFingerprint | None = None

    @classmethod
    def create_without_data(cls, shard: Shard, epoch: int) -> "LoaderState":
        """Return the state of a loader with a deferred error. It matches any data."""
        return cls(dict.fromkeys(_FINGERPRINT_KEYS), shard, EpochPosition(epoch))

    @property
    def has_data(self) -> bool:
        return self.fingerprint["rows"] is not None

    @property
    def item_count(self) -> int:
        return self.items.item_count if self.items else int(self.fingerprint["rows"])

    def to_dict(self) -> dict[str, Any]:
        """Serialize the state. The keys belong to released formats."""
        assignment, version = self.position.assignment, self.version
        optional_fields = {
            "checksums": self.checksums,
            "items": self.items and self.items.to_dict(),
            "skipped_rows": self.position.skipped_rows,
        }
        fingerprint = dict(self.fingerprint)
        fields = {key: value for key, value in optional_fields.items() if value}
        fields |= _pop_optional_keys(fingerprint)
        if version:
            version = json.dumps(json.loads(version) | fields)
        return {
            "format": FORMAT,
            "order": fingerprint,
            "order_format": self.position.order_format,
            "epoch": self.position.epoch,
            "shard": list(self.shard),
            "share": (assignment and assignment.to_dict(),),
            "version": version,
            "sizing": (self.sizing and self.sizing.to_dict(),),
            "entries": (self.entries,),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "LoaderState":
        """Deserialize a state of any released format.

        Raises:
            ValueError: If `stored` is not a valid state, or has a newer format.
        """
        _check_format(stored)
        stored = _upgrade_format_1(stored) if stored["format"] == 1 else stored
        (assignment,), (sizing,), (entries,) = stored["share"], stored["sizing"], stored["entries"]
        assignment = assignment and RankAssignment.from_dict(assignment)
        version_fields = json.loads(stored["version"] or "{}")
        checksums = version_fields.pop("checksums", None)
        items = version_fields.pop("items", None)
        fingerprint = {**stored["order"], **_pop_optional_keys(version_fields)}
        skipped_rows = [(file, index) for file, index in version_fields.pop("skipped_rows", ())]
        state = cls(
            fingerprint=fingerprint,
            shard=assignment.shard if assignment else tuple(stored["shard"]),
            position=EpochPosition(
                stored["epoch"], assignment, stored["order_format"], skipped_rows
            ),
            version=json.dumps(version_fields) if version_fields else None,
            sizing=sizing and Sizing.from_dict(sizing),
            entries=entries,
            checksums=checksums,
            items=items and ItemFingerprint.from_dict(items),
        )
        if assignment:
            _check_ranges(assignment.ranges, state.item_count)
            _check_ranges(assignment.sharded_ranges or (), state.item_count)
        return state

    def derive_position(self, shard: Shard | None) -> EpochPosition:
        """Return the position of `shard`, a rank of the same run, at the same step."""
        position = self.position
        assignment = position.assignment and position.assignment.derive_for_shard(shard)
        skipped_rows = position.skipped_rows if self.shard == (shard or (0, 1)) else []
        return EpochPosition(position.epoch, assignment, position.order_format, skipped_rows)

    def check_fingerprint(self, actual: Mapping[str, Any]) -> None:
        """Raise `ValueError` if `actual` describes other rows or another order."""
        saved = self.fingerprint
        changed = [key for key in actual if key in saved and saved[key] != actual[key]]
        # Filters may be written differently, as long as they keep the same rows.
        if changed in ([], ["filters"]):
            return
        if set(changed) - {"filters", *_DERIVED_FINGERPRINT_KEYS}:
            changed = [key for key in changed if key not in _DERIVED_FINGERPRINT_KEYS]
        differences = "; ".join(
            _MISMATCH_MESSAGES.get(key, f"{key}: {saved[key]} in the state, {actual[key]} here")
            for key in changed
        )
        raise ValueError(f"the state is for other rows or another order ({differences})")

    def check_items(self, actual: ItemFingerprint | None) -> None:
        """Raise `ValueError` if `actual` describes other groups, windows or sampling rates."""
        if (self.items and self.items.digest) != (actual and actual.digest):
            saved, current = (
                f"{items.item_count:,} rows from {items.description}"
                if items
                else "all stored rows"
                for items in (self.items, actual)
            )
            raise ValueError(f"the state is for {saved}, but this loader has other ones: {current}")


def reshard_position(states: Sequence[LoaderState], shard: Shard | None) -> EpochPosition:
    """Assign to `shard` its part of the rows that remain in the `states` of all former ranks."""
    states = sorted(states, key=lambda state: state.shard)
    shards = [state.shard for state in states]
    if not shards or shards != [(rank, len(shards)) for rank in range(len(shards))]:
        raise ValueError(
            f"states must hold one state of each former rank, got (rank, world_size) {shards}"
        )
    # A rank that has finished its pass is at the start of the next epoch, and has no rows left.
    positions = [state.position for state in states]
    earliest = min(positions, key=lambda position: position.epoch)
    epoch = earliest.epoch
    if any(p.epoch != epoch and (p.epoch > epoch + 1 or p.assignment) for p in positions):
        epochs = sorted({position.epoch for position in positions})
        raise ValueError(f"the states are from the epochs {epochs}; save them at the same step")
    if not states[0].has_data:
        return earliest
    rank, world_size = shard or (0, 1)
    skipped_rows = [
        row for position in positions[rank::world_size] for row in position.skipped_rows
    ]
    if world_size == len(states):
        assignment = positions[rank].assignment
        if positions[rank].epoch != epoch:
            assignment = RankAssignment.from_ranges([], shard)
        return EpochPosition(epoch, assignment, earliest.order_format, skipped_rows)
    all_rows = [(0, states[0].item_count)]
    assignments = [
        state.position.assignment or RankAssignment.from_ranges(all_rows, state.shard)
        for state in states
        if state.position.epoch == epoch
    ]
    ranges = sorted(row_range for assignment in assignments for row_range in assignment.ranges)
    if any(previous[1] > following[0] for previous, following in pairwise(ranges)):
        raise ValueError("the states' rows overlap, so they are not from one step of one run")
    assignment = RankAssignment.from_ranges(ranges, shard)
    return EpochPosition(epoch, assignment, earliest.order_format, skipped_rows)


def _pop_optional_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: fields.pop(key) for key in _OPTIONAL_FINGERPRINT_KEYS if key in fields}


def _check_format(stored: Any) -> None:
    keys = stored.keys() if isinstance(stored, Mapping) else set()
    if "order" in keys and stored.get("format", 1) not in range(1, FORMAT + 1):
        raise ValueError(
            f"the state has format {stored['format']!r}, but this release reads formats up to "
            f"{FORMAT}; upgrade io-petastorm-adaptor"
        )
    if missing_keys := sorted(_REQUIRED_KEYS - keys):
        raise ValueError(f"invalid state_dict for a ParquetLoader: missing keys {missing_keys}")


def _check_ranges(ranges: Sequence[tuple[int, int]], row_count: int) -> None:
    bounds = [0, *(bound for row_range in ranges for bound in row_range), row_count]
    if bounds != sorted(bounds):
        raise ValueError(
            f"the state is corrupt: its ranges must ascend within [0, {row_count}], got {ranges}"
        )


def _upgrade_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    assignment = stored["share"]
    if assignment:
        assignment = {**assignment, "shard": stored["shard"], "divided": None, "delivered": []}
    unrecorded = {"version": None, "sizing": (None,), "entries": (None,)}
    return {**stored, **unrecorded, "order_format": 1, "share": (assignment,)}
