"""The base class of loaders that wrap one other loader."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

_STATE_MEMBERS = ("state_dict", "load_state_dict", "load_sharded_state")


class LoaderWrapper:
    """Provides `loader`, `flattened` and `shard`, and the state methods that `loader` supports."""

    @property
    def loader(self) -> Iterable[Any]:
        """The inner loader."""
        return self._loader

    @loader.setter
    def loader(self, loader: Iterable[Any]) -> None:
        if not hasattr(loader, "__iter__"):
            raise TypeError(f"loader is {loader!r:.80}; it must be an iterable of batches")
        self._loader = loader
        # Set instance attributes: from Python 3.12 on, the `isinstance` check with which Lightning
        # and `torch.distributed.checkpoint` detect stateful objects ignores `__getattr__`.
        members = self._get_state_methods(loader)
        for name in _STATE_MEMBERS:
            vars(self).pop(name, None)
            if name in members and not hasattr(type(self), name):  # An override takes precedence.
                setattr(self, name, members[name])
        self._configure_loader()

    def _configure_loader(self) -> None:
        """Configure the inner loader. Called each time that `loader` is set."""

    def _get_state_methods(self, loader: Any) -> dict[str, Any]:
        """Return the state methods that the wrapper offers when it wraps `loader`, by name."""
        return {name: getattr(loader, name) for name in _STATE_MEMBERS if hasattr(loader, name)}

    @property
    def flattened(self) -> list[Iterable[Any]]:
        """The inner loader, in a list of one. Setting it replaces that loader."""
        return [self.loader]

    @flattened.setter
    def flattened(self, loaders: Sequence[Iterable[Any]]) -> None:
        if not isinstance(loaders, list | tuple) or len(loaders) != 1:
            raise ValueError(
                f"flattened is set to {loaders!r:.200}; it must be a list of one loader"
            )
        self.loader = loaders[0]

    @property
    def shard(self) -> tuple[int, int] | None:
        """The inner loader's `(rank, world_size)` if it shards its data, else `None`."""
        shard = getattr(self.loader, "shard", None)
        return None if callable(shard) else shard  # Some datasets have a method of that name.


def get_epoch_setters(loader: object) -> list[Callable[[int], object]]:
    """Return `loader.set_epoch`, or else the `set_epoch` of its samplers and dataset."""
    if hasattr(loader, "set_epoch"):
        return [loader.set_epoch]
    parts = [getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
    parts.append(getattr(parts[1], "sampler", None))
    distinct: dict[int, Any] = {id(part): part for part in parts}
    return [part.set_epoch for part in distinct.values() if hasattr(part, "set_epoch")]
