"""Read the fields of any container, and build a new container of the same type.

collation-facade, core-runner and io-petastorm-adaptor hold identical copies of this file.
"""

import copy
import dataclasses
from array import array
from collections import UserString
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Literal

ContainerKind = Literal["mapping", "named tuple", "sequence", "record", "value"]

_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range, array, UserString)


@lru_cache(maxsize=1024)
def get_container_kind(cls: type) -> ContainerKind:
    """Classify `cls`. "record" is a dataclass or namespace, and "value" is not a container."""
    if issubclass(cls, Mapping):
        return "mapping"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "named tuple"
    if issubclass(cls, Sequence) and not issubclass(cls, _FLAT_SEQUENCES):
        return "sequence"
    if dataclasses.is_dataclass(cls) or issubclass(cls, SimpleNamespace):
        return "record"
    return "value"


def is_container(node: Any) -> bool:
    return get_container_kind(node.__class__) != "value"


def get_fields(node: Any) -> Mapping[Any, Any]:
    """Return the children of `node` by key, attribute name or index."""
    kind = get_container_kind(node.__class__)
    if kind == "mapping":
        return node  # type: ignore[no-any-return]
    if kind == "named tuple":
        return dict(zip(node._fields, node, strict=True))
    if kind == "sequence":
        return dict(enumerate(node))
    # Include undeclared attributes, or a batch would inherit those of its first sample.
    fields = dict(getattr(node, "__dict__", ()))
    fields.pop("__orig_class__", None)  # Set by `Sample[int](...)`.
    if not hasattr(node, "__slots__"):
        return fields
    slots = {
        name: getattr(node, name)
        for name in _get_field_names(node.__class__)
        if hasattr(node, name)
    }
    return slots | fields


def rebuild_container(node: Any, fields: dict[Any, Any]) -> Any:
    """Return a container of `node`'s type with `fields`, or a dict or list if that type fails."""
    cls = node.__class__
    if cls is dict:
        return fields
    if cls is list or cls is tuple:
        return cls(fields.values())
    kind = get_container_kind(cls)
    if kind == "named tuple":
        return tuple.__new__(cls, fields.values())
    if kind == "record":
        # Bypass the constructor, whose checks and conversions expect one sample.
        if hasattr(node, "__slots__"):
            record = copy.copy(node)
            for name, value in fields.items():
                object.__setattr__(record, name, value)
        else:
            record = cls.__new__(cls)
            vars(record).update(fields)
        return record
    plain = fields if kind == "mapping" else list(fields.values())
    try:
        if not isinstance(node, MutableMapping | MutableSequence):
            return cls(plain)
        clone = _clone(node)
        for key, value in fields.items():
            clone[key] = value
    except TypeError:
        return plain
    return clone


@lru_cache(maxsize=1024)
def _get_field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _clone(node: Any) -> Any:
    if isinstance(node, dict | list) or hasattr(node, "__copy__"):
        return copy.copy(node)
    # A shallow copy would share the backing storage, so writes would modify `node`.
    return copy.deepcopy(node, {id(child): child for child in get_fields(node).values()})
