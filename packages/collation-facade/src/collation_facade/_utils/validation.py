"""Validation of the loaders' arguments and states."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any


def validate_integer(name: str, value: object, *, minimum: int) -> int:
    """Return the argument `name` as an int, or raise if it is not one or is below `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if int(value) < minimum:
        raise ValueError(f"{name} is {value}; it must be at least {minimum}")
    return int(value)


def validate_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise unless the argument `name` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {list(choices)}")


def validate_keys(key: Any) -> list[str]:
    """Return the argument `key`, which is one entry's name or a list of them, as a list."""
    keys = list(key) if isinstance(key, list | tuple) else [key]
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(f"key is {key!r}; it must be a name, or a list of distinct names")
    return keys


def validate_state_header(kind: str, max_version: int, state: Any) -> None:
    """Raise unless `state` was saved by the class `kind`, in a format up to `max_version`."""
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ValueError(f"expected the result of {kind}.state_dict(), got {state!r:.200}")
    if state["version"] not in range(1, max_version + 1):
        raise ValueError(
            f"the state has format {state['version']}, but this release reads up to format "
            f"{max_version}; upgrade collation-facade"
        )


def get_common_epoch(shards: Sequence[tuple[int, int]], epochs: Sequence[int]) -> int:
    """Return the only value in `epochs`, after checking that `shards` lists all ranks in order."""
    if not shards or list(shards) != [(rank, len(shards)) for rank in range(len(shards))]:
        raise ValueError(
            f"the states are of (rank, world_size) {shards}; pass one from each rank of the run "
            "that sharded these rows, in rank order, or start a new epoch (restart_loaders)"
        )
    if len(distinct := sorted(set(epochs))) > 1:
        raise ValueError(f"the states are of epochs {distinct}; pass those of one checkpoint")
    return epochs[0]


def describe_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Describe the settings that differ between `saved` and `current`, or return ""."""
    changed = (key for key in current if saved[key] != current[key])
    return ", ".join(f"{key} was {saved[key]!r} and is now {current[key]!r}" for key in changed)
