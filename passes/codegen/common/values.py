"""Values in generated code, whose Python operators write more code, and the writer that each target supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType, Number

T = TypeVar("T")


class CodeWriter(ABC):
    """Writes the lines of one function. It decides nothing, but never writes the same value twice."""

    # Whether `convert` goes between f16 and f32.
    converts_f16: bool
    # Whether it goes from f32 to bf16.
    rounds_to_bf16 = False
    # Whether a result that underflows takes much longer than others.
    underflow_is_slow: bool

    def __init__(self) -> None:
        self.lines: list[str] = []
        # What is in scope, by the keys of `once`, and with the innermost scope's last.
        self.known: dict[Hashable, Any] = {}
        self._names = 0

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave earlier for this key, if that is still in scope."""
        found: T | None = self.known.get(key)
        if found is None:
            found = self.known[key] = make()
        return found

    @contextmanager
    def inner_scope(self) -> Iterator[None]:
        outside = len(self.known)
        yield
        while len(self.known) > outside:
            self.known.popitem()

    def finish(self) -> list[str]:
        """Gives the lines, and lets go of the values. They refer back to this, and no collector runs during a pass."""
        self.known.clear()
        return self.lines

    @abstractmethod
    def constant(self, dtype: DType, number: Number) -> Value: ...

    @abstractmethod
    def primitive(self, function: str, operands: Sequence[Value]) -> Value:
        """A function of the IR that `functions.py` does not define, or one that a method of `Value` names.

        Integers wrap. An integer division that would trap, or a shift by a whole width, is for the caller to avoid.
        A function of floats that the target has no instruction for is called by its name in the C library.
        """

    @abstractmethod
    def convert(self, value: Value, dtype: DType) -> Value:
        """The same number in another type, neither of them narrow. A float saturates as an integer, and NaN is 0."""

    @abstractmethod
    def reinterpret(self, value: Value, dtype: DType) -> Value:
        """The same bits as another type of the same size."""

    def scales(self, value: Value) -> bool:
        """Whether the target has one instruction for `scaled` of such a value."""
        return False

    def scaled(self, value: Value, exponent: Value, is_zero: Value) -> Value:
        """`value * 2^exponent`, which is not even computed where it `is_zero`."""
        raise NotImplementedError

    def subroutine(self, name: str, definition: Callable[[Value], Value], operand: Value, dtype: DType) -> Value:
        """Applies a long definition. A target may write it once, under this name, in place of inlining it."""
        return definition(operand)


def _operator(function: str) -> Callable[[Value, Value | Number], Value]:
    return lambda first, second: primitive(function, first, second)


def _reflected(function: str) -> Callable[[Value, Value | Number], Value]:
    return lambda second, first: primitive(function, first, second)


@frozen
class Value:
    """A name or a literal. Each operator writes one primitive, so nothing is reordered or fused.

    A narrow float is held as its bits. On a CPU a value is a vector, or a scalar that is the same in every lane.
    """

    writer: CodeWriter
    text: str
    dtype: DType
    lanes: int = 1
    # LLVM names a value's type at every use. In C this is empty.
    type: str = ""

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_reflected, ("add", "sub", "mul", "div"))
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("and", "or", "xor", "shl", "shr"))
    __lt__, __le__, __gt__, __ge__, equals = map(_operator, ("lt", "le", "gt", "ge", "eq"))
    min, max, copysign = map(_operator, ("min", "max", "copysign"))
    # IEEE 754's other comparisons. Two floats are unordered if either is NaN.
    ordered, unordered = map(_operator, ("ordered", "unordered"))
    less_or_greater, less_or_unordered = map(_operator, ("less_or_greater", "less_or_unordered"))

    def __str__(self) -> str:
        return f"{self.type} {self.text}" if self.type else self.text

    def __neg__(self) -> Value:
        return primitive("neg", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.dtype.is_float:
            return primitive("abs", self)
        return self.max(-self) if self.dtype.is_signed else self

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when its code runs, so choose with `where`")

    def constant(self, number: Number) -> Value:
        """A number of this value's type."""
        return self.writer.constant(self.dtype, number)

    def convert(self, dtype: DType) -> Value:
        return self.writer.convert(self, dtype)

    def reinterpret(self, dtype: DType) -> Value:
        return self.writer.reinterpret(self, dtype)


def typed(*operands: Value | Number) -> list[Value]:
    """A plain number takes the type of the last operand that has one."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if len(values) == len(operands):
        return values
    return [operand if isinstance(operand, Value) else values[-1].constant(operand) for operand in operands]


def primitive(function: str, *operands: Value | Number) -> Value:
    values = typed(*operands)
    return values[0].writer.primitive(function, values)


def where(condition: Value, chosen: Value | Number, otherwise: Value | Number) -> Value:
    return primitive("where", condition, chosen, otherwise)


def fma(first: Value | Number, second: Value | Number, third: Value | Number) -> Value:
    """`first * second + third`, rounded once where the target can. Only reductions and polynomials may use it."""
    return primitive("fma", first, second, third)
