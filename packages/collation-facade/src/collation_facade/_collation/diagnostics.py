"""Build the error for a field that could not be collated. This runs only after a failure."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from .._utils.containers import get_container_kind, get_fields
from .._utils.nesting import FieldPath, describe_field

_STACKABLE = (torch.Tensor, np.ndarray, np.number, np.bool_, Number)


def diagnose_containers(values: Sequence[Any], path: FieldPath, error: Exception) -> Exception:
    """Return the error for containers whose types, lengths or keys differ."""
    first = values[0]
    kind = get_container_kind(first.__class__)
    for sample_index, value in enumerate(values):
        if get_container_kind(value.__class__) != kind:
            return _create_type_error(values, sample_index, path)
        if kind == "sequence" and len(value) != len(first):
            return _create_shape_error(
                sample_index, (len(value),), 0, (len(first),), path, padded=False
            )
        if missing := [key for key in get_fields(first) if key not in get_fields(value)]:
            return ValueError(
                f"{describe_field((*path, missing[0]))} is in sample 0, but sample {sample_index} "
                f"has only {list(get_fields(value))}; give every sample the same fields"
            )
    return _create_generic_error(path, error)


def diagnose_values(
    values: Sequence[Any], path: FieldPath, error: Exception, *, padded: bool
) -> Exception:
    """Return the error for numbers, arrays or tensors that could not be stacked or padded."""
    allowed = (torch.Tensor, np.ndarray, list, tuple) if padded else _STACKABLE
    first = values[0]
    reference: tuple[int, tuple[int, ...]] | None = None
    for sample_index, value in enumerate(values):
        shape = _get_shape(value)
        if padded and not (isinstance(value, allowed) and shape):
            return TypeError(
                f"{describe_field(path)} is {value!r:.60} in sample {sample_index}; only tensors, "
                "arrays and lists of numbers with a first dimension can be padded"
            )
        if not isinstance(value, allowed) or (padded and _is_tensor(value) != _is_tensor(first)):
            return _create_type_error(values, sample_index, path)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return ValueError(
                f"{describe_field(path)} is {value} in sample {sample_index}, which int64 cannot "
                "hold; give it as a string, a Decimal or a NumPy uint64"
            )
        if padded and not shape[0]:
            continue
        reference = reference or (sample_index, shape)
        if (shape[1:] != reference[1][1:]) if padded else (shape != reference[1]):
            return _create_shape_error(sample_index, shape, *reference, path, padded=padded)
    return _create_generic_error(path, error)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _get_shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *_get_shape(value[0])) if value else (0,)
    return () if isinstance(value, Mapping) else tuple(getattr(value, "shape", ()))


def _create_type_error(values: Sequence[Any], sample_index: int, path: FieldPath) -> Exception:
    return TypeError(
        f"{describe_field(path)} is of type {type(values[sample_index]).__name__} in sample "
        f"{sample_index}, but {type(values[0]).__name__} in sample 0; give it one type in all "
        "samples"
    )


def _create_shape_error(
    sample_index: int,
    shape: FieldPath,
    first_index: int,
    first_shape: FieldPath,
    path: FieldPath,
    *,
    padded: bool,
) -> Exception:
    hint = "give it one shape in all samples"
    if padded:
        hint = "only the first dimension is padded, so make the others equal"
    elif shape and first_shape and shape[1:] == first_shape[1:]:
        name = path[0] if len(path) == 1 else path
        hint += f", or pad it with Collator(pad={{{name!r}: 0}})"
    return ValueError(
        f"{describe_field(path)} has shape {shape} in sample {sample_index}, but {first_shape} in "
        f"sample {first_index}; {hint}"
    )


def _create_generic_error(path: FieldPath, error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"{describe_field(path)} cannot be collated: {error}")
