"""Convert a state to and from its stored form, and validate it against a loader."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from loaders_combined._child import Child, ReplayedChild
from loaders_combined._cursor import ChildCursor
from loaders_combined._position import Position, read_position
from loaders_combined._replay.introspection import describe_loader

FORMAT = 2
State = dict[str, Any]
_FIXED_KEYS = ("mode", "seed", "num_batches", "epoch")
_VARIABLE_KEYS = ("weights", "pass", "children")  # Their nested keys differ between states.


def serialize_state(state: State) -> State:
    """Return the stored form of `state`.

    `torch.distributed.checkpoint` needs the same flattened keys in every state, and does not
    flatten a tuple. The variable entries are therefore stored inside one.
    """
    return {
        "format": FORMAT,
        **{key: state[key] for key in _FIXED_KEYS},
        "progress": ({key: state[key] for key in _VARIABLE_KEYS},),
    }


def deserialize_state(stored: Any, children: Sequence[Child]) -> State:
    """Read a stored state of any format. Format 1 needs the `children` for its conversion."""
    if not isinstance(stored, Mapping) or not {"format", "mode", "num_batches"} <= stored.keys():
        raise ValueError("this is not the state of a CombinedLoader; pass a result of state_dict()")
    if stored["format"] not in (1, FORMAT):
        raise ValueError(
            f"the state has format {stored['format']!r}, but this version of loaders-combined "
            f"reads up to format {FORMAT}; install the version that wrote it"
        )
    if stored["format"] == 1:
        children_by_name = {child.name: child for child in children}
        child_states = {
            name: _convert_format_1_child(child_state, children_by_name.get(name))
            for name, child_state in stored["children"].items()
        }
        pass_state = stored["pass"] and {**stored["pass"], "offset": 0}
        return {**stored, "pass": pass_state, "children": child_states}
    (variable_entries,) = stored["progress"]
    return {key: stored[key] for key in _FIXED_KEYS} | dict(variable_entries)


def _convert_format_1_child(stored: Mapping[str, Any], child: Child | None) -> State:
    child_state = {**stored, "data": {}}
    opening, offset, count_at_cycle_start = None, 0, 0
    if stored["position"] is not None:
        opening = stored["position"]["opening"]
        position = Position.from_dict({**stored["position"], "seed": opening and opening["seed"]})
        offset = position.batch_count if child and child.is_one_shot else position.offset_in_cycle
        if opening is None and stored["length"]:  # Format 1 did not count the cycles of a list.
            _split_into_cycles(position, min(stored["length"], stored["limit"] or stored["length"]))
        child_state["position"] = position.to_dict()
        count_at_cycle_start = position.count_at_cycle_start
    if isinstance(child, ReplayedChild) and not stored["stateful"]:
        generators = child.get_loader_generators()
        saved_states = [stored["generators"], *(opening["own_states"] if opening else ())]
        rng_states = [dict(zip(generators, states, strict=False)) for states in saved_states]
        record = opening and {"epoch": opening["epoch"], "seed": opening["seed"]}
        state = child_state["state"] = child.replayable.convert_format_1(
            record, offset, *rng_states
        )
        if opening and child.is_iterator and not child.is_one_shot:
            # Format 1 may have read several cycles from one opening of the iterator.
            state["earlier"] = [(state["opening"], count_at_cycle_start)]
    return child_state


def _split_into_cycles(position: Position, cycle_length: int) -> None:
    if position.offset_in_cycle > cycle_length:
        position.cycle_index = (position.batch_count - 1) // cycle_length
        position.count_at_cycle_start = position.cycle_index * cycle_length
    position.pass_starts = tuple(
        start._replace(offset_in_cycle=start.offset_in_cycle % cycle_length)
        for start in position.pass_starts
    )


def require_distinct_sources(children: Sequence[Child]) -> None:
    """Raise if two children share an object that holds its own position."""
    names_by_id: dict[int, str] = {}
    for child in children:
        first_name = names_by_id.setdefault(id(child.source), child.name)
        if first_name != child.name and (child.is_stateful or child.is_iterator):
            raise ValueError(
                f"{first_name} and {child.name} are the same object, which cannot hold two "
                "positions; create one for each"
            )


def roll_back_partial_row(cursors: Sequence[ChildCursor], child_states: dict[str, State]) -> None:
    """Remove the undelivered batch that earlier children yielded before a later child raised."""
    failed_offsets = [x.position.offset_in_pass for x in cursors if x.child.has_failed]
    for cursor in cursors:
        if failed_offsets and cursor.position.offset_in_pass > failed_offsets[0]:
            child_state = child_states[cursor.child.name]
            position = replace(cursor.position, batch_count=cursor.position.batch_count - 1)
            child_state["position"] = position.to_dict()
            child_state["ahead"] = child_state["stateful"]  # Its own state cannot be rolled back.


def validate_state(
    saved: State, current: State, children: Sequence[Child], *, is_same_rank: bool
) -> None:
    """Raise unless `saved` is from a loader that is compatible with the one in state `current`."""
    for setting in ("mode", "seed"):
        _require_equal(setting, saved[setting], current[setting])
    if (saved["num_batches"] is None) != (current["num_batches"] is None):
        _require_equal("num_batches", saved["num_batches"], current["num_batches"])
    if current["mode"] != "weighted" or saved["children"].keys().isdisjoint(current["children"]):
        _require_equal("children", sorted(saved["children"]), sorted(current["children"]))
    for child in children:
        name, current_child = child.name, current["children"][child.name]
        saved_child = saved["children"].get(name, current_child)
        if saved_child.get("ahead"):
            raise ValueError(
                f"the state was saved after another child's error, when {name} was one batch "
                "ahead of the last one delivered; resume from an earlier state"
            )
        _require_equal(
            f"state_dict() on {name}", saved_child["stateful"], current_child["stateful"]
        )
        _require_equal(f"limit of {name}", saved_child["limit"], current_child["limit"])
        if is_same_rank:
            _require_equal(f"length of {name}", saved_child["length"], current_child["length"])
        for key, value in describe_loader(child.source, is_mid_pass=True).items():
            if key in saved_child["data"] and (is_same_rank or "dataset" in key):
                _require_equal(f"{key} of {name}", saved_child["data"][key], value)


def require_reachable_positions(saved: State, consumed_counts: Mapping[str, int]) -> None:
    """Raise if a one-shot child has already been read past its position in `saved`."""
    for name, consumed_count in consumed_counts.items():
        position = read_position(saved["children"][name])
        if consumed_count > (position.batch_count if position else 0):
            raise ValueError(
                f"{name} is an iterator that is already past the saved position; "
                "create the loader with a new one"
            )


def _require_equal(name: str, saved: object, current: object) -> None:
    if saved != current:
        raise ValueError(
            f"the state is for another CombinedLoader ({name}: {saved!r} in the state, {current!r} "
            "here); create the loader with the same arguments, or do not load the state"
        )
