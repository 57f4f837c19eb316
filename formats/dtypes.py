"""Element types."""

import math
import struct
from enum import Enum

from ocannlc.formats.errors import InputError, UnsupportedError, suggestion

Number = bool | int | float


class DType(Enum):
    """An element type. Its value is the name that users write."""

    F32 = "f32"
    F64 = "f64"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    BOOL = "bool"

    def __init__(self, name: str) -> None:
        self.is_float = name[0] == "f"
        self.is_integer = name[0] in "iu"
        self.is_signed = name[0] in "fi"
        self.size = 1 if name == "bool" else int(name[1:]) // 8
        self.numpy = {"f": "float", "i": "int", "u": "uint", "b": "b"}[name[0]] + name[1:]

    # Members are unique, and Enum's own hash is a Python call.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return str(self.value)

    @property
    def lowest(self) -> Number:
        if self.is_float:
            return -math.inf
        return self.convert(-(1 << (8 * self.size - 1)) if self.is_signed else 0)

    @property
    def highest(self) -> Number:
        if self.is_float:
            return math.inf
        return self.convert((1 << (8 * self.size - self.is_signed)) - 1)

    def convert(self, value: Number) -> Number:
        """The value as a cell of this type holds it: rounded, or truncated and wrapped."""
        if self is DType.BOOL:
            return bool(value)
        if self is DType.F64:
            return float(value)
        if self is DType.F32:
            try:
                return float(struct.unpack("<f", struct.pack("<f", value))[0])
            except OverflowError:
                return math.copysign(math.inf, value)
        span = 1 << (8 * self.size)
        shift = span // 2 if self.is_signed else 0
        return (int(value) + shift) % span - shift

    def holds(self, value: Number) -> bool:
        """Whether the value is exactly one of this type's, Python type included."""
        if type(value) is not type(self.convert(0)):
            return False
        return value != value or self.convert(value) == value

    def pack(self, values: list[Number]) -> bytes:
        if self.is_integer:
            code = {1: "b", 2: "h", 4: "i", 8: "q"}[self.size]
            code = code if self.is_signed else code.upper()
        else:
            code = {1: "?", 4: "f", 8: "d"}[self.size]
        return struct.pack(f"<{len(values)}{code}", *map(self.convert, values))


BY_NUMPY_NAME = {dtype.numpy: dtype for dtype in DType}
BY_NAME = {str(dtype): dtype for dtype in DType}


_HALVES = ("f16", "bf16", "float16", "bfloat16", "half")


def parse_dtype(given: object) -> DType:
    """One of ours or of NumPy's, or its name."""
    name = given.__name__ if isinstance(given, type) else str(given)
    if found := BY_NAME.get(name) or BY_NUMPY_NAME.get(name):
        return found
    if name in _HALVES:
        raise UnsupportedError(f"the element type {name} is not supported; use f32")
    raise InputError(f"unknown element type {name!r}{suggestion(name, BY_NAME)}")
