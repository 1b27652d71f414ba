"""The children's samplers, as an object on which a trainer can call `set_epoch`."""

from collections.abc import Callable, Iterator
from typing import Any

SetEpoch = Callable[[int], None]


def attach_set_epoch(samplers: Any, set_epoch: SetEpoch, *, is_nested: bool) -> Any:
    """Return an object that equals `samplers` and has the method `set_epoch`."""
    if not is_nested:
        return _SamplerProxy(samplers, set_epoch)
    base_class = dict if isinstance(samplers, dict) else type(samplers)
    subclass: Any = type(base_class.__name__, (base_class,), {"set_epoch": staticmethod(set_epoch)})
    return getattr(subclass, "_make", subclass)(samplers)


class _SamplerProxy:
    """A proxy for the sampler of a single child, which may be `None`."""

    def __init__(self, sampler: Any, set_epoch: SetEpoch) -> None:
        self._sampler, self.set_epoch = sampler, set_epoch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self._sampler == other)

    def __hash__(self) -> int:
        return hash(self._sampler)

    def __bool__(self) -> bool:
        return self._sampler is not None

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)
