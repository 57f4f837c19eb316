"""The primitive operations in LLVM, on scalars and vectors alike."""

import math
from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import BY_NAME, DType, Number
from ocannlc.passes.codegen.common.arithmetic import Arithmetic, Expr
from ocannlc.passes.codegen.cpu.emitter import Emitter, Value, constant, half_type, mangled, scalar_type, type_of
from ocannlc.passes.codegen.cpu.wide_math import IN_F64

_FLOAT_OPCODES = {
    **{name: f"f{name}" for name in ("add", "sub", "mul", "div", "rem")},
    **{name: f"fcmp o{name}" for name in ("eq", "lt", "le", "gt")},
    "ne": "fcmp une",
    "ordered": "fcmp ord",
    "unordered": "fcmp uno",
    "less_or_greater": "fcmp one",
    "less_or_unordered": "fcmp ult",
}
_FLOAT_INTRINSICS = {"round": "roundeven", "abs": "fabs"} | {n: n for n in ("sqrt", "floor", "ceil", "copysign")}


class LlvmArithmetic(Arithmetic[Value]):
    underflow_is_slow = True

    def __init__(self, out: Emitter) -> None:
        self.out, self.converts_f16 = out, not {"f16c", "neon"}.isdisjoint(out.cpu.features)

    def constant(self, dtype: DType, number: Number) -> Value:
        return constant(dtype, number)

    def primitive(self, function: str, operands: Sequence[Value]) -> Value:
        if function == "where":
            return self.out.select(*operands)
        if function == "fma":
            return self.out.multiply_add(*operands)
        if operands[0].dtype.is_float:
            return self._of_floats(function, operands)
        return self._of_integers(function, *operands)

    def _of_floats(self, function: str, operands: Sequence[Value]) -> Value:
        out, first = self.out, operands[0]
        if function in _FLOAT_OPCODES:
            return out.binary(_FLOAT_OPCODES[function], *operands)
        if function in _FLOAT_INTRINSICS:
            return out.intrinsic(_FLOAT_INTRINSICS[function], *operands)
        if function in IN_F64 and first.dtype is DType.F32:
            widened = (Expr(self, operand).convert(DType.F64) for operand in operands)
            return self.convert(IN_F64[function](*widened).value, DType.F32)
        if function == "neg":
            return out.emit(f"fneg {first}", first.dtype, first.lanes)
        if function in ("max", "min"):
            return self._extreme("fcmp ogt" if function == "max" else "fcmp olt", *operands)
        return self._library_call(function + ("f" if first.dtype is DType.F32 else ""), out.alike(*operands))

    def _extreme(self, comparison: str, first: Value, second: Value) -> Value:
        """The comparison fails on a NaN, and so passes on the first operand's. The second is more often a constant."""
        out = self.out
        chosen = out.select(out.binary(comparison, second, first), second, first)
        is_nan = out.binary("fcmp uno", second, second)
        # LLVM would merge a second select with the first, and lose the one instruction that makes it.
        if second.lanes < first.lanes:
            return out.binary("fadd", chosen, out.select(is_nan, second, -0.0))
        word = BY_NAME[f"i{8 * first.dtype.size}"]
        bits = out.binary("or", self.reinterpret(chosen, word), out.convert("sext", is_nan, word))
        return self.reinterpret(bits, first.dtype)

    def _library_call(self, name: str, operands: Sequence[Value]) -> Value:
        out, dtype, lanes = self.out, operands[0].dtype, operands[0].lanes
        if lanes == 1:
            return out.call(name, operands, dtype, 1)
        result = Value("poison", dtype, lanes)
        for lane in range(lanes):
            cell = out.call(name, [out.shuffle(value, value, [lane]) for value in operands], dtype, 1)
            result = out.emit(f"insertelement {result}, {cell}, i64 {lane}", dtype, lanes)
        return result

    def _of_integers(self, function: str, first: Value, second: Value) -> Value:
        sign = "s" if first.dtype.is_signed else "u"
        if function in ("max", "min"):
            return self.out.intrinsic(sign + function, first, second)
        opcodes = {
            **{name: f"icmp {name}" for name in ("eq", "ne")},
            **{name: f"icmp {sign}{name}" for name in ("lt", "le", "gt")},
            **{name: sign + name for name in ("div", "rem")},
            "shr": "ashr" if first.dtype.is_signed else "lshr",
        }
        return self.out.binary(opcodes.get(function, function), first, second)

    def convert(self, value: Value, dtype: DType) -> Value:
        return convert(self.out, value, dtype)

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        if scalar_type(value.dtype) == scalar_type(dtype):
            return Value(value.text, dtype, value.lanes)
        return self.out.convert("bitcast", value, dtype)

    def scaled(self, value: Value, exponent: Value) -> Value | None:
        if value.lanes != 16 or "avx512f" not in self.out.cpu.features:
            return None
        every_lane, current_rounding = constant(DType.I16, -1), constant(DType.I32, 4)
        operands = [value, exponent, value, every_lane, current_rounding]
        return self.out.call("llvm.x86.avx512.mask.scalef.ps.512", operands, DType.F32, 16)

    def larger_size(self, first: Value, second: Value) -> Value:
        """The `max` of absolute values, in one instruction: their bits are in order as integers, with NaN on top."""
        bits = (self.reinterpret(value, BY_NAME[f"i{8 * first.dtype.size}"]) for value in (first, second))
        return self.reinterpret(self.out.intrinsic("smax", *bits), first.dtype)


def convert(out: Emitter, value: Value, dtype: DType) -> Value:
    source, lanes = value.dtype, value.lanes
    if scalar_type(source) == scalar_type(dtype):
        return Value(value.text, dtype, lanes)
    if source is DType.F16:
        half = out.emit(f"bitcast {value} to {half_type(lanes)}", source, lanes)
        return out.emit(f"fpext {half_type(lanes)} {half.text} to {type_of(dtype, lanes)}", dtype, lanes)
    if dtype is DType.F16:
        return out.half_bits(f"fptrunc {value} to {half_type(lanes)}", lanes)
    if dtype is DType.BOOL:
        return out.binary("fcmp une" if source.is_float else "icmp ne", value, 0)
    if source.is_float and dtype.is_float:
        return out.convert("fpext" if dtype.size > source.size else "fptrunc", value, dtype)
    if source.is_float:
        name = f"llvm.fpto{'s' if dtype.is_signed else 'u'}i.sat.{mangled(dtype, lanes)}.{mangled(source, lanes)}"
        return out.call(name, [value], dtype, lanes)
    if dtype.is_float:
        return out.convert("sitofp" if source.is_signed else "uitofp", value, dtype)
    return out.convert("trunc" if dtype.size < source.size else "sext" if source.is_signed else "zext", value, dtype)


def exact_nan(out: Emitter, dtype: DType) -> Value:
    """A NaN whose bits are hidden from LLVM, to which one NaN is as good as another."""
    bits = constant(DType.U64, int.from_bytes(dtype.pack([math.nan]), "little"))
    hidden = out.emit(f'call i64 asm "", "=r,0"({bits}) nounwind willreturn memory(none)', DType.U64)
    return out.convert("bitcast", convert(out, hidden, BY_NAME[f"u{8 * dtype.size}"]), dtype)
