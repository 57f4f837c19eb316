"""The scalar functions in LLVM, on scalars and vectors alike. None is undefined for any operand."""

import math
from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.passes.codegen.cpu import halves
from ocannlc.passes.codegen.cpu.emitter import Emitter, Value, constant, mangled, scalar_type
from ocannlc.passes.codegen.cpu.vector_math import POLYNOMIALS
from ocannlc.passes.codegen.cpu.wide_math import IN_F64

_FLOAT_OPCODES = {
    **{name: f"f{name}" for name in ("add", "sub", "mul", "div", "rem")},
    "eq": "fcmp oeq",
    "ne": "fcmp une",
    "lt": "fcmp olt",
    "le": "fcmp ole",
}
_FLOAT_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "roundeven", "abs": "fabs"}


def _library_call(e: Emitter, function: str, operands: Sequence[Value]) -> Value:
    values = e.alike(*operands)
    dtype, lanes = values[0].dtype, values[0].lanes
    name = function + ("f" if dtype is DType.F32 else "")
    if lanes == 1:
        return e.call(name, values, dtype, 1)
    result = Value("poison", dtype, lanes)
    for lane in range(lanes):
        cell = e.call(name, [e.shuffle(value, value, [lane]) for value in values], dtype, 1)
        result = e.emit(f"insertelement {result}, {cell}, i64 {lane}", dtype, lanes)
    return result


def _of_floats(e: Emitter, function: str, operands: Sequence[Value]) -> Value:
    first, last = operands[0], operands[-1]
    if function in _FLOAT_OPCODES:
        return e.binary(_FLOAT_OPCODES[function], first, last)
    if function in _FLOAT_INTRINSICS:
        return e.intrinsic(_FLOAT_INTRINSICS[function], first)
    if function in POLYNOMIALS and first.dtype is DType.F32:
        return POLYNOMIALS[function](e, first)
    if function in IN_F64 and first.dtype is DType.F32:
        return cast(e, IN_F64[function](e, *(cast(e, operand, DType.F64) for operand in operands)), DType.F32)
    if function == "neg":
        return e.emit(f"fneg {first}", first.dtype, first.lanes)
    if function == "sigmoid":
        power = _of_floats(e, "exp", [_of_floats(e, "neg", operands)])
        return e.binary("fdiv", 1.0, e.binary("fadd", power, 1.0))
    if function in ("max", "min"):
        # The comparison fails on a NaN, and so passes on the first operand's. The second is more often a constant.
        chosen = e.select(e.binary("fcmp ogt" if function == "max" else "fcmp olt", last, first), last, first)
        is_nan = e.binary("fcmp uno", last, last)
        # LLVM would merge a second select with the first, and lose the one instruction that makes it.
        if last.lanes < first.lanes:
            return e.binary("fadd", chosen, e.select(is_nan, last, -0.0))
        word = BY_NAME[f"i{8 * first.dtype.size}"]
        bits = e.binary("or", e.convert("bitcast", chosen, word), e.convert("sext", is_nan, word))
        return e.convert("bitcast", bits, first.dtype)
    return _library_call(e, function, operands)


def larger_size(e: Emitter, first: Value, second: Value) -> Value:
    """The `max` of absolute values, in one instruction: their bits are in order as integers, with NaN on top."""
    word = BY_NAME[f"i{8 * first.dtype.size}"]
    bits = (e.convert("bitcast", value, word) for value in (first, second))
    return e.convert("bitcast", e.intrinsic("smax", *bits), first.dtype)


def _divide(e: Emitter, function: str, first: Value, second: Value) -> Value:
    """Dividing by zero gives zero, and the least integer over -1 wraps."""
    signed = first.dtype.is_signed
    by_zero = e.binary("icmp eq", second, 0)
    by_minus_one = e.binary("icmp eq", second, -1) if signed else constant(DType.BOOL, False)
    safe = e.select(e.binary("or", by_zero, by_minus_one), 1, second)
    result = e.binary(("s" if signed else "u") + function, first, safe)
    if function == "rem":
        return result
    return e.select(by_zero, 0, e.select(by_minus_one, e.binary("sub", 0, first), result))


def _of_integers(e: Emitter, function: str, operands: Sequence[Value]) -> Value:
    first, last = operands[0], operands[-1]
    sign, bits = "s" if first.dtype.is_signed else "u", 8 * first.dtype.size
    match function:
        case "eq" | "ne":
            return e.binary(f"icmp {function}", first, last)
        case "lt" | "le":
            return e.binary(f"icmp {sign}{function}", first, last)
        case "max" | "min":
            return e.intrinsic(sign + function, first, last)
        case "div" | "rem":
            return _divide(e, function, first, last)
        case "neg":
            return e.binary("sub", 0, first)
        case "abs":
            return e.intrinsic("smax", first, e.binary("sub", 0, first)) if sign == "s" else first
        case "not":
            return e.binary("xor", first, -1)
        case "shr" if sign == "s":
            return e.binary("ashr", first, e.intrinsic("umin", last, bits - 1))
        case "shl" | "shr":
            shifted = e.binary("shl" if function == "shl" else "lshr", first, last)
            return e.select(e.binary("icmp ult", last, bits), shifted, 0)
    return e.binary(function, first, last)


def cast(e: Emitter, value: Value, dtype: DType) -> Value:
    source = value.dtype
    if source.is_narrow and source is not dtype:
        return cast(e, halves.widened(e, value), dtype)
    if dtype.is_narrow and source is not dtype:
        direct = (source, dtype) == (DType.F64, DType.F16)
        return halves.narrowed(e, halves.rounded_to_odd(e, value) if direct else cast(e, value, DType.F32), dtype)
    if scalar_type(source) == scalar_type(dtype):
        return Value(value.text, dtype, value.lanes)
    if dtype is DType.BOOL:
        return e.binary("fcmp une" if source.is_float else "icmp ne", value, 0)
    if source.is_float and dtype.is_float:
        return e.convert("fpext" if dtype.size > source.size else "fptrunc", value, dtype)
    if source.is_float:
        types = f"{mangled(dtype, value.lanes)}.{mangled(source, value.lanes)}"
        return e.call(f"llvm.fpto{'s' if dtype.is_signed else 'u'}i.sat.{types}", [value], dtype, value.lanes)
    if dtype.is_float:
        return e.convert("sitofp" if source.is_signed else "uitofp", value, dtype)
    return e.convert("trunc" if dtype.size < source.size else "sext" if source.is_signed else "zext", value, dtype)


def exact_nan(e: Emitter, dtype: DType) -> Value:
    """Hidden from LLVM, to which one NaN is as good as another."""
    bits = constant(DType.U64, int.from_bytes(dtype.pack([math.nan]), "little"))
    hidden = e.emit(f'call i64 asm "", "=r,0"({bits}) nounwind willreturn memory(none)', DType.U64)
    return e.convert("bitcast", cast(e, hidden, BY_NAME[f"u{8 * dtype.size}"]), dtype)


def apply(e: Emitter, function: str, operands: Sequence[Value], dtype: DType) -> Value:
    if function == "where":
        return e.select(*operands)
    if function == "second":
        return operands[1]
    if function == "relu":
        zero = constant(dtype, 0)
        return e.select(apply(e, "le", [operands[0], zero], DType.BOOL), zero, operands[0])
    if function == "cast":
        return cast(e, operands[0], dtype)
    return (_of_floats if operands[0].dtype.is_float else _of_integers)(e, function, operands)
