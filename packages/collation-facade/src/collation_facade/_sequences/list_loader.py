"""A resumable view of a list of batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


class ListLoader:
    """Iterates over `batches`, with `state_dict` and `load_state_dict`."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches = batches
        self.rewind()

    def rewind(self) -> None:
        """Discard a loaded position."""
        self._start_index = self._next_index = 0

    def __iter__(self) -> Iterator[Any]:
        self._next_index, self._start_index = self._start_index, 0
        return self._iterate_from(self._next_index)

    def _iterate_from(self, start_index: int) -> Iterator[Any]:
        for index in range(start_index, len(self._batches)):
            self._next_index = index + 1
            yield self._batches[index]
        self._next_index = 0

    def state_dict(self) -> dict[str, int]:
        return {"batches": len(self._batches), "next": self._next_index}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state.get("batches") != len(self._batches):
            raise ValueError(f"the state is not for a list of {len(self._batches)} batches")
        self._start_index = self._next_index = state["next"]
