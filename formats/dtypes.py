"""Element types."""

import math
import struct
from enum import Enum
from importlib import import_module

from ocannlc.formats.errors import InputError, suggestion

Number = bool | int | float


class DType(Enum):
    """An element type. Its value is the name that users write."""

    F16 = "f16"
    BF16 = "bf16"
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
        kind = name.rstrip("0123456789")
        self.is_float = kind in ("f", "bf")
        self.is_integer = kind in ("i", "u")
        self.is_signed = self.is_float or kind == "i"
        self.size = int(name[len(kind) :] or 8) // 8
        # A narrow type is only stored, moved and cast. Arithmetic widens it first.
        self.is_narrow = self.is_float and self.size < 4
        self.numpy_name = name.replace(kind, {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}.get(kind, kind))

    @property
    def numpy(self) -> str:
        """A name that NumPy knows."""
        if self is DType.BF16:
            import_module("ml_dtypes")
        return self.numpy_name

    @property
    def widened(self) -> "DType":
        return DType.F32 if self.is_narrow else self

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
        if self is DType.BF16:
            (bits,) = struct.unpack("<I", struct.pack("<f", DType.F32.convert(value)))
            upper = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0
            return float(struct.unpack("<f", struct.pack("<HH", 0, upper))[0])
        if self.is_float:
            try:
                code = "<f" if self is DType.F32 else "<e"
                return float(struct.unpack(code, struct.pack(code, value))[0])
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
        if self is DType.BF16:
            return b"".join(struct.pack("<f", self.convert(value))[2:] for value in values)
        if self.is_integer:
            code = {1: "b", 2: "h", 4: "i", 8: "q"}[self.size]
            code = code if self.is_signed else code.upper()
        else:
            code = {1: "?", 2: "e", 4: "f", 8: "d"}[self.size]
        return struct.pack(f"<{len(values)}{code}", *map(self.convert, values))


BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in DType}
BY_NAME = {str(dtype): dtype for dtype in DType}


def parse_dtype(given: object) -> DType:
    """One of ours or of NumPy's, or its name."""
    name = given.__name__ if isinstance(given, type) else str(given)
    if found := BY_NAME.get(name) or BY_NUMPY_NAME.get(name):
        return found
    raise InputError(f"unknown element type {name!r}{suggestion(name, BY_NAME)}")
