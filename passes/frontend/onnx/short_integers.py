"""Integers of 4 and 2 bits. A file packs them in bytes, and a `Value` holds each in an i8 or a u8."""

from collections.abc import Sequence
from math import prod

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size
from ocannlc.passes.frontend.building.builder import Value, loops


def range_of(dtype: DType, bits: int) -> tuple[int, int]:
    least = -(1 << bits - 1) if dtype.is_signed else 0
    return least, least + (1 << bits) - 1


def marked(value: Value, bits: int | None) -> Value:
    """Records that a value has so few bits, which decides what is cast or quantized like it."""
    if not bits:
        return value
    # A cast to the type that a value has gives that very value, which must keep its own width.
    own = value.view(value.shape, loops("i", value.rank))
    own.builder.bits[own] = bits
    return own


def as_short(given: Value, bits: int | None, what: str) -> Value:
    """A caller's bytes, each of which must hold no more than so many bits."""
    if not bits:
        return given
    least, most = range_of(given.dtype, bits)
    message = f"{what} has {bits} bits, so it must hold numbers from {least} to {most}"
    return marked(given.requiring(wrapped(given, bits).apply("eq", given), message), bits)


def wrapped(x: Value, bits: int) -> Value:
    """The low bits of each byte."""
    return x.apply("shl", 8 - bits).apply("shr", 8 - bits)


def unpacked(packed: Value, bits: int, shape: Sequence[Size], place: Sequence[Size]) -> Value:
    """Each cell from the subscripts `place`, of which the last counts parts of bytes from their low ends."""
    *outer, last = place
    per_byte = 8 // bits
    cells = packed.view(shape, [*outer, last // per_byte])
    if bits == 8:
        return cells
    part = packed.builder.iota(per_byte, packed.dtype).view(shape, [last % per_byte])
    return cells.apply("nibble", part) if bits == 4 else wrapped(cells.apply("shr", part * bits), bits)


def from_flat_bytes(packed: Value, bits: int, shape: Sequence[int]) -> Value:
    """As ONNX stores a tensor."""
    position = sum(index * prod(shape[axis + 1 :]) for axis, index in enumerate(loops("i", len(shape))))
    return marked(unpacked(packed, bits, shape, [position]), bits)
