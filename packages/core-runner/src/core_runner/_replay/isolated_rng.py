"""An RNG state that is isolated from other users of the same generators."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch

from .generators import (
    GeneratorAdapter,
    Generators,
    adapt_generator,
    derive_seed,
    deserialize_state,
    preserve_states,
    seed_generators,
)

_numpy_random: Any = np.random  # Its stubs lack `get_bit_generator` and `set_bit_generator`.


class IsolatedRNGState:
    """A context manager that swaps separate states into generators, and keeps them between blocks.

    The seeding determines the order of a stream, on which stored positions depend.

    Attributes:
        generators: The generators whose states are swapped.
    """

    def __init__(self) -> None:
        self.generators: dict[str, GeneratorAdapter] = {}
        # The isolated states outside a block, and the shared states inside one.
        self._inactive_states: dict[str, Any] = {}
        self._numpy_engine: Any = None  # Swapping NumPy's engine is much faster than its state.

    def seed(self, generators: Generators, seed: int) -> None:
        """Isolate `generators`, starting from `seed`."""
        self._add_generators(generators)
        with self:
            seed_generators(generators, seed)

    def fork_global_generators(self, generators: Generators, epoch: int) -> None:
        """Isolate global `generators`, with seeds derived from their current states and `epoch`."""
        self._add_generators(generators)
        for name, generator in generators.items():
            state = generator.get_state()
            if name == "numpy":
                words = [np.asarray(value).tolist() for value in state["state"].values()]
                self._numpy_engine = np.random.MT19937(derive_seed(epoch, words))
            else:
                array = np.array(state[1], np.uint32) if name == "python" else state.numpy()
                self._reseed(name, derive_seed(epoch, array.tobytes()))

    def fork_loader_generators(self, generators: Iterable[torch.Generator], epoch: int) -> None:
        """Isolate the `generators` of loaders and samplers, which other loaders may share."""
        for index, generator in enumerate(dict.fromkeys(generators)):
            if generator is not torch.default_generator:
                self._add_generators({f"own {index}": adapt_generator(generator)})
                words = generator.get_state().view(torch.int64).tolist()
                self._reseed(f"own {index}", derive_seed(words, epoch, size=4))

    def wrap_iterator(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Return an iterator that advances `iterator` under the isolated states."""
        return map(self._read_next, repeat(iterator))

    def _read_next(self, iterator: Iterator[Any]) -> Any:
        with self:
            return next(iterator)

    def __enter__(self) -> None:
        self._swap_states()
        if self._numpy_engine is not None:
            self._shared_numpy_engine = _numpy_random.get_bit_generator()
            self._shared_numpy_state = _numpy_random.get_state(legacy=False)
            _numpy_random.set_bit_generator(self._numpy_engine)

    def __exit__(self, *_: object) -> None:
        self._swap_states()
        if self._numpy_engine is not None:
            _numpy_random.set_bit_generator(self._shared_numpy_engine)
            if self._shared_numpy_state["has_gauss"]:  # The swap discards the cached Gaussian.
                _numpy_random.set_state(deserialize_state(self._shared_numpy_state))

    def _swap_states(self) -> None:
        for name, state in self._inactive_states.items():
            generator = self.generators[name]
            self._inactive_states[name] = generator.get_state()
            generator.set_state(state)

    def _add_generators(self, generators: Generators) -> None:
        self.generators |= generators
        for name, generator in generators.items():
            if name == "numpy":
                self._numpy_engine = np.random.MT19937(0)
            else:
                self._inactive_states[name] = generator.get_state()

    def _reseed(self, name: str, seed: int) -> None:
        generator = self.generators[name]
        with preserve_states({name: generator}):
            generator.seed(seed)
            self._inactive_states[name] = generator.get_state()
