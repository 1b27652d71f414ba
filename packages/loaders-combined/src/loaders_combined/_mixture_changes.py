"""Adapt the state of a weighted loader to other weights, children or `num_batches`."""

from loaders_combined._position import Position, read_position
from loaders_combined._state import State


def list_changes(saved: State, current: State) -> list[str]:
    """Describe each difference between the `saved` mixture and the `current` one."""
    saved_names, current_names = saved["children"], current["children"]
    changes = [
        f"{x} is new and starts at its first batch" for x in current_names if x not in saved_names
    ]
    changes += [f"{name} is dropped" for name in saved_names if name not in current_names]
    for name in [name for name in current_names if name in saved_names]:
        old, new = ((state["weights"] or {}).get(name, "its length") for state in (saved, current))
        if old != new:
            changes.append(f"the weight of {name} was {old} and is now {new}")
    if saved["num_batches"] != current["num_batches"]:
        changes.append(
            f"num_batches was {saved['num_batches']} and is now {current['num_batches']}"
        )
    return changes


def count_delivered_batches(state: State) -> int:
    """Return the number of batches delivered in the unfinished pass of `state`."""
    if state["pass"] is None:
        return 0
    positions = filter(None, map(read_position, state["children"].values()))
    return int(state["pass"]["offset"] + sum(position.offset_in_pass for position in positions))


def apply_changes(saved: State, current: State) -> State:
    """Return `saved` with the mixture of `current`, which applies to the remainder of the pass."""
    child_states = {}
    for name, initial_state in current["children"].items():
        child_state = saved["children"].get(name, initial_state | {"position": None})
        position = read_position(child_state)
        if position is None and saved["pass"] is not None:
            carries_over = current["num_batches"] is not None
            position = Position.create_initial(saved["epoch"], carries_over=carries_over)
        if position is not None:
            position.count_at_pass_start = position.batch_count
        child_states[name] = child_state | {"position": position and position.to_dict()}
    pass_state = saved["pass"] and saved["pass"] | {"offset": count_delivered_batches(saved)}
    return current | {"epoch": saved["epoch"], "pass": pass_state, "children": child_states}
