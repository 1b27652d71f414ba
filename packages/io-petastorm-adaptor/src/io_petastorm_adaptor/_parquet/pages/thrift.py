"""Encodes and decodes Thrift's compact protocol, which Parquet uses for all its metadata.

A struct is a dict that is keyed by field id.
"""

from collections.abc import Set
from typing import Any

Struct = dict[int, Any]
Path = tuple[int, ...]  # Field ids, and indexes where it passes through a list of structs.
RAW = 0  # A struct in a list also has its encoded bytes, under this unused field id.

_TRUE, _FALSE, _I8, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _, _STRUCT = range(1, 13)
_LONG_LIST = 15
_MAX_DEPTH = 32


class Long(int):
    """An integer that is written as an i64. Others are i32."""


class Encoded(bytes):
    """A struct that is already encoded."""


PLACEHOLDER = -(2**63)
LONG_PLACEHOLDER = Long(PLACEHOLDER)
_TYPES = {int: _I32, Long: _I64, bytes: _BINARY, list: _LIST, dict: _STRUCT}
_TYPES |= {Encoded: _STRUCT, bool: _TRUE}


def decode(data: bytes, last_field: int | None = None) -> tuple[Struct, int]:
    """Return the struct at the start of `data`, up to `last_field`, and its encoded size.

    Raises:
        EOFError: If the struct extends past the end of `data`.
        OSError: If the struct is corrupt.
    """
    try:
        return _decode_struct(data, 0, 0, last_field)
    except IndexError:
        raise EOFError from None


def encode(value: Any) -> bytes:
    """Encode `value`. Lists must not be empty, and field ids must ascend in steps below 16."""
    if isinstance(value, dict):
        encoded, previous_id = bytearray(), 0
        for field_id, field in value.items():
            if (field_type := _TYPES[type(field)]) == _TRUE:
                encoded.append(field_id - previous_id << 4 | (_TRUE if field else _FALSE))
            else:
                encoded.append(field_id - previous_id << 4 | field_type)
                encoded += encode(field)
            previous_id = field_id
        return bytes(encoded) + b"\0"
    if isinstance(value, int):
        return encode_integer(value)
    if isinstance(value, bytes):
        return value if isinstance(value, Encoded) else encode_varint(len(value)) + value
    header = bytes([min(len(value), _LONG_LIST) << 4 | _TYPES[type(value[0])]])
    length = encode_varint(len(value)) if len(value) >= _LONG_LIST else b""
    return b"".join([header, length, *map(encode, value)])


def create_template(struct: Struct) -> bytes:
    """Encode `struct` for the `%` operator, which replaces each placeholder in order."""
    return encode(struct).replace(b"%", b"%%").replace(encode(PLACEHOLDER), b"%b")


def remove_fields(data: bytes, paths: Set[Path]) -> bytes:
    """Return the struct that `data` begins with, without the fields that `paths` lead to.

    All other values are copied, since `decode` does not keep the types that `encode` would need.
    """
    parents = {path[:length] for path in paths for length in range(len(path))}
    output = bytearray()

    def copy_value(offset: int, value_type: int, path: Path) -> int:
        if path not in parents:
            end = _skip_value(data, offset, value_type)
            output.extend(data[offset:end])
            return end
        if value_type == _LIST:
            length, item_type, end = _read_list_header(data, offset)
            output.extend(data[offset:end])
            for index in range(length):
                end = copy_value(end, item_type, (*path, index))
            return end
        field_id = 0
        while byte := data[offset]:
            delta, field_type = divmod(byte, 16)
            field_id, offset = (
                (field_id + delta, offset + 1) if delta else _decode_zigzag(data, offset + 1)
            )
            if (*path, field_id) in paths:
                offset = _skip_value(data, offset, field_type)
            else:  # With its id in full, as the preceding field may be gone.
                output.extend(bytes([field_type]) + encode(field_id))
                offset = copy_value(offset, field_type, (*path, field_id))
        output.append(0)
        return offset + 1

    copy_value(0, _STRUCT, ())
    return bytes(output)


def _skip_value(data: bytes, offset: int, field_type: int) -> int:
    """Return the offset after a field's value. A boolean's is part of the field's header."""
    return (
        offset if field_type in (_TRUE, _FALSE) else _decode_value(data, offset, field_type, 0)[1]
    )


def encode_integer(number: int) -> bytes:
    return encode_varint(2 * number if number >= 0 else ~(2 * number))


def encode_varint(number: int) -> bytes:
    encoded = []
    while number >= 128:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


def _decode_struct(
    data: bytes, offset: int, depth: int, last_field: int | None = None
) -> tuple[Struct, int]:
    """Decode a struct. Common types are inlined, as a row group may have thousands of pages."""
    fields: Struct = {}
    field_id = 0
    while field_id != last_field and (byte := data[offset]):
        delta, field_type, offset = byte >> 4, byte & 15, offset + 1
        if delta:
            field_id += delta
        else:
            field_id, offset = _decode_zigzag(data, offset)
        if _I16 <= field_type <= _I64:
            value, offset = (
                (data[offset], offset + 1) if data[offset] < 128 else _decode_varint(data, offset)
            )
            fields[field_id] = ~(value >> 1) if value & 1 else value >> 1
        elif field_type == _BINARY and (length := data[offset]) < 128:
            fields[field_id], offset = data[offset + 1 : offset + 1 + length], offset + 1 + length
        elif field_type in (_TRUE, _FALSE):
            fields[field_id] = field_type == _TRUE
        else:
            fields[field_id], offset = _decode_value(data, offset, field_type, depth)
    return fields, offset + 1


def _decode_value(data: bytes, offset: int, field_type: int, depth: int) -> tuple[Any, int]:
    if _I16 <= field_type <= _I64:
        return _decode_zigzag(data, offset)
    if field_type in (_TRUE, _FALSE, _I8):
        return data[offset], offset + 1
    if field_type in (_BINARY, _DOUBLE):
        length, offset = _decode_varint(data, offset) if field_type == _BINARY else (8, offset)
        return data[offset : offset + length], offset + length
    if depth > _MAX_DEPTH or field_type not in (_LIST, _SET, _STRUCT):
        raise OSError("corrupt page header or index")
    if field_type == _STRUCT:
        return _decode_struct(data, offset, depth + 1)
    length, field_type, offset = _read_list_header(data, offset)
    items = []
    for _ in range(length):
        item, end = _decode_value(data, offset, field_type, depth + 1)
        items.append(item | {RAW: Encoded(data[offset:end])} if field_type == _STRUCT else item)
        offset = end
    return items, offset


def _read_list_header(data: bytes, offset: int) -> tuple[int, int, int]:
    """Return a list's length, its item type and the offset of its first item."""
    length, item_type = divmod(data[offset], 16)
    length, offset = (
        _decode_varint(data, offset + 1) if length == _LONG_LIST else (length, offset + 1)
    )
    return length, item_type, offset


def _decode_zigzag(data: bytes, offset: int) -> tuple[int, int]:
    number, offset = _decode_varint(data, offset)
    return ~(number >> 1) if number & 1 else number >> 1, offset


def _decode_varint(data: bytes | memoryview, offset: int) -> tuple[int, int]:
    """Return the unsigned integer at `offset`, and the offset after it."""
    if data[offset] < 128:
        return data[offset], offset + 1
    value = 0
    for shift in range(0, 70, 7):
        byte, offset = data[offset], offset + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, offset
    raise OSError("corrupt page header or index")
