"""Resolution of dotted names, such as `user.age`, through structs and lists of structs."""

from collections.abc import Callable, Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from .._utils.arrow_types import get_storage, get_storage_type, is_list
from .._utils.buffers import to_arrow_array
from .._utils.errors import make_unknown_name_error
from .arrays import compute_offsets, get_list_lengths, get_list_levels

FieldPath = tuple[str, ...]


def find_path(
    option: str, name: str, columns: Collection[str], get_type: Callable[[str], pa.DataType]
) -> FieldPath:
    """Resolve `name`, given in `option`, to a path. A column takes precedence over a field."""
    if name in columns:
        return (name,)
    column_name = name.partition(".")[0]
    paths = iter_paths((column_name,), get_type(column_name)) if column_name in columns else ()
    paths_by_name = {".".join(path): path for path in paths}
    if name not in paths_by_name:
        raise make_unknown_name_error(option, name, [*columns, *paths_by_name])
    return paths_by_name[name]


def get_top_level_names(names: Collection[str]) -> set[str]:
    """Return the top-level column names that `names` may refer to."""
    return {*names, *(name.partition(".")[0] for name in names)}


def iter_paths(path: FieldPath, data_type: pa.DataType) -> Iterator[FieldPath]:
    """Yield `path`, and the paths of the struct fields in `data_type` at any depth."""
    yield path
    for field in get_struct_fields(data_type):
        yield from iter_paths((*path, field.name), field.type)


def get_struct_fields(data_type: pa.DataType) -> list[pa.Field]:
    """Return the fields of a struct or of a list of structs, and none for any other type."""
    _, item = get_list_levels(data_type)
    return list(item) if pa.types.is_struct(item) else []


def get_field_type(data_type: pa.DataType, names: Sequence[str]) -> pa.DataType:
    """Return the type of the array that `get_field` returns."""
    if not names:
        return data_type
    if is_list(data_type := get_storage_type(data_type)):
        return pa.large_list(get_field_type(data_type.value_type, names))
    return get_field_type(data_type.field(names[0]).type, names[1:])


def get_field(array: pa.Array, names: Sequence[str]) -> pa.Array:
    """Return the nested field `names`, within the enclosing lists and null where a parent is."""
    if not names:
        return array
    if not is_list((array := get_storage(array)).type):
        return get_field(pc.struct_field(array, [array.type.get_field_index(names[0])]), names[1:])
    offsets = to_arrow_array(compute_offsets(get_list_lengths(array)))
    nulls = array.is_null() if array.null_count else None
    return pa.LargeListArray.from_arrays(offsets, get_field(array.flatten(), names), mask=nulls)
