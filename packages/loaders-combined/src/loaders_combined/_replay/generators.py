"""The random generators of Python, NumPy and torch, behind one interface."""

import hashlib
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# The objects behind the global functions, to which libraries keep references.
_GLOBAL = (
    torch.default_generator,
    *(getattr(draw, "__self__", None) for draw in (random.random, np.random.rand)),
)
# How far the search for a loader's generators goes. A longer container holds rows, or datasets.
_MOST_OBJECTS, _MOST_ENTRIES = 2000, 100

States = dict[str, Any]


class Generator(NamedTuple):
    """What is needed of a generator, whichever library it is from."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


Generators = Mapping[str, Generator]


def derive_seed(*parts: object, size: int = 8) -> int:
    """A seed that depends on all the parts, is the same in every process, and fits `size` bytes."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=size).digest()
    return int.from_bytes(digest, "little") >> 1


def adapt(source: Any) -> Generator:
    """One of the libraries' generator objects, or the module `random` or `numpy.random`."""
    if isinstance(source, torch.Generator):
        return Generator(source.get_state, source.set_state, source.manual_seed)
    if isinstance(source, np.random.Generator):
        engine: Any = source.bit_generator
        assign = partial(setattr, engine, "state")
        return Generator(lambda: engine.state, assign, lambda x: assign(type(engine)(x).state))
    if hasattr(source, "getstate"):
        return Generator(source.getstate, source.setstate, source.seed)
    get_state = partial(source.get_state, legacy=False)
    if source is np.random:
        return Generator(get_state, source.set_state, lambda seed: source.seed(seed % 2**32))
    kind = getattr(np.random, get_state()["bit_generator"])  # Its own `seed` takes only one kind.
    return Generator(get_state, source.set_state, lambda seed: source.set_state(kind(seed).state))


def get_global_generators(device: torch.device | None = None) -> dict[str, Generator]:
    """Those of the three libraries, and of `device`. Stored seeds rely on this order."""
    found = {"torch": adapt(torch.default_generator), "python": adapt(random)}
    found["numpy"] = adapt(np.random)
    module = None if device is None else getattr(torch, device.type, None)
    if device is not None and module is not None and hasattr(module, "get_rng_state"):
        found[device.type] = Generator(
            partial(module.get_rng_state, device),
            lambda state: module.set_rng_state(state, device),
            module.manual_seed,
        )
    return found


def accelerator_in_use() -> torch.device | None:
    """The current accelerator, unless reading its generator would be what starts it."""
    if not torch.accelerator.is_available():
        return None
    device = torch.accelerator.current_accelerator()
    module = torch.get_device_module(device)
    return device if not hasattr(module, "is_initialized") or module.is_initialized() else None


def find_generators(**roots: Any) -> dict[str, Any]:
    """The generator objects among the attributes of `roots`, at any depth, by their paths."""
    return {path: value for path, value in objects_in(**roots) if type(value) in _KINDS}


def objects_in(**roots: Any) -> Iterator[tuple[str, Any]]:
    """`roots` and the objects among their attributes, nearest first, with their paths."""
    seen, queue = set(map(id, _GLOBAL)), deque(roots.items())
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if id(value) not in seen and not isinstance(value, type | ModuleType):
            seen.add(id(value))
            yield path, value
            queue.extend(
                (f"{path}.{name}", member)
                for name, member in _members(value)
                if not isinstance(member, str | int | float | None)
            )


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, torch.Tensor) or type(value) in _KINDS:
        return ()
    if isinstance(value, MethodType | BuiltinMethodType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return enumerate((value.func, *value.args, *value.keywords.values()))
    if type(value) in (list, tuple, dict):
        if len(value) > _MOST_ENTRIES and not isinstance(next(iter(value)), Dataset):
            return ()
        return list(value.items() if isinstance(value, dict) else enumerate(value))
    return list(getattr(value, "__dict__", {}).items())


def held_by(**roots: Any) -> dict[str, Generator]:
    """The generators that `roots` hold as attributes, by their paths."""
    return {path: adapt(found) for path, found in find_generators(**roots).items()}


def capture_states(generators: Generators) -> States:
    """Their states, as data that `torch.load(weights_only=True)` reads."""
    return {name: _to_plain(generator.get_state()) for name, generator in generators.items()}


def restore_states(generators: Generators, states: States) -> None:
    """Set those for which there is a state."""
    for name in generators.keys() & states.keys():
        generators[name].set_state(from_plain(states[name]))


def _to_plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _to_plain(value) for key, value in state.items()}
    if isinstance(state, tuple):  # Python's.
        version, words, spare = state
        return version, _to_plain(np.array(words, np.uint32)), spare
    if isinstance(state, np.ndarray):
        is_long = state.dtype == np.uint32  # A tensor loads faster than 624 numbers.
        return torch.from_numpy(state.astype(np.int64)) if is_long else state.tolist()
    return state


def from_plain(state: Any) -> Any:
    """A state that `set_state` takes. NumPy reads a tuple much faster than its own array."""
    if isinstance(state, dict):
        return {key: from_plain(value) for key, value in state.items()}
    if isinstance(state, tuple | list):
        return tuple(map(from_plain, state))
    if isinstance(state, torch.Tensor) and state.dtype == torch.uint8:
        return state.cpu()
    return tuple(state.tolist()) if isinstance(state, torch.Tensor | np.ndarray) else state


@contextmanager
def preserve_states(generators: Generators) -> Iterator[None]:
    """Undo all that the block draws from them."""
    states = [(generator, generator.get_state()) for generator in generators.values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(from_plain(state) if isinstance(state, dict) else state)


def seed_each(generators: Generators, seed: int) -> None:
    # Most are Mersenne Twisters, which would give the same numbers for one seed.
    for value, generator in enumerate(generators.values(), seed):
        generator.seed(value)
