"""Build one rank's state from the states of a run with another world size."""

from collections.abc import Sequence
from contextlib import suppress

from loaders_combined._child import Child, ReplayedChild
from loaders_combined._mixture_changes import count_delivered_batches
from loaders_combined._position import Position, read_position
from loaders_combined._replay.checksums import compute_checksum
from loaders_combined._state import State

_RESTART_HINT = (
    "resume with the previous world size, or start a new epoch with restart_loaders=True"
)
# Marks a child as partly read, even if this rank's batch count rounds down to 0.
_RESHARDED_SEED = -1


def reshard_state(
    states: Sequence[State], current: State, children: Sequence[Child], changes: list[str]
) -> State:
    """Return a state in which each child has this rank's shard of its unread batches.

    Args:
        states: The states of all previous ranks.
        current: The state of the loader to restore.
        changes: Receives a message for each child that cannot be resharded exactly.
    """
    epoch = min(state["epoch"] for state in states)
    has_finished_rank = any(state["epoch"] > epoch for state in states)
    is_mid_pass = has_finished_rank or any(state["pass"] is not None for state in states)
    carries_over = current["num_batches"] is not None
    if is_mid_pass and not carries_over:
        _require_each_batch_once(current)
    child_states = {}
    for child in children:
        if carries_over and not child.is_iterator:
            updates = _reshard_cycling_child(child, states, changes)
        else:
            updates = _reshard_child(child, states, epoch, is_mid_pass=is_mid_pass)
        if carries_over and is_mid_pass and updates["position"] is None:
            updates["position"] = Position.create_initial(epoch, carries_over=True).to_dict()
        child_states[child.name] = current["children"][child.name] | updates
    offset = 0
    if carries_over and has_finished_rank:
        offset = current["num_batches"]
    elif carries_over:
        offset = max(map(count_delivered_batches, states))
    pass_state = {"seed": None, "offset": offset} if is_mid_pass else None
    return current | {"epoch": epoch, "pass": pass_state, "children": child_states}


def _require_each_batch_once(state: State) -> None:
    if state["mode"] in ("min_size", "max_size_cycle"):
        cause = f"in the mode {state['mode']!r}"
    elif any(child_state["limit"] is not None for child_state in state["children"].values()):
        cause = "with limits"
    else:
        return
    raise ValueError(
        f"a CombinedLoader {cause} does not yield every batch once, so it cannot be resharded in "
        f"mid-epoch; {_RESTART_HINT}"
    )


def _reshard_child(
    child: Child, states: Sequence[State], epoch: int, *, is_mid_pass: bool
) -> State:
    """Return the updates to the state of a child that is read once per pass."""
    child_states = [state["children"][child.name] for state in states]
    positions = list(filter(None, map(read_position, child_states)))
    batch_count = sum(position.batch_count for position in positions)
    is_finished_by_rank = [
        state["epoch"] > epoch or _is_finished(child_state)
        for state, child_state in zip(states, child_states, strict=True)
    ]
    if child.is_one_shot and batch_count:
        raise ValueError(f"{child.name} is an iterator, and cannot be resharded; {_RESTART_HINT}")
    was_resharded = any(position.seed == _RESHARDED_SEED for position in positions)
    if not is_mid_pass or not (batch_count or any(is_finished_by_rank) or was_resharded):
        return {"position": None}
    position = Position(
        epoch, batch_count // child.world_size, is_exhausted=all(is_finished_by_rank)
    )
    if position.is_exhausted:
        return {"position": position.to_dict()}
    if not child.can_reshard:
        raise ValueError(
            f"{child.name} is partly read and has no load_sharded_state, so it cannot be "
            f"resharded; {_RESTART_HINT}"
        )
    return _load_sharded_source(child, [x["state"] for x in child_states], position)


def _reshard_cycling_child(child: Child, states: Sequence[State], changes: list[str]) -> State:
    """Return the updates to the state of a child whose position carries over between passes."""
    child_states = [state["children"][child.name] for state in states]
    positions = list(filter(None, map(read_position, child_states)))
    if not any(position.batch_count for position in positions):
        return {"position": None}
    # Ranks with shorter shards may be in the next cycle. The others' unread batches come first.
    slowest = min(positions, key=lambda position: position.cycle_index)
    cycle_index, rank_count = slowest.cycle_index, len(child_states)
    source_states = [
        child_state["state"]
        if position.cycle_index == cycle_index
        else child_state.get("former lap")
        for child_state, position in zip(child_states, positions, strict=True)
        if position.seed is not None and position.cycle_index <= cycle_index + 1
    ]

    def create_position(offset: int) -> Position:
        return Position(
            slowest.epoch,
            batch_count=offset,
            count_at_pass_start=offset,
            cycle_index=cycle_index,
            pass_starts=slowest.pass_starts[:1],
        )

    has_all_states = len(source_states) == rank_count and all(source_states)
    if child.can_reshard and child.limit is None and has_all_states:
        # A cycle of 0 batches would be mistaken for an empty child.
        offset = max(slowest.offset_in_cycle * rank_count // child.world_size, 1)
        with suppress(ValueError):  # It may wrap loaders that cannot be resharded.
            return _load_sharded_source(child, source_states, create_position(offset))
    saved_length = child_states[0]["length"]
    if saved_length and child.length:
        changes.append(f"{child.name} continues from the same fraction of its batches")
        saved_length = min(saved_length, child.limit or saved_length)
        offset = slowest.offset_in_cycle * child.length // saved_length
    else:
        changes.append(f"{child.name} cannot be resharded, and restarts")
        offset = 0
    updates = {"position": create_position(offset).to_dict()}
    if isinstance(child, ReplayedChild) and rank_count > 1:
        updates["state"] = child.replayable.state_dict()
        updates["state"]["held"] |= _find_common_rng_states([x["state"] for x in child_states])
    return updates


def _find_common_rng_states(states: Sequence[State | None]) -> State:
    """Return the generator states that all ranks share, which determine the order they sharded."""
    rng_states: list[State] = [state["held"] if state else {} for state in states]
    first, *others = rng_states
    return {
        path: saved
        for path, saved in first.items()
        if all(compute_checksum(other.get(path)) == compute_checksum(saved) for other in others)
    }


def _load_sharded_source(child: Child, source_states: Sequence[State], position: Position) -> State:
    child.source.load_sharded_state(source_states)
    position.seed = _RESHARDED_SEED
    return {"position": position.to_dict(), "state": child.source.state_dict()}


def _is_finished(child_state: State) -> bool:
    position = read_position(child_state)
    return position is not None and (
        position.is_exhausted or position.batch_count == child_state["length"]
    )
