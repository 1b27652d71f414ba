"""Calling a user's function so that its result for a row is the same in every run."""

import copy
import inspect
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from .._utils.dtypes import to_numeric_array
from .row_rng import RowKey, TorchGeneratorMode, create_generator
from .torchvision_inputs import adapt_sequential, convert_to_pil, is_torchvision_transform

_CHECK_INTERVAL = 64
_RNG_HINT = (
    "so no run could be repeated or resumed exactly. Write it as function(value, rng), and draw "
    "from that NumPy generator, or with torch.rand, torch.randint and similar functions"
)


class _GlobalGenerator(NamedTuple):
    name: str
    get_state: Callable[[], object]
    draw: Callable[[], object]


_GLOBAL_GENERATORS = (
    _GlobalGenerator("Python's random module", random.getstate, random.random),
    _GlobalGenerator(
        "NumPy's global generator",
        lambda: pickle.dumps(np.random.get_state(legacy=False)),  # noqa: NPY002
        np.random.random,
    ),
    _GlobalGenerator(
        "torch's global generator",
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda: torch.rand(1, device="cpu"),
    ),
)


class _NondeterminismError(ValueError):
    """A function's result depends on more than its input and the row's generators."""


class SeededFunction:
    """Calls `function(value, rng)` or `function(value)` with random numbers derived from a row.

    Args:
        option: The loader's argument that gave `function`, for error messages.
        takes_images: Whether the values are images, which torchvision needs as PIL images.
        rows_per_call: The number of rows in one value.
        rng_stream: Which of a row's independent generators the function gets.
    """

    def __init__(
        self,
        option: str,
        function: Callable[..., Any],
        *,
        takes_images: bool = False,
        rows_per_call: int = 1,
        rng_stream: int = 0,
    ) -> None:
        function = adapt_sequential(function) if takes_images else function
        self._option, self._function, self._rows_per_call = option, function, rows_per_call
        self._rng_stream = rng_stream
        self._takes_rng = _accepts_rng(function)
        self._takes_pil = takes_images and is_torchvision_transform(function)

    def __call__(self, value: Any, key: RowKey) -> Any:
        """Map `value`. Some values are mapped twice: any row may reach a hidden generator first."""
        if (key.row_id // self._rows_per_call + key.epoch + 1) % _CHECK_INTERVAL:
            return self._call_once(value, key)
        return self._call_twice(value, key)

    def run_trial(self, values: Iterable[Any]) -> Iterator[Any]:
        """Yield the results for those of the sample `values` on which the function succeeds.

        Raises:
            ValueError: If two calls give different results, or if it seeds a global generator.
        """
        first_value, states = None, [generator.get_state() for generator in _GLOBAL_GENERATORS]
        for row_id, value in enumerate(values):
            if row_id == 0:
                first_value = copy.deepcopy(value)
            try:
                yield self._call_twice(value, RowKey(0, 0, row_id))
            except _NondeterminismError:
                raise
            except Exception:  # Filters may exclude the row. If not, the pass raises the error.
                continue
        # The check draws. In another thread, that could shift the draws of a training loop.
        if threading.current_thread() is threading.main_thread():
            for generator, state in zip(_GLOBAL_GENERATORS, states, strict=True):
                if generator.get_state() != state:
                    self._check_no_reseeding(first_value, generator)

    def _call_once(self, value: Any, key: RowKey) -> Any:
        value = convert_to_pil(value) if self._takes_pil else ensure_writable(value)
        seed = key.to_bytes(self._rng_stream)
        with TorchGeneratorMode(seed):
            if self._takes_rng:
                return self._function(value, create_generator(seed))
            return self._function(value)

    def _call_twice(self, value: Any, key: RowKey) -> Any:
        """Compare two calls on the same memory, since BLAS's rounding depends on alignment."""
        value = ensure_writable(value)
        arrays = list(_iter_writable_arrays(value))
        originals, views = copy.deepcopy(arrays), {id(array): array[...] for array in arrays}
        first = _to_comparable(self._call_once(copy.deepcopy(value, views), key))
        for array, original in zip(arrays, originals, strict=True):
            array[...] = original
        second = self._call_once(value, key)
        if _to_comparable(second) != first:
            raise _NondeterminismError(
                f"{self._option} gave two results for one row: it uses Python's random module, "
                "np.random, a torch function without a generator argument (such as dropout), or "
                f"a generator or other state of its own, {_RNG_HINT}"
            )
        return second

    def _check_no_reseeding(self, value: Any, generator: _GlobalGenerator) -> None:
        """Raise if the function seeds `generator`, on which threads would then race.

        Only seeding returns a generator to an earlier state, so other threads' draws cannot
        cause this error.
        """
        states = []
        for _ in range(2):
            generator.draw()
            with suppress(Exception):
                self._call_once(copy.deepcopy(value), RowKey(0, 0, 0))
            states.append(generator.get_state())
        if states[0] == states[1]:
            raise _NondeterminismError(
                f"{self._option} seeds {generator.name}, which all threads share, {_RNG_HINT}"
            )


def _accepts_rng(function: Callable[..., Any]) -> bool:
    if isinstance(function, np.ufunc):  # A unary ufunc's second argument is `out`.
        return function.nin > 1
    is_module = isinstance(function, torch.nn.Module)
    try:
        signature = inspect.signature(function.forward if is_module else function)  # type: ignore[attr-defined]
    except ValueError:  # Some C functions have no signature.
        return True
    try:
        bound = signature.bind_partial("value", "rng")
    except TypeError:
        return False
    # torchvision's `forward(*inputs)` would treat the generator as a second image.
    return not is_module or "rng" in bound.arguments.values()


def ensure_writable(value: Any) -> Any:
    """Return a writable copy of a read-only array, and any other value unchanged."""
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        return value.astype(value.dtype.newbyteorder("="), order="C")
    return value


def _iter_writable_arrays(value: Any) -> Iterator[Any]:
    """Yield the tensors and writable arrays in `value`, at any depth."""
    if torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.flags.writeable):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_writable_arrays(item)


def _to_comparable(value: Any) -> Any:
    """Copy the numbers and strings in `value` to a structure that `==` can compare."""
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, Mapping):
        return [(key, _to_comparable(item)) for key, item in value.items()]
    if (array := to_numeric_array(value)) is not None:
        return array.shape, array.tobytes()
    return list(map(_to_comparable, value)) if isinstance(value, list | tuple) else type(value)
