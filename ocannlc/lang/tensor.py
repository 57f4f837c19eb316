"""Tensors: immutable descriptions of values, with arithmetic operators."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeGuard

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import InputError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType, Number, parse_dtype
from ocannlc.formats.ir.functions import FUNCTIONS, result_type
from ocannlc.formats.ir.graph import Node, Operation
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.lang.call_sites import CallSite, call_site

_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Tensor:
    """A value whose shape `ocannlc shapes` will infer."""

    node: Node
    sources: tuple[Tensor, ...]
    # Creation order, which the graph keeps.
    serial: int
    site: CallSite
    updates: tuple[tuple[Tensor, Tensor], ...] = ()

    # Makes NumPy's scalars defer to our reflected operators.
    __array_ufunc__ = None

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ref(self) -> Ref:
        return self.node.name

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor from {self.node.origin.place}>"

    def __bool__(self) -> NoReturn:
        raise InputError("a tensor has no value while the model is being described; use oc.where to choose")

    def __hash__(self) -> int:
        return self.serial

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return pointwise("eq", self, other) if isinstance(other, Tensor | int | float) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return pointwise("ne", self, other) if isinstance(other, Tensor | int | float) else NotImplemented

    def __lt__(self, other: Operand) -> Tensor:
        return pointwise("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return pointwise("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return pointwise("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return pointwise("le", other, self)

    def __add__(self, other: Operand) -> Tensor:
        return pointwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return pointwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return pointwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return pointwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return pointwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return pointwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return pointwise("div", other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return pointwise("pow", self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return pointwise("pow", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return pointwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return pointwise("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return pointwise("xor", self, other)

    def __invert__(self) -> Tensor:
        return pointwise("not", self)

    def __neg__(self) -> Tensor:
        return pointwise("neg", self)

    def __abs__(self) -> Tensor:
        return pointwise("abs", self)

    def __matmul__(self, other: Operand) -> Tensor:
        left, right = promote(self, other, numeric=True)
        return make(graph.Compose(left.ref, right.ref), left.dtype, (left, right))


Operand = Tensor | Number


def make(operation: Operation, dtype: DType, sources: Iterable[Tensor] = (), site: CallSite | None = None) -> Tensor:
    """`sources` holds every tensor that the operation names."""
    serial, site = next(_serials), site or call_site()
    return Tensor(Node(Ref(f"t{serial}"), dtype, operation, site.origin), tuple(sources), serial, site)


def is_between(value: Any, low: float, high: float) -> TypeGuard[float]:
    """Whether it is a number in this range. NaN and booleans are not."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value <= high and not value < low


def _natural_type(operand: object) -> DType:
    if isinstance(operand, Tensor):
        return operand.dtype
    if isinstance(operand, bool):
        return DType.BOOL
    if isinstance(operand, numbers.Real):
        return DType.I64 if isinstance(operand, numbers.Integral) else DType.F32
    remedy = "; wrap it with oc.constant" if hasattr(operand, "__len__") else ""
    raise InputError(f"expected a tensor or a number, found {type(operand).__name__}{remedy}")


@in_standard_mode
def cast(operand: Operand, dtype: str | DType) -> Tensor:
    """Convert to another type. Floats truncate toward zero, and saturate."""
    dtype = parse_dtype(dtype)
    if isinstance(operand, Tensor):
        if operand.dtype is dtype:
            return operand
        return make(graph.Pointwise("cast", (operand.ref,)), dtype, (operand,))
    if _natural_type(operand) and dtype.is_integer and not dtype.lowest <= operand <= dtype.highest:
        raise InputError(f"{operand} is not a value of {dtype}")
    return make(graph.Literal((dtype.convert(operand),)), dtype)


def promote(*operands: Operand, numeric: bool = False, floating: bool = False) -> list[Tensor]:
    """The operands in one type: the widest float, or else integer. A number defers to a tensor of its kind."""

    def rank(operand: Operand) -> tuple[bool, bool, bool, int, bool]:
        dtype = _natural_type(operand).widened
        return dtype.is_float, dtype.is_integer, isinstance(operand, Tensor), dtype.size, dtype.is_signed

    dtype = _natural_type(max(operands, key=rank)).widened
    if floating and not dtype.is_float:
        dtype = DType.F32
    elif numeric and dtype is DType.BOOL:
        dtype = DType.I64
    integers = [item.dtype for item in operands if isinstance(item, Tensor) and item.dtype.is_integer]
    if dtype.is_integer and any(t.lowest < dtype.lowest or t.highest > dtype.highest for t in integers):
        dtype = DType.I64
    return [cast(operand, dtype) for operand in operands]


def pointwise(function: str, *operands: Operand) -> Tensor:
    allowed = FUNCTIONS[function][1]
    floating = function == "div" or DType.I64 not in allowed
    conditions = [cast(operands[0], DType.BOOL)] if function == "where" else []
    values = promote(*operands[len(conditions) :], numeric=DType.BOOL not in allowed, floating=floating)
    tensors = conditions + values
    dtype = result_type(function, [tensor.dtype for tensor in tensors], values[0].dtype)
    if isinstance(dtype, str):
        raise InputError(dtype)
    return make(graph.Pointwise(function, tuple(tensor.ref for tensor in tensors)), dtype, tensors)
