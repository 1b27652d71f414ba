"""A random state that an iterable has to itself, though it draws from the global generators."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch

from .generators import (
    Generator,
    Generators,
    adapt,
    derive_seed,
    from_plain,
    preserve_states,
    seed_each,
)

_numpy: Any = np.random  # Its stubs leave out the exchange of engines.


class PrivateState:
    """States that some generators have only inside `with`, where they go on from block to block.

    How they are seeded decides the order of a stream, and stored positions rely on that order.
    """

    def __init__(self) -> None:
        self.generators: dict[str, Generator] = {}
        self._set_aside: dict[str, Any] = {}  # The private states, or inside `with` the others.
        self._engine: Any = None  # NumPy's is exchanged, which is far quicker than a copy.

    def seed(self, generators: Generators, seed: int) -> None:
        self._add(generators)
        with self:
            seed_each(generators, seed)

    def fork(self, generators: Generators, epoch: int) -> None:
        """Give global generators private states that follow from their present ones."""
        self._add(generators)
        for name, generator in generators.items():
            state = generator.get_state()
            if name == "numpy":
                words = [np.asarray(value).tolist() for value in state["state"].values()]
                self._engine = np.random.MT19937(derive_seed(epoch, words))
            else:
                array = np.array(state[1], np.uint32) if name == "python" else state.numpy()
                self._reseed(name, derive_seed(epoch, array.tobytes()))

    def fork_own(self, generators: Iterable[torch.Generator], epoch: int) -> None:
        """The same for the `generator` of a loader or sampler, which other loaders may share."""
        for index, own in enumerate(dict.fromkeys(generators)):
            if own is not torch.default_generator:
                self._add({f"own {index}": adapt(own)})
                words = own.get_state().view(torch.int64).tolist()
                self._reseed(f"own {index}", derive_seed(words, epoch, size=4))

    def items_of(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """The iterator's items, each made under these states."""
        return map(self.next_of, repeat(iterator))

    def next_of(self, iterator: Iterator[Any]) -> Any:
        with self:
            return next(iterator)

    def __enter__(self) -> None:
        self._exchange()
        if self._engine is not None:
            self._outer = _numpy.get_bit_generator(), _numpy.get_state(legacy=False)
            _numpy.set_bit_generator(self._engine)

    def __exit__(self, *_: object) -> None:
        self._exchange()
        if self._engine is not None:
            engine, state = self._outer
            _numpy.set_bit_generator(engine)
            if state["has_gauss"]:  # The exchange drops the second of a pair of normals.
                _numpy.set_state(from_plain(state))

    def _exchange(self) -> None:
        for name, state in self._set_aside.items():
            generator = self.generators[name]
            self._set_aside[name] = generator.get_state()
            generator.set_state(state)

    def _add(self, generators: Generators) -> None:
        self.generators |= generators
        for name, generator in generators.items():
            if name == "numpy":
                self._engine = np.random.MT19937(0)
            else:
                self._set_aside[name] = generator.get_state()

    def _reseed(self, name: str, seed: int) -> None:
        generator = self.generators[name]
        with preserve_states({name: generator}):
            generator.seed(seed)
            self._set_aside[name] = generator.get_state()
