"""One interface to the random generators of Python, NumPy and torch."""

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

_GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# The objects behind the global functions. Libraries keep references to them.
_GLOBAL_GENERATOR_OBJECTS = (
    torch.default_generator,
    *(getattr(function, "__self__", None) for function in (random.random, np.random.rand)),
)
# Limits of the search for a loader's generators. A longer container holds rows or datasets.
_MAX_OBJECT_COUNT, _MAX_CONTAINER_LENGTH = 2000, 100

States = dict[str, Any]


class GeneratorAdapter(NamedTuple):
    """The operations that the generators of all three libraries have in common."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


Generators = Mapping[str, GeneratorAdapter]


def derive_seed(*parts: object, size: int = 8) -> int:
    """Hash `parts` to a seed of `size` bytes that is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=size).digest()
    return int.from_bytes(digest, "little") >> 1


def adapt_generator(source: Any) -> GeneratorAdapter:
    """Wrap `source`, which is a generator object or the module `random` or `numpy.random`."""
    if isinstance(source, torch.Generator):
        return GeneratorAdapter(source.get_state, source.set_state, source.manual_seed)
    if isinstance(source, np.random.Generator):
        engine: Any = source.bit_generator
        set_state = partial(setattr, engine, "state")
        return GeneratorAdapter(
            lambda: engine.state, set_state, lambda seed: set_state(type(engine)(seed).state)
        )
    if hasattr(source, "getstate"):
        return GeneratorAdapter(source.getstate, source.setstate, source.seed)
    get_state = partial(source.get_state, legacy=False)
    if source is np.random:
        return GeneratorAdapter(get_state, source.set_state, lambda seed: source.seed(seed % 2**32))
    # `RandomState.seed` supports only MT19937.
    engine_type = getattr(np.random, get_state()["bit_generator"])
    return GeneratorAdapter(
        get_state, source.set_state, lambda seed: source.set_state(engine_type(seed).state)
    )


def get_global_generators(device: torch.device | None = None) -> dict[str, GeneratorAdapter]:
    """Return the generators of the three libraries and of `device`.

    Stored seeds depend on the order of the result.
    """
    sources = {"torch": torch.default_generator, "python": random, "numpy": np.random}
    generators = {name: adapt_generator(source) for name, source in sources.items()}
    module = None if device is None else getattr(torch, device.type, None)
    if device is not None and module is not None and hasattr(module, "get_rng_state"):
        generators[device.type] = GeneratorAdapter(
            partial(module.get_rng_state, device),
            lambda state: module.set_rng_state(state, device),
            module.manual_seed,
        )
    return generators


def get_initialized_accelerator() -> torch.device | None:
    """Return the current accelerator, or `None` if reading its generator would initialize it."""
    if not torch.accelerator.is_available():
        return None
    device = torch.accelerator.current_accelerator()
    module = torch.get_device_module(device)
    return device if not hasattr(module, "is_initialized") or module.is_initialized() else None


def find_attribute_generators(**roots: Any) -> dict[str, GeneratorAdapter]:
    """Return the generators among the nested attributes of `roots`, by attribute path."""
    return {path: adapt_generator(x) for path, x in find_generator_objects(**roots).items()}


def find_generator_objects(**roots: Any) -> dict[str, Any]:
    """Return the unwrapped generators among the nested attributes of `roots`, by attribute path."""
    return {path: x for path, x in walk_attributes(**roots) if type(x) in _GENERATOR_TYPES}


def walk_attributes(**roots: Any) -> Iterator[tuple[str, Any]]:
    """Yield `(path, object)` for `roots` and their nested attributes, breadth first."""
    visited_ids, queue = set(map(id, _GLOBAL_GENERATOR_OBJECTS)), deque(roots.items())
    while queue and len(visited_ids) < _MAX_OBJECT_COUNT:
        path, value = queue.popleft()
        if id(value) not in visited_ids and not isinstance(value, type | ModuleType):
            visited_ids.add(id(value))
            yield path, value
            queue.extend(
                (f"{path}.{name}", member)
                for name, member in _list_members(value)
                if not isinstance(member, str | int | float | None)
            )


def _list_members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, torch.Tensor) or type(value) in _GENERATOR_TYPES:
        return ()
    if isinstance(value, MethodType | BuiltinMethodType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return enumerate((value.func, *value.args, *value.keywords.values()))
    if type(value) in (list, tuple, dict):
        if len(value) > _MAX_CONTAINER_LENGTH and not isinstance(next(iter(value)), Dataset):
            return ()
        return list(value.items() if isinstance(value, dict) else enumerate(value))
    return list(getattr(value, "__dict__", {}).items())


def capture_states(generators: Generators) -> States:
    """Return the states of `generators` as data that `torch.load(weights_only=True)` reads."""
    return {name: serialize_state(generator.get_state()) for name, generator in generators.items()}


def restore_states(generators: Generators, states: States) -> None:
    """Set the state of each of `generators` that has an entry in `states`."""
    for name in generators.keys() & states.keys():
        generators[name].set_state(deserialize_state(states[name]))


def serialize_state(state: Any) -> Any:
    """Convert a result of `get_state` to tensors, containers and scalars."""
    if isinstance(state, dict):
        return {key: serialize_state(value) for key, value in state.items()}
    if isinstance(state, tuple):  # The format of `random.getstate`.
        version, words, cached_gaussian = state
        return version, serialize_state(np.array(words, np.uint32)), cached_gaussian
    if isinstance(state, np.ndarray):
        is_twister_key = state.dtype == np.uint32  # A tensor loads faster than 624 integers.
        return torch.from_numpy(state.astype(np.int64)) if is_twister_key else state.tolist()
    return state


def deserialize_state(state: Any) -> Any:
    """Convert `state` for `set_state`. Arrays become tuples, which NumPy reads much faster."""
    if isinstance(state, dict):
        return {key: deserialize_state(value) for key, value in state.items()}
    if isinstance(state, tuple | list):
        return tuple(map(deserialize_state, state))
    if isinstance(state, torch.Tensor) and state.dtype == torch.uint8:
        return state.cpu()
    return tuple(state.tolist()) if isinstance(state, torch.Tensor | np.ndarray) else state


@contextmanager
def preserve_states(generators: Generators) -> Iterator[None]:
    """Restore the current states of `generators` when the block exits."""
    states = [(generator, generator.get_state()) for generator in generators.values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(deserialize_state(state) if isinstance(state, dict) else state)


def seed_generators(generators: Generators, seed: int) -> None:
    """Seed `generators` with consecutive values: Mersenne Twisters with one seed would be equal."""
    for value, generator in enumerate(generators.values(), seed):
        generator.seed(value)
