"""The scalar functions in C. None is undefined for any operand, so signed integers wrap by way of unsigned ones."""

from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.gpu.library import helper, math_function
from ocannlc.passes.codegen.gpu.printer import Printer, Value

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_C_NAMES = {"round": "rint", "abs": "fabs", "rem": "fmod"}


def _of_floats(p: Printer, function: str, operands: Sequence[Value]) -> str:
    first, last, dtype = operands[0], operands[-1], operands[0].dtype
    if function == "mul" and (exact := p.dialect.renamed.get("mulf" if dtype is DType.F32 else "mul")):
        return f"{exact}({first}, {last})"
    if function in _OPERATORS:
        return f"{first} {_OPERATORS[function]} {last}"
    if function == "neg":
        return f"-{first}"
    if function == "sigmoid" and dtype is DType.F64:
        one = p.constant(dtype, 1)
        return f"{one} / ({math_function(p, 'exp', dtype)}(-{first}) + {one})"
    if function in ("max", "min"):
        # The comparison fails on a NaN, and so passes on the first operand's.
        return f"{last} != {last} || {last} {'>' if function == 'max' else '<'} {first} ? {last} : {first}"
    return f"{math_function(p, _C_NAMES.get(function, function), dtype)}({', '.join(map(str, operands))})"


def _of_integers(function: str, operands: Sequence[Value]) -> str:
    first, last, dtype = operands[0], operands[-1], operands[0].dtype
    bits, unsigned = 8 * dtype.size, "(u64)" if dtype.size == 8 else "(u32)"
    negated = f"({dtype})(0 - {unsigned}{first})"
    match function:
        case "max" | "min":
            return f"{first} {'>' if function == 'max' else '<'} {last} ? {first} : {last}"
        case "div" | "rem":
            # The divisor itself is made safe, because a compiler may divide before it chooses.
            by_minus_one = f"{last} == -1" if dtype.is_signed else "false"
            safe = f"({last} == 0 || {by_minus_one} ? ({dtype})1 : {last})"
            if function == "rem":
                return f"({dtype})({first} % {safe})"
            return f"({dtype})({last} == 0 ? 0 : {by_minus_one} ? {negated} : {first} / {safe})"
        case "neg":
            return negated
        case "abs":
            return f"{first} < 0 ? {negated} : {first}" if dtype.is_signed else first.text
        case "not":
            return f"!{first}" if dtype is DType.BOOL else f"({dtype})~{first}"
        case "shr" if dtype.is_signed:
            return f"({dtype})({first} >> ({unsigned}{last} < {bits} ? {last} : {bits - 1}))"
        case "shl" | "shr":
            shifted = f"{unsigned}{first} {'<<' if function == 'shl' else '>>'} ({last} & {bits - 1})"
            return f"({dtype})({unsigned}{last} < {bits} ? {shifted} : 0)"
    return f"({dtype})({unsigned}{first} {_OPERATORS[function]} {unsigned}{last})"


def _saturated(p: Printer, value: Value, dtype: DType) -> str:
    """The ends of the range, with the upper one excluded, are powers of two and so are exact."""
    low, high = (p.constant(value.dtype, end) for end in (dtype.lowest, dtype.highest + 1))
    lowest, highest, zero = (p.constant(dtype, end) for end in (dtype.lowest, dtype.highest, 0))
    inside = f"{value} > {low} ? ({dtype}){value} : {value} == {value} ? {lowest} : {zero}"
    return f"{value} >= {high} ? {highest} : {inside}"


def cast(p: Printer, value: Value, dtype: DType) -> Value:
    source = value.dtype
    if source is dtype:
        return value
    if source.is_narrow:
        return cast(p, p.let(DType.F32, f"{helper(p, f'from_{source}')}({value})"), dtype)
    if (source, dtype) == (DType.F64, DType.F16):
        return cast(p, p.let(DType.F32, f"{helper(p, 'rounded_to_odd')}({value})"), dtype)
    if dtype.is_narrow:
        return p.let(dtype, f"{helper(p, f'to_{dtype}')}({cast(p, value, DType.F32)})")
    if dtype is DType.BOOL:
        return p.let(dtype, f"{value} != 0")
    return p.let(dtype, _saturated(p, value, dtype) if source.is_float and dtype.is_integer else f"({dtype}){value}")


def expression(p: Printer, function: str, operands: Sequence[Value]) -> str:
    """Any function but a cast. It names nothing new, so its operands may be variables."""
    first, last = operands[0], operands[-1]
    if function == "where":
        return f"{first} ? {operands[1]} : {last}"
    if function == "second":
        return last.text
    if function == "relu":
        zero = p.constant(first.dtype, 0)
        return f"{first} <= {zero} ? {zero} : {first}"
    if function in _COMPARISONS:
        return f"{first} {_COMPARISONS[function]} {last}"
    return _of_floats(p, function, operands) if first.dtype.is_float else _of_integers(function, operands)


def multiply_add(p: Printer, first: Value, second: Value, total: Value) -> str:
    if total.dtype.is_float:
        return f"{math_function(p, 'fma', total.dtype)}({first}, {second}, {total})"
    return expression(p, "add", [total, apply(p, "mul", [first, second], total.dtype)])


def apply(p: Printer, function: str, operands: Sequence[Value], dtype: DType) -> Value:
    return cast(p, operands[0], dtype) if function == "cast" else p.let(dtype, expression(p, function, operands))
