"""Reads the data in a pickle without running any of it.

Nothing is imported: a global that the pickle names is looked up in a table of stand-ins, or
refused. A restricted `pickle.Unpickler` would not be enough. It allocates whatever a length field
asks for, hashes keys of any depth, and sets attributes on whatever the table returns.
"""

import io
import math
import pickletools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_MAX_STEPS = 1_000_000  # opcodes; a StyleGAN2 snapshot has tens of thousands
_MAX_DEPTH = 64

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8", "SHORT_BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NUMBER_TYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")


def unpickle(data: bytes | io.BytesIO, stand_ins: Mapping[str, object]) -> Any:
    """The value of a binary pickle. A stream is left just after it. Any failure is a ValueError.

    `stand_ins` maps "module.name" to what replaces that global. The pickle may call a stand-in
    many times with any arguments, so it should only record them. If it returns a dict, that dict
    receives the object's items and state.

    NumPy's numeric arrays become read-only views of the pickled bytes, its scalars become Python
    numbers, ordered dicts become dicts, and sets become lists. Values may be shared, so put a
    bound on any walk over them.
    """
    stream = data if isinstance(data, io.BytesIO) else io.BytesIO(data)
    if stream.read(1) != b"\x80":
        raise ValueError("it is not a binary pickle")
    stream.seek(-1, io.SEEK_CUR)

    machine = _Machine({**_STAND_INS, **stand_ins})
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.execute(opcode.name, argument)
        (value,) = machine.stack
    except _Refused as error:
        raise ValueError(str(error)) from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"the pickle is damaged or cut short near byte {stream.tell()}") from error
    _check_depth(value)
    return value


class _Refused(Exception):
    """The pickle may be undamaged, but asks for something that is not allowed."""


class _Unfinished:
    """An object that can only be made once its state has been read."""

    def __init__(self, finish: Callable[[Any], object]) -> None:
        self.finish = finish
        self.value: object = self


class _Machine:
    def __init__(self, stand_ins: Mapping[str, object]) -> None:
        self.stand_ins = stand_ins
        self.stack: list[Any] = []
        self.below_marks: list[list[object]] = []
        self.memo: dict[int, object] = {}
        self.steps = 0

    def execute(self, opcode: str, argument: Any) -> None:
        self._spend(1)
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case "BINSTRING":  # Python 2's text and bytes are one type; a long one is bytes
                stack.append(argument.encode("latin-1"))
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                value = self.memo[argument]
                stack.append(value.value if isinstance(value, _Unfinished) else value)
            case "MARK":
                self.below_marks.append(stack)
                self.stack = []
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET":
                items = self._take(int(opcode[-1]) if opcode[-1].isdigit() else None)
                self.stack.append(tuple(items))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1 if opcode == "APPEND" else None)
                list.extend(self.stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                dict.update(
                    self.stack[-1], zip(map(_checked_key, items[::2]), items[1::2], strict=True)
                )
            case "GLOBAL":
                stack.append(self._look_up(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._look_up(*self._take(2)))
            case "REDUCE" | "NEWOBJ":
                # Data is never callable, so this can only be a stand-in.
                function, arguments = self._take(2)
                self._spend(len(arguments))
                stack.append(function(*arguments))
            case "BUILD":
                stack.append(self._build(*self._take(2)))
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":  # a persistent id stands for itself
                pass
            case _:
                raise _Refused(f"the pickle is damaged, or uses the unsupported opcode {opcode}")

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > _MAX_STEPS:
            raise _Refused(f"the pickle takes more than {_MAX_STEPS:,} steps to read")

    def _take(self, count: int | None) -> list[Any]:
        """Pops this many values, or all since the last mark."""
        if count is not None:
            return [self.stack.pop() for _ in range(count)][::-1]
        items = self.stack
        self.stack = self.below_marks.pop()
        return items

    def _look_up(self, module: str, name: str) -> object:
        full_name = ".".join((module[:100], name[:100]))
        if full_name not in self.stand_ins:
            raise _Refused(
                f"the pickle names {full_name!r}, which is not allowed; nothing in it was run"
            )
        return self.stand_ins[full_name]

    def _build(self, target: object, state: object) -> object:
        if isinstance(target, _Unfinished):
            target.value = target.finish(state)
            return target.value
        if not (isinstance(target, dict) and isinstance(state, dict)):
            raise TypeError("the object or its state is not a dict")
        self._spend(len(state))
        target.update(state)
        return target


def _checked_key(key: object) -> object:
    """Other keys can be made to collide, or to take very long to hash."""
    short = isinstance(key, str | bytes) and len(key) <= 1000
    if not (key is None or short or (isinstance(key, int) and abs(key) < 2**32)):
        raise _Refused("the pickle has a dict key that is not a short string or a small integer")
    return key


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        unique = {id(x): x for x in level if isinstance(x, dict | list | tuple)}.values()
        if not unique:
            return
        level = [child for x in unique for child in (x.values() if isinstance(x, dict) else x)]
    raise ValueError(f"the pickle nests more than {_MAX_DEPTH} deep, or contains itself")


def _dtype(code: str, *_: object) -> _Unfinished:
    if not isinstance(code, str) or code not in _NUMBER_TYPES:
        raise _Refused(
            "the pickle holds a NumPy array of objects or text; only numbers are allowed"
        )
    return _Unfinished(lambda state: np.dtype(code).newbyteorder(">" if state[1] == ">" else "="))


def _array(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: str) -> np.ndarray:
    if not (
        isinstance(data, bytes | bytearray) and isinstance(dtype, np.dtype) and order in ("C", "F")
    ):
        raise TypeError("not the parts of an array")
    if (
        len(shape) > 32
        or any(type(side) is not int for side in shape)
        or len(data) != math.prod(shape) * dtype.itemsize
    ):
        raise ValueError("the shape does not fit the data")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if order == "F" else "C")


def _array_from_state(state: tuple[int, tuple[int, ...], np.dtype, bool, bytes]) -> np.ndarray:
    _, shape, dtype, fortran, data = state
    if isinstance(data, str) and len(data) < 256:  # short bytes from Python 2
        data = data.encode("latin-1")
    return _array(data, dtype, shape, "F" if fortran else "C")


_STAND_INS: dict[str, object] = {
    "builtins.set": lambda items=(): items,
    "collections.OrderedDict": lambda: {},
    "numpy.dtype": _dtype,
    "numpy.ndarray": None,  # only ever an argument of _reconstruct
    **{
        f"numpy.{core}.{name}": stand_in
        for core in ("core", "_core")  # NumPy 1 and 2
        for name, stand_in in {
            "multiarray._reconstruct": lambda *_: _Unfinished(_array_from_state),
            "multiarray.scalar": lambda dtype, data: _array(data, dtype, (), "C").item(),
            "numeric._frombuffer": _array,
        }.items()
    },
}
