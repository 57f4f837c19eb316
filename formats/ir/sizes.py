"""Size expressions: how the graph stage speaks of numbers that `shapes` will know."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.indexing.symbolic import Formula, surely
from ocannlc.formats.ir.refs import Ref


def _operators(function: str) -> tuple[Callable[[Any, Size], Size], Callable[[Any, Size], Size]]:
    return (lambda self, other: calc(function, self, other)), (lambda self, other: calc(function, other, self))


class Symbolic:
    """A size that is not known yet. Python's arithmetic on it builds an expression, as `calc` does."""

    __slots__ = ()
    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")

    def __neg__(self: Any) -> Size:
        return calc("neg", self)


@frozen
class Named(Symbolic):
    """A size that `--dim` binds, or else each call."""

    name: str


@frozen
class Extent(Symbolic):
    """The size of one of a tensor's axes, counted in memory order."""

    tensor: Ref
    axis: int


@frozen
class Captured(Symbolic):
    """The size of a label, or the product over a row variable, in the spec that made a tensor."""

    tensor: Ref
    label: str


@frozen
class Cell(Symbolic):
    """The value of a scalar tensor, which is known only as the program runs. The tensor is an `AsSize`."""

    tensor: Ref


@frozen
class Inner(Symbolic):
    """A size from outside a branch's body. What the body needs of it is asked only of the calls that run the body."""

    size: Size
    body: Ref


@frozen
class Loop(Symbolic):
    """A loop of the operation that holds it. It occurs only in subscripts."""

    name: str


@frozen
class Calc(Symbolic):
    function: str
    operands: tuple[Size, ...]


Leaf = Named | Extent | Captured | Cell | Inner | Loop
Size = bool | int | float | Leaf | Calc


def _same(first: int, second: int) -> int:
    if first != second:
        raise ShapeError(f"sizes {first} and {second} must be equal")
    return first


def _broadcast(first: int, second: int) -> int:
    if first != second and 1 not in (first, second):
        raise ShapeError(f"sizes {first} and {second} do not broadcast")
    return second if first == 1 else first


def _exact_quotient(cells: int, by: int) -> int:
    if by == 0 or cells % by:
        raise ShapeError(f"{cells} cells do not divide into groups of {by}")
    return cells // by


def _window_count(count: int) -> int:
    if count < 1:
        raise ShapeError("the kernel is larger than the padded input")
    return count


def _divide(first: Any, second: Any) -> Any:
    if isinstance(first, float):
        return first / second
    return abs(first) // abs(second) * (1 if (first < 0) == (second < 0) else -1)


def _remainder(first: Any, second: Any) -> Any:
    return math.fmod(first, second) if isinstance(first, float) else first - second * _divide(first, second)


def _cast(dtype: DType, value: Number) -> Number:
    """As kernels cast: a float saturates, and an integer wraps."""
    if dtype.is_integer and isinstance(value, float):
        value = 0 if math.isnan(value) else min(max(value, dtype.lowest), dtype.highest)
    return dtype.convert(value)


# Names that are also scalar functions mean the same here, so tensor arithmetic folds into sizes.
CALCULATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "xor")},
    **{str(dtype): partial(_cast, dtype) for dtype in DType},
    "and": operator.and_,
    "or": operator.or_,
    "div": _divide,
    "rem": _remainder,
    "pow": math.pow,
    "max": max,
    "min": min,
    "sqrt": math.sqrt,
    "floor": lambda value: float(math.floor(value)),
    "ceil": lambda value: float(math.ceil(value)),
    "where": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "same": _same,
    "broadcast": _broadcast,
    "exactdiv": _exact_quotient,
    "windows": _window_count,
    # The size of a block that need be no larger than the whole. For a free size it is the limit.
}


def _stays_affine(function: str, operands: list[Any]) -> bool:
    """For operands of which some are index expressions."""
    match function, operands:
        case ("mul", [int() | Formula(), _] | [_, int() | Formula()]) | ("where", [int(), _, _]):
            return True
        case "floordiv" | "mod", [_, int(by)]:
            return by > 0
        case "floordiv" | "mod", [_, Formula() as by]:
            return surely(0, by)
    return function in ("add", "sub") and not any(isinstance(operand, float) for operand in operands)


def apply_function(function: str, operands: list[Any]) -> Any:
    try:
        if not (
            all(isinstance(operand, int | float | Formula) for operand in operands) or _stays_affine(function, operands)
        ):
            raise ValueError("it is not an affine index")
        return CALCULATIONS[function](*operands)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ShapeError(f"cannot compute {function}({', '.join(map(str, operands))}): {error}") from None


def calc(function: str, *operands: Size) -> Size:
    """Build an expression, folding what is already known."""
    if all(isinstance(operand, int | float) for operand in operands):
        result: Size = apply_function(function, list(operands))
        return result
    match function, operands:
        case ("add", (0, kept) | (kept, 0)) | ("sub", (kept, 0)):
            return kept
        case ("mul" | "broadcast", (1, kept) | (kept, 1)) | ("floordiv" | "exactdiv", (kept, 1)):
            return kept
        case "same" | "broadcast" | "max" | "min", (first, second) if first == second:
            return first
        case "where", (bool(condition), chosen, otherwise):
            return chosen if condition else otherwise
        case ("mod", (_, 1)):
            return 0
    return Calc(function, operands)


def product(sizes: tuple[Size, ...]) -> Size:
    return math.prod(sizes)


def evaluate(
    size: Size,
    value_of: Callable[[Leaf], Any],
    apply: Callable[[str, list[Any]], Any] = apply_function,
) -> Any:
    """A number, or an index expression if loops occur."""
    if isinstance(size, int | float):
        return size
    if isinstance(size, Calc):
        return apply(size.function, [evaluate(operand, value_of, apply) for operand in size.operands])
    return value_of(size)
