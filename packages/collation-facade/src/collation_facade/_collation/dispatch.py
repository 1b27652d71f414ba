"""Choose how to collate a field's values, from the type of the first one."""

import datetime
import enum
import os
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .._utils.containers import get_container_kind, get_fields
from .stacking import stack_arrays, stack_floats, stack_ints, stack_scalars, stack_tensors

Handler = Callable[[Any], Any]

# A container's handler returns (key, column) pairs. A column is a list or a tuple exactly where it
# is one in torch, because columns of strings reach the batch unchanged.


def _split_by_key(values: Sequence[Any]) -> Any:
    return [(key, [value[key] for value in values]) for key in values[0]]


def _split_by_index(values: Sequence[Any]) -> Any:
    return enumerate(list(zip(*values, strict=True)))


def _split_by_name(values: Sequence[Any]) -> Any:
    names = values[0]._fields
    return zip(names, [tuple(map(itemgetter(i), values)) for i in range(len(names))], strict=True)


def _split_by_attribute(values: Sequence[Any]) -> Any:
    return [(name, list(map(attrgetter(name), values))) for name in get_fields(values[0])]


def _keep_values(values: Sequence[Any]) -> Sequence[Any]:
    return values


# The first match wins: a bool is an int, and a NumPy float64 is a float.
_LEAF_HANDLERS: tuple[tuple[tuple[type, ...], Handler], ...] = (
    ((torch.Tensor,), stack_tensors),
    ((np.ndarray,), stack_arrays),
    ((np.datetime64, np.timedelta64), _keep_values),
    ((bool, np.bool_, np.number), stack_scalars),
    ((float,), stack_floats),
    ((int,), stack_ints),
    ((str, bytes, type(None), Decimal, os.PathLike, uuid.UUID, enum.Enum), _keep_values),
    ((datetime.date, datetime.time, datetime.timedelta), _keep_values),
)
_CONTAINER_HANDLERS: dict[str, Handler] = {
    "mapping": _split_by_key,
    "named tuple": _split_by_name,
    "sequence": _split_by_index,
    "record": _split_by_attribute,
}


@lru_cache(maxsize=1024)
def get_handler(cls: type) -> tuple[Handler, bool]:
    """Return the handler for values of type `cls`, and whether they are leaves."""
    for types, handler in _LEAF_HANDLERS:
        if issubclass(cls, types):
            return handler, True
    kind = get_container_kind(cls)
    # torch accepts a few more sequence types, such as `range`, and rejects the rest.
    return (default_collate, True) if kind == "value" else (_CONTAINER_HANDLERS[kind], False)
