"""Collate a list of samples into one batch, field by field."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map  # torch documents this path.

from .._utils.containers import get_container_kind, rebuild_container
from .._utils.nesting import (
    RECURSION_MESSAGE,
    FieldPath,
    describe_field,
    format_path,
    normalize_field_name,
)
from .diagnostics import diagnose_containers, diagnose_values
from .dispatch import get_handler
from .padding import pad_rows

Rule = Callable[[list[Any]], Any]

_BUILTIN_TORCH_RULES = {
    types: function
    for types, function in default_collate_fn_map.items()
    if getattr(function, "__module__", None) == default_collate.__module__
}
_COLLATION_ERRORS = (
    TypeError,
    ValueError,
    RuntimeError,
    LookupError,
    AttributeError,
    OverflowError,
)


def collate(samples: Iterable[Any]) -> Any:
    """Collate `samples` into one batch, as torch's `default_collate` does, but faster.

    Wherever that function succeeds, the values, dtypes and containers are the same. In addition,
    a dataclass becomes one object of its class, and Decimals, paths, dates, UUIDs, enums, arrays
    of text and fields that hold a `None` stay as they are, one entry per sample, like strings.

    Raises:
        ValueError: If shapes or keys differ. The message names the field and the sample.
        TypeError: If types differ, or one is unknown.

    Examples:
        >>> collate([{"id": 1, "name": "ox"}, {"id": 2, "name": None}])
        {'id': tensor([1, 2]), 'name': ['ox', None]}
    """
    return _collate_samples(samples, None)


class Collator:
    """`collate` with padding and rules for custom types. It is picklable if its rules are.

    Args:
        pad: Maps a field to the value that pads it along its first dimension. A nested field is
            named `"outer.inner"` or `("outer", "inner")`, a tuple's item by its position, and the
            sample itself by `()`. In a mapping, the lengths are added as the entry
            `NAME_lengths`. Elsewhere the field becomes a `Padded(values, lengths)`.
        rules: Maps a type to a function from a list of such values to their batch. A rule applies
            at any depth and to subclasses, and takes precedence over the built-in ones.

    Examples:
        >>> batch = Collator(pad={"ids": 0})([{"ids": [7, 8]}, {"ids": [9]}])
        >>> batch["ids"].tolist(), batch["ids_lengths"].tolist()
        ([[7, 8], [9, 0]], [2, 1])
    """

    def __init__(
        self, *, pad: Mapping[Any, float] | None = None, rules: Mapping[type, Rule] | None = None
    ) -> None:
        if not isinstance(pad, Mapping | None):
            raise TypeError(f"pad is {pad!r}; map each field to its value, as in {{'tokens': 0}}")
        if not isinstance(rules, Mapping | None):
            raise TypeError(f"rules is {rules!r}; map each type to a function")
        self._padding_values = {
            normalize_field_name(name): padding_value for name, padding_value in (pad or {}).items()
        }
        self._rules = dict(rules or {})
        for name, padding_value in self._padding_values.items():
            if not isinstance(padding_value, Real):
                raise TypeError(f"pad maps {name!r} to {padding_value!r}; it must be a number")
        for cls, rule in self._rules.items():
            if not isinstance(cls, type) or not callable(rule):
                raise TypeError(f"rules maps {cls!r} to {rule!r}; map a type to a function")

    def __call__(self, samples: Iterable[Any]) -> Any:
        """Collate `samples` into one batch."""
        if not self._padding_values and not self._rules:
            return _collate_samples(samples, None)
        context = _CollationContext(self._padding_values, self._rules)
        batch = _collate_samples(samples, context)
        if len(context.padded) < len(self._padding_values):
            raise ValueError(
                f"pad names {sorted(self._padding_values.keys() - context.padded)}, but the "
                f"samples' fields are {[name for name in context.visited if name]!r:.500}; fix or "
                "remove the name"
            )
        return batch


class _CollationContext:
    """A `Collator`'s settings, and the fields that were visited and padded in one batch."""

    __slots__ = ("pad", "padded", "rules", "visited")

    def __init__(self, pad: dict[str, float], rules: dict[type, Rule]) -> None:
        self.pad, self.rules = pad, rules
        self.visited: list[str] = []
        self.padded: set[str] = set()


