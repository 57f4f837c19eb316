"""Numbers that are no formula of free sizes, such as a root, or a tensor's cell. A call computes them as scalars."""

from fractions import Fraction
from typing import Any

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.indexing.symbolic import Count, Formula, surely
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.sizes import apply_function

# A float with a larger denominator times a size would be rounded, and so could not be followed exactly.
_LARGEST_DENOMINATOR = 1 << 10


@frozen
class Computed:
    """One of `CALCULATIONS`. With a `tensor` it is that scalar's value, and the function is its type."""

    function: str
    operands: tuple[Any, ...]
    tensor: Ref | None = None


def computed(function: str, *operands: Any) -> Computed:
    """Tensors have no division that rounds down, so that is made of the one that truncates."""
    if function not in ("mod", "floordiv"):
        return Computed(function, operands)
    of, by = operands
    rest = Computed("rem", (Computed("add", (Computed("rem", (of, by)), by)), by))
    return rest if function == "mod" else Computed("div", (Computed("sub", (of, rest)), by))


def is_natural(value: Any) -> bool:
    """Whether it is plain to see that it is never negative."""
    if not isinstance(value, Computed):
        return bool(value >= 0 if isinstance(value, float) else surely(0, value))
    operands = list(map(is_natural, value.operands))
    match value.function:
        case "max":
            return any(operands)
        case "min" | "add" | "mul" | "div" | "floor" | "ceil" | "i32" | "i64" | "f32" | "f64":
            return not value.tensor and all(operands)
        case "where":
            return all(operands[1:])
    return value.function == "abs"


def at_typical_sizes(value: Any) -> Any:
    """Its value at typical sizes, or None if that depends on data."""
    if not isinstance(value, Computed):
        return value.typical if isinstance(value, Formula) else value
    operands = list(map(at_typical_sizes, value.operands))
    return None if value.tensor or None in operands else apply_function(value.function, operands)


def ratio_of(value: Any) -> tuple[Count, int] | None:
    """A float as a size over a number, if it is exactly that."""
    if isinstance(value, Formula | int):
        return value, 1
    if isinstance(value, float):
        exact = Fraction(value) if abs(value) < 1 << 62 else None
        return None if exact is None or exact.denominator > _LARGEST_DENOMINATOR else exact.as_integer_ratio()
    match value.function, list(map(ratio_of, value.operands)):
        case "f32" | "f64", [ratio]:
            return ratio
        case "floor", [(over, under)]:
            return over // under, 1
        case "ceil", [(over, under)]:
            return -(-over // under), 1
        case "add", [(a, b), (c, d)]:
            return a * d + c * b, b * d
        case "sub", [(a, b), (c, d)]:
            return a * d - c * b, b * d
        case "mul", [(a, b), (c, d)]:
            return a * c, b * d
        case "div", [(a, b), (int(c), d)] if c > 0:
            return a * d, b * c
    return None


def type_of(value: Any) -> DType:
    """The type in which a tensor holds a value as Python would."""
    if not isinstance(value, Computed):
        return DType.F64 if isinstance(value, float) else DType.I64
    if value.function in BY_NAME:
        return DType.F64 if BY_NAME[value.function].is_float else DType.I64
    if value.function in ("eq", "ne", "lt", "le"):
        return DType.I64
    is_real = value.function in ("sqrt", "pow") or DType.F64 in map(type_of, value.operands)
    return DType.F64 if is_real else DType.I64
