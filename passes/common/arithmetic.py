"""Python's operators for the tensors that passes build, so that arithmetic is written as arithmetic."""

from typing import Self

from ocannlc.formats.ir.dtypes import Number


class Arithmetic:
    """Each operator adds one pointwise node. A number takes the type of the last tensor among the operands."""

    __slots__ = ()

    def _pointwise(self, function: str, *operands: Self | Number) -> Self:
        raise NotImplementedError

    def apply(self, function: str, *others: Self | Number) -> Self:
        return self._pointwise(function, self, *others)

    def where(self, chosen: Self | Number, otherwise: Self | Number) -> Self:
        return self._pointwise("where", self, chosen, otherwise)

    def __add__(self, other: Self | Number) -> Self:
        return self._pointwise("add", self, other)

    def __sub__(self, other: Self | Number) -> Self:
        return self._pointwise("sub", self, other)

    def __rsub__(self, other: Number) -> Self:
        return self._pointwise("sub", other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self._pointwise("mul", self, other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self._pointwise("div", self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return self._pointwise("div", other, self)

    def __lt__(self, other: Self | Number) -> Self:
        return self._pointwise("lt", self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self._pointwise("le", self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self._pointwise("lt", other, self)

    def __neg__(self) -> Self:
        return self._pointwise("neg", self)
