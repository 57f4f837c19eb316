"""Element types."""

import math
import re
import struct
from enum import Enum
from importlib import import_module
from typing import NamedTuple

from ocannlc.formats.errors import InputError, suggestion

Number = bool | int | float


class Encoding(NamedTuple):
    """A narrow float's bits. The last two are patterns without a sign: what too large a value becomes, and NaN."""

    numpy_name: str
    fraction_bits: int
    bias: int
    overflow: int
    nan: int

    def size_of(self, bits: int) -> float:
        """The value of a pattern that has no sign."""
        if bits >= self.overflow:
            return math.inf if bits == self.overflow != self.nan else math.nan
        exponent = max(bits >> self.fraction_bits, 1)
        return math.ldexp(bits - (exponent - 1 << self.fraction_bits), exponent - self.bias - self.fraction_bits)

    def bits_of(self, size: float) -> int:
        """The nearest pattern to a value that has no sign. A tie goes to the even one."""
        if not math.isfinite(size):
            return self.overflow if size == size else self.nan
        exponent = max(math.frexp(size)[1] - 1 + self.bias, 1) if size else 1
        steps = round(math.ldexp(size, self.bias + self.fraction_bits - exponent))
        return min(steps + (exponent - 1 << self.fraction_bits), self.overflow)

    @property
    def largest(self) -> float:
        return self.size_of(self.overflow - 1)


_ENCODINGS = {
    "f16": Encoding("float16", 10, 15, 0x7C00, 0x7E00),
    "bf16": Encoding("bfloat16", 7, 127, 0x7F80, 0x7FC0),
    # It has no infinity.
    "e4m3": Encoding("float8_e4m3fn", 3, 7, 0x7F, 0x7F),
    "e5m2": Encoding("float8_e5m2", 2, 15, 0x7C, 0x7E),
}


class DType(Enum):
    """An element type. Its value is the name that users write."""

    E4M3 = "e4m3"
    E5M2 = "e5m2"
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
        # A narrow type is only stored, moved and cast. Arithmetic widens it first.
        self.is_narrow = name in _ENCODINGS
        self.is_integer = name[0] in "iu"
        self.is_float = not self.is_integer and name != "bool"
        self.is_signed = self.is_float or name[0] == "i"
        spelled_out = {"f": "float", "i": "int", "u": "uint"}.get(name[0], name[0]) + name[1:]
        self.numpy_name = _ENCODINGS[name].numpy_name if self.is_narrow else spelled_out
        self.size = int(bits[0]) // 8 if (bits := re.search(r"\d+", self.numpy_name)) else 1

    @property
    def encoding(self) -> Encoding:
        """The layout of a narrow type's bits."""
        return _ENCODINGS[self.value]

    @property
    def needs_ml_dtypes(self) -> bool:
        return self.is_narrow and self is not DType.F16

    @property
    def numpy(self) -> str:
        """A name that NumPy knows."""
        if self.needs_ml_dtypes:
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
        if self.is_narrow:
            # As in ml_dtypes, whose types are reached through f32.
            value = DType.F32.convert(value) if self.needs_ml_dtypes else value
            return math.copysign(self.encoding.size_of(self.encoding.bits_of(abs(value))), value)
        if self.is_float:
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

    def _cell(self, value: Number) -> bytes:
        if self.is_narrow:
            sign = 1 << 8 * self.size - 1 if math.copysign(1, value) < 0 else 0
            return (sign | self.encoding.bits_of(abs(value))).to_bytes(self.size, "little")
        if self.is_float:
            return struct.pack("<f" if self is DType.F32 else "<d", value)
        return int(value).to_bytes(self.size, "little", signed=self.is_signed)

    def pack(self, values: list[Number]) -> bytes:
        return b"".join(self._cell(self.convert(value)) for value in values)


BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in DType}
BY_NAME = {str(dtype): dtype for dtype in DType}


def parse_dtype(given: object) -> DType:
    """One of ours or of NumPy's, or its name."""
    name = given.__name__ if isinstance(given, type) else str(given)
    if found := BY_NAME.get(name) or BY_NUMPY_NAME.get(name):
        return found
    raise InputError(f"unknown element type {name!r}{suggestion(name, BY_NAME)}")
