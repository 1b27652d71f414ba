"""Read a pickle as plain data: nothing is imported, called or hashed.

A restricted `pickle.Unpickler` is not enough for a file from elsewhere. It allocates whatever a
length or a memo index declares, and hashing a crafted tuple stalls or crashes the interpreter.
Here each opcode does a constant amount of work on lists and records.
"""

import io
import pickletools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import six

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SHORT_SEQUENCES = {"EMPTY_LIST": 0, "EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """Represents a dict, a set, a global, or the result of calling a global."""

    name: str | None = None  # "module.name", for a global
    call: list[Any] = field(default_factory=list)  # the callable, then its arguments
    items: list[Any] = field(default_factory=list)  # for a mapping, alternating keys and values
    state: Any = None

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(map(six.ensure_text, self.items[::2]), self.items[1::2], strict=True))


def load(data: bytes) -> tuple[Any, set[str]]:
    """Return the value and the names of its globals. Tuples become lists, objects `Record`s."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    names: set[str] = set()

    for opcode, argument in _iterate_opcodes(data):
        marked: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            marked, stack = stack, outer_stacks.pop()
        match opcode.name:
            case "PROTO" | "FRAME" | "POP_MARK":
                pass
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "POP":
                stack.pop()
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "PUT" | "BINPUT" | "LONG_BINPUT" if argument < len(data):
                memo[argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "LIST" | "TUPLE":
                stack.append(marked)
            case "DICT" | "EMPTY_DICT" | "FROZENSET" | "EMPTY_SET":
                stack.append(Record(items=marked))
            case "APPEND" | "SETITEM" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                items = marked + _pop(stack, {"APPEND": 1, "SETITEM": 2}.get(opcode.name, 0))
                (stack[-1] if isinstance(stack[-1], list) else stack[-1].items).extend(items)
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if argument is not None else _pop(stack, 2)
                name = ".".join(six.ensure_text(part[:200]) for part in parts)
                names.add(name)
                stack.append(Record(name))
            case "REDUCE" | "NEWOBJ":
                stack.append(Record(call=_pop(stack, 2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name if name in _SHORT_SEQUENCES:
                stack.append(_pop(stack, _SHORT_SEQUENCES[name]))
            case name if _is_literal(opcode):
                stack.append(argument)
            case name:
                raise ValueError(f"the pickle opcode {name} is not allowed in a schema")
    return stack.pop(), names


def find_global_names(values: Iterable[Any]) -> set[str]:
    """Return the names of the globals that `values` refer to, at any depth."""
    names, seen, pending = set(), set(), list(values)
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, list):
            pending += value
        elif isinstance(value, Record):
            pending += [value.call, value.items, value.state]
            if value.name is not None:
                names.add(value.name)
    return names


def _iterate_opcodes(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, Any]]:
    """Like `pickletools.genops`, but Python 2's strings stay bytes, as they need not be ASCII."""
    stream = io.BytesIO(data)
    while (code := stream.read(1)) != b".":
        if code not in _OPCODES:
            raise ValueError(f"byte {stream.tell()} of {len(data)} is not a pickle opcode")
        opcode = _OPCODES[code]
        if opcode.name == "STRING":
            yield opcode, stream.readline()[1:-2].decode("unicode_escape").encode("latin-1")
        elif opcode.arg is None:
            yield opcode, None
        else:
            argument = opcode.arg.reader(stream)
            yield opcode, argument.encode("latin-1") if "STRING" in opcode.name else argument


def _is_literal(opcode: pickletools.OpcodeInfo) -> bool:
    """Return whether `opcode` only pushes its argument: a number, a string or bytes."""
    pushed = opcode.stack_after
    return bool(opcode.arg) and len(pushed) == 1 and pushed[0] is not pickletools.anyobject


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]