def _collate_samples(samples: Iterable[Any], context: _CollationContext | None) -> Any:
    values = samples if isinstance(samples, (list, tuple)) else _to_sample_list(samples)
    if not values:
        raise ValueError("there are no samples to collate; pass at least one")
    if default_collate_fn_map != _BUILTIN_TORCH_RULES:
        context = context or _CollationContext({}, {})
        context.rules = _get_registered_torch_rules() | context.rules
    try:
        return _collate_field(values, (), context)
    except RecursionError:
        raise ValueError(RECURSION_MESSAGE) from None


def _get_registered_torch_rules() -> dict[type, Rule]:
    """Return rules that delegate each type added to `default_collate_fn_map` to torch."""
    return {
        cls: default_collate
        for types, function in default_collate_fn_map.items()
        if _BUILTIN_TORCH_RULES.get(types) is not function
        for cls in (types if isinstance(types, tuple) else (types,))
    }


def _to_sample_list(samples: Iterable[Any]) -> list[Any]:
    if isinstance(samples, Mapping | str | bytes):
        raise TypeError(f"samples is one {type(samples).__name__}; it must be a list of samples")
    return list(samples)


def _collate_field(
    values: Sequence[Any], path: FieldPath, context: _CollationContext | None
) -> Any:
    first = values[0]
    cls = first.__class__
    if context is not None:
        if context.pad:
            name = format_path(path)
            if name in context.pad:
                context.padded.add(name)
                return _pad_field(values, path, context.pad[name])
            context.visited.append(name)
        if context.rules and (rule := _find_rule(cls, context.rules)):
            return rule(list(values))

    handler, is_leaf = get_handler(cls)
    try:
        result = handler(values)
    except RecursionError:
        raise
    except _COLLATION_ERRORS as error:
        if any(value is None for value in values):
            if (
                context is not None
                and context.pad
                and any(n.startswith(f"{name}.") for n in context.pad)
            ):
                raise diagnose_containers(values, path, error) from error
            return values
        if handler is default_collate:
            raise TypeError(
                f"{describe_field(path)} is of type {cls.__name__}, which cannot be collated; "
                f"convert it, or add a rule, such as Collator(rules={{{cls.__name__}: list}})"
            ) from error
        if is_leaf:
            raise diagnose_values(values, path, error, padded=False) from error
        raise diagnose_containers(values, path, error) from error
    if is_leaf:
        return result

    fields = {}
    for key, column in result:
        fields[key] = _collate_field(column, (*path, key), context)
    if context is not None and context.padded and get_container_kind(cls) == "mapping":
        fields = _add_length_entries(fields, path, context)
    if cls is dict:
        return fields
    # torch turns tuples into lists, but keeps named ones.
    if cls is tuple or (isinstance(first, tuple) and get_container_kind(cls) == "sequence"):
        return list(fields.values())
    return rebuild_container(first, fields)


def _pad_field(values: Sequence[Any], path: FieldPath, padding_value: float) -> Any:
    try:
        return pad_rows(values, padding_value)
    except _COLLATION_ERRORS as error:
        raise diagnose_values(values, path, error, padded=True) from error


def _add_length_entries(
    fields: dict[Any, Any], path: FieldPath, context: _CollationContext
) -> dict[Any, Any]:
    """Replace each `Padded` in `fields` by the entries `NAME` and `NAME_lengths`."""
    prefix = f"{format_path(path)}." if path else ""
    result = {}
    for key, value in fields.items():
        if f"{prefix}{key}" not in context.padded:
            result[key] = value
        elif (lengths := f"{key}_lengths") not in fields:
            result[key], result[lengths] = value
        else:
            raise ValueError(
                f"padding {describe_field((*path, key))} adds {lengths!r}, which the samples "
                "already hold; rename or remove that field"
            )
    return result


def _find_rule(cls: type, rules: dict[type, Rule]) -> Rule | None:
    """Return the rule of the nearest base class of `cls`, else of an ABC that it satisfies."""
    for base, rule in rules.items():
        if issubclass(cls, base):
            return next((rules[ancestor] for ancestor in cls.__mro__ if ancestor in rules), rule)
    return None
