"""Find the children in a nesting of dicts, lists and tuples, and give batches the same shape."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

MAX_DEPTH = 32


class Nesting:
    """The shape of a collection of children. Pickled loaders refer to this class by name.

    Attributes:
        names: Each child's path, such as `iterables['a'][0]`, in flat order.
    """

    def __init__(self, shape: Any) -> None:
        """`shape` is a nesting of containers whose leaves are all `None`."""
        self._shape = shape
        self.names = [name for name, _ in _iterate_leaves(shape, shape, "iterables")]
        self._builder = _create_builder(shape)

    def unflatten(self, *values: Any) -> Any:
        """Nest `values`, one per child in flat order, in this shape."""
        return self._builder(iter(values))

    def __reduce__(self) -> tuple[Any, ...]:
        return Nesting, (self._shape,)

    def flatten(self, values: Any, name: str) -> list[Any]:
        """Return one value per child from `values`, the argument `name` with this shape."""
        return [value for _, value in _iterate_leaves(self._shape, values, name)]


def split_iterables(iterables: Any) -> tuple[Nesting, list[Any]]:
    """Separate a collection into its shape and its children."""
    children: list[Any] = []
    return Nesting(_extract_shape(iterables, children, 0)), children


def _extract_shape(node: Any, children: list[Any], depth: int) -> Any:
    item_depth = _increment_depth(depth)
    if not _is_collection(node, item_depth):
        children.append(node)
        return None
    if isinstance(node, Mapping):
        return _get_constructor(node)(
            {key: _extract_shape(item, children, item_depth) for key, item in node.items()}
        )
    return _get_constructor(node)([_extract_shape(item, children, item_depth) for item in node])


def is_scalar_type(value_type: type) -> bool:
    """Return whether `value_type` is not iterable, or is a string type."""
    iterable = hasattr(value_type, "__iter__") or hasattr(value_type, "__getitem__")
    return not iterable or issubclass(value_type, (str, bytes))


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


def _get_array_signature(value: Any) -> object:
    if not _is_array(value):
        return None
    dtype = getattr(value, "dtype", None)
    return getattr(value, "ndim", None), getattr(dtype, "kind", dtype)  # Ignores string width.


def _is_sequence(value: Any) -> bool:
    # Other subclasses may iterate in their own way, so they are loaders.
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields"))


def _is_collection(node: Any, depth: int) -> bool:
    if isinstance(node, Mapping):
        return bool(node)
    if not _is_sequence(node) or all(map(is_scalar_type, set(map(type, node)))):
        return False
    return not all(_is_batch(item, depth) for item in node)


def _is_batch(value: Any, depth: int) -> bool:
    """Return whether a list's item is a collated batch, rather than one or more children."""
    if _is_array(value) or is_scalar_type(type(value)):
        return True
    if type(value) is list:
        # Unlike a list of batches, a DataLoader's [input, target] has dissimilar tensors.
        return len(set(map(_get_array_signature, value))) > 1 and all(map(_is_data, value))
    if isinstance(value, Mapping):
        parts = value.values()
    elif _is_sequence(value) and not all(map(is_scalar_type, map(type, value))):
        parts = value
    else:
        return False
    return any(_is_batch(part, _increment_depth(depth)) for part in parts) and all(
        map(_is_data, parts)
    )


def _is_data(value: Any) -> bool:
    is_container = isinstance(value, (Mapping, list, tuple))
    return is_container or _is_array(value) or is_scalar_type(type(value))


def _increment_depth(depth: int) -> int:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"iterables is nested more than {MAX_DEPTH} levels deep; "
            "flatten it, and check that it does not contain itself"
        )
    return depth + 1


def _get_constructor(node: Any) -> Callable[[Any], Any]:
    """Return a function that converts a dict or list of items to the type of `node`."""
    if isinstance(node, defaultdict):
        return partial(defaultdict, node.default_factory)
    if isinstance(node, Mapping):
        return OrderedDict if isinstance(node, OrderedDict) else dict
    return getattr(node, "_make", type(node))


def _iterate_leaves(shape: Any, values: Any, name: str) -> Iterator[tuple[str, Any]]:
    if shape is None:
        yield name, values
        return
    keys: Any
    if isinstance(shape, dict):
        keys, expected = shape, f"a dict with the keys {list(shape)}"
        is_match = isinstance(values, Mapping) and values.keys() == shape.keys()
    else:
        keys, expected = range(len(shape)), f"a list of {len(shape)}"
        is_match = isinstance(values, (list, tuple)) and len(values) == len(shape)
    if not is_match:
        raise ValueError(f"{name} is {values!r}; to match iterables, make it {expected}")
    for key in keys:
        yield from _iterate_leaves(shape[key], values[key], f"{name}[{key!r}]")


def _create_builder(shape: Any) -> Callable[[Iterator[Any]], Any]:
    """Return a function that fills `shape` with the next values of an iterator."""
    if shape is None:
        return next
    construct = _get_constructor(shape)
    if isinstance(shape, dict):
        entries = [(key, _create_builder(item)) for key, item in shape.items()]
        return lambda values: construct({key: build(values) for key, build in entries})
    items = list(map(_create_builder, shape))
    return lambda values: construct([build(values) for build in items])
