"""Per-row random generators. Resumed runs require that their output never changes."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

# The functions and tensor methods of torch that take a generator.
_RANDOM_FUNCTIONS = frozenset({
    "rand", "randn", "randint", "randperm", "normal", "bernoulli", "binomial", "multinomial",
    "poisson", "_sample_dirichlet", "_standard_gamma", "bernoulli_", "cauchy_", "exponential_",
    "geometric_", "log_normal_", "normal_", "random_", "uniform_",
})  # fmt: skip
# Functions without a generator argument in older releases, and their in-place equivalents.
_FILL_METHODS = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}


class RowKey(NamedTuple):
    """Everything on which a row's random numbers depend."""

    seed: int
    epoch: int
    row_id: int

    def to_bytes(self, stream: int) -> bytes:
        """Return the seed of the row's generator number `stream`."""
        return b"%d %d %d %d" % (*self, stream) if stream else b"%d %d %d" % self


def create_generator(seed: bytes) -> np.random.Generator:
    hashed: Any = _HashedSeed(seed)  # NumPy's stubs accept only `SeedSequence`.
    return np.random.Generator(np.random.PCG64(hashed))


class TorchGeneratorMode(TorchFunctionMode):
    """Redirects this thread's draws from torch's global generator to one derived from `seed`."""

    def __init__(self, seed: bytes) -> None:
        super().__init__()
        self._seed = seed

    @cached_property
    def _generator(self) -> torch.Generator:
        (seed,) = _HashedSeed(b"torch " + self._seed).generate_state(1, np.uint64)
        return torch.Generator().manual_seed(int(seed))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", None), dict(kwargs or {})
        if name not in _RANDOM_FUNCTIONS and name not in _FILL_METHODS:
            return func(*args, **kwargs)
        if args and isinstance(args[-1], torch.Generator):
            *args, kwargs["generator"] = args
        generator = kwargs.pop("generator", None)
        if generator is None or generator is torch.default_generator:
            generator = self._generator
        if name in _RANDOM_FUNCTIONS:
            return func(*args, **kwargs, generator=generator)
        bounds = [*args[1:], *(kwargs.pop(bound) for bound in ("low", "high") if bound in kwargs)]
        fill = getattr(torch.empty_like(*args[:1], **kwargs), _FILL_METHODS[name])
        return fill(*bounds, generator=generator)


class _HashedSeed(ISpawnableSeedSequence):
    """Replaces `SeedSequence`, which holds the GIL four times as long."""

    def __init__(self, seed: bytes) -> None:
        self._seed, self._child_count = seed, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        return np.frombuffer(hashlib.shake_128(self._seed).digest(8 * n_words), dtype, n_words)

    def spawn(self, n_children: int) -> list[Any]:
        first, self._child_count = self._child_count, self._child_count + n_children
        return [_HashedSeed(b"%b/%d" % (self._seed, n)) for n in range(first, self._child_count)]
