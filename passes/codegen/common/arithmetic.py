"""The primitive operations that each target supplies, and `Expr`, with which a function is written once over them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, cast

from ocannlc.formats.ir.dtypes import DType, Number


class Typed(Protocol):
    """A value in generated code. On a CPU it may be a vector. A narrow float is held as its bits."""

    @property
    def dtype(self) -> DType: ...


V = TypeVar("V", bound=Typed)


class Arithmetic(ABC, Generic[V]):
    """Each method writes code for one operation, and returns its value."""

    # Whether `convert` goes between f16 and f32.
    converts_f16: bool
    # Whether a result that underflows takes much longer than others.
    underflow_is_slow: bool

    @abstractmethod
    def constant(self, dtype: DType, number: Number) -> V: ...

    @abstractmethod
    def primitive(self, function: str, operands: Sequence[V]) -> V:
        """A function of the IR that `functions.py` does not define, or one that a method of `Expr` names.

        Integers wrap. An integer division that would trap, or a shift by a whole width, is for the caller to avoid.
        A function of floats that the target has no instruction for is called by its name in the C library.
        """

    @abstractmethod
    def convert(self, value: V, dtype: DType) -> V:
        """The same number in another type, neither of them narrow. A float saturates as an integer, and NaN is 0."""

    @abstractmethod
    def reinterpret(self, value: V, dtype: DType) -> V:
        """The same bits as another type of the same size."""

    def scaled(self, value: V, exponent: V) -> V | None:
        """`value * 2^exponent`, if the target has one instruction for it."""
        return None

    def call(self, name: str, definition: Callable[..., Expr], operands: Sequence[Expr], dtype: DType) -> Expr:
        """Applies a long definition. A target may write it once, under this name, in place of inlining it."""
        return definition(*operands)


def _operator(function: str) -> Callable[[Expr, Expr | Number], Expr]:
    return lambda first, second: primitive(function, first, second)


def _reflected(function: str) -> Callable[[Expr, Expr | Number], Expr]:
    return lambda second, first: primitive(function, first, second)


@dataclass(frozen=True, eq=False, slots=True)
class Expr:
    """A target's value, with Python's operators. Each writes one primitive, so nothing is reordered or fused."""

    target: Arithmetic[Any]
    value: Any

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__, __ge__ = map(_reflected, ("add", "sub", "mul", "div", "le"))
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("and", "or", "xor", "shl", "shr"))
    __lt__, __le__, __gt__, equals = map(_operator, ("lt", "le", "gt", "eq"))
    min, max, copysign = map(_operator, ("min", "max", "copysign"))
    # IEEE 754's other comparisons. Two floats are unordered if either is NaN.
    ordered, unordered = map(_operator, ("ordered", "unordered"))
    less_or_greater, less_or_unordered = map(_operator, ("less_or_greater", "less_or_unordered"))

    def __neg__(self) -> Expr:
        return primitive("neg", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Expr:
        if self.dtype.is_float:
            return primitive("abs", self)
        return self.max(-self) if self.dtype.is_signed else self

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when its code runs, so choose with `where`")

    @property
    def dtype(self) -> DType:
        return cast(DType, self.value.dtype)

    def constant(self, number: Number) -> Expr:
        """A number of this value's type."""
        return Expr(self.target, self.target.constant(self.dtype, number))

    def convert(self, dtype: DType) -> Expr:
        return Expr(self.target, self.target.convert(self.value, dtype))

    def reinterpret(self, dtype: DType) -> Expr:
        return Expr(self.target, self.target.reinterpret(self.value, dtype))


def primitive(function: str, *operands: Expr | Number) -> Expr:
    """A plain number takes the type of the last operand that has one."""
    typed = [operand for operand in operands if isinstance(operand, Expr)][-1]
    values = [(operand if isinstance(operand, Expr) else typed.constant(operand)).value for operand in operands]
    return Expr(typed.target, typed.target.primitive(function, values))


def where(condition: Expr, chosen: Expr | Number, otherwise: Expr | Number) -> Expr:
    return primitive("where", condition, chosen, otherwise)


def fma(first: Expr | Number, second: Expr | Number, third: Expr | Number) -> Expr:
    """`first * second + third`, rounded once where the target can."""
    return primitive("fma", first, second, third)
