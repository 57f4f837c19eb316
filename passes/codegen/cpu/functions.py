"""The primitive operations in LLVM, on scalars and vectors alike."""

from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.passes.codegen.common.values import Value, where
from ocannlc.passes.codegen.cpu.emitter import Emitter, type_of
from ocannlc.passes.codegen.cpu.wide_math import IN_F64

_FLOAT_OPCODES = {
    **{name: f"f{name}" for name in ("add", "sub", "mul", "div", "rem")},
    **{name: f"fcmp o{name}" for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": "fcmp une",
    "ordered": "fcmp ord",
    "unordered": "fcmp uno",
    "less_or_greater": "fcmp one",
    "less_or_unordered": "fcmp ult",
}
_FLOAT_INTRINSICS = {"round": "roundeven", "abs": "fabs"} | {n: n for n in ("sqrt", "floor", "ceil", "copysign")}


class CpuEmitter(Emitter):
    def primitive(self, function: str, operands: Sequence[Value]) -> Value:
        if function == "where":
            test, first, second = self.alike(*operands)
            return self.emit(f"select {test}, {first}, {second}", first.dtype, first.lanes, first.type)
        if function == "fma":
            if operands[0].dtype.is_float and self.cpu.has_fma:
                return self.intrinsic("fma", *operands)
            a, b, c = self.alike(*operands)
            return a * b + c
        if operands[0].dtype.is_float:
            return self._of_floats(function, operands)
        return self._of_integers(function, *operands)

    def _of_floats(self, function: str, operands: Sequence[Value]) -> Value:
        first = operands[0]
        if function in _FLOAT_OPCODES:
            return self.binary(_FLOAT_OPCODES[function], *operands)
        if function in _FLOAT_INTRINSICS:
            return self.intrinsic(_FLOAT_INTRINSICS[function], *operands)
        if function in IN_F64 and first.dtype is DType.F32:
            return IN_F64[function](*(operand.convert(DType.F64) for operand in operands)).convert(DType.F32)
        if function == "neg":
            return self.emit(f"fneg {first}", first.dtype, first.lanes)
        if function in ("max", "min"):
            return self._extreme(function, *operands)
        return self._library_call(function + ("f" if first.dtype is DType.F32 else ""), self.alike(*operands))

    def _extreme(self, function: str, first: Value, second: Value) -> Value:
        """The comparison fails on a NaN, and so passes on the first operand's. The second is more often a constant."""
        chosen = where(second > first if function == "max" else second < first, second, first)
        is_nan = second.unordered(second)
        # LLVM would merge a second select with the first, and lose the one instruction that makes it.
        if second.lanes < first.lanes:
            return chosen + where(is_nan, second, -0.0)
        bits = chosen.reinterpret(BY_NAME[f"i{8 * first.dtype.size}"])
        return (bits | self.cast("sext", is_nan, bits.dtype)).reinterpret(first.dtype)

    def _library_call(self, name: str, operands: Sequence[Value]) -> Value:
        dtype, lanes = operands[0].dtype, operands[0].lanes
        if lanes == 1:
            return self.call(name, operands, dtype, 1)
        result = self.value("poison", dtype, lanes)
        for lane in range(lanes):
            cell = self.call(name, [self.shuffle(value, value, [lane]) for value in operands], dtype, 1)
            result = self.inserted(result, cell, lane)
        return result

    def _of_integers(self, function: str, first: Value, second: Value) -> Value:
        sign = "s" if first.dtype.is_signed else "u"
        match function:
            case "max" | "min":
                return self.intrinsic(sign + function, first, second)
            case "eq" | "ne":
                function = f"icmp {function}"
            case "lt" | "le" | "gt" | "ge":
                function = f"icmp {sign}{function}"
            case "div" | "rem" if second.lanes > 1 and first.dtype.size <= 4:
                # Only floats are divided in vectors. An f64 quotient of such integers truncates to the right one.
                wide = first.convert(DType.F64) / second.convert(DType.F64)
                quotient = self.cast(f"fpto{sign}i", wide, first.dtype)
                return quotient if function == "div" else first - quotient * second
            case "div" | "rem":
                function = sign + function
            case "shr":
                function = "ashr" if first.dtype.is_signed else "lshr"
        return self.binary(function, first, second)

    def convert(self, value: Value, dtype: DType) -> Value:
        source = value.dtype
        if value.type == type_of(dtype, value.lanes):
            return value if source is dtype else self.reinterpret(value, dtype)
        if source is DType.F16:
            return self.cast("fpext", self.as_half(value), dtype)
        if dtype is DType.F16:
            return self.cast("fptrunc", value, dtype, type_of("half", value.lanes)).reinterpret(dtype)
        if dtype is DType.BOOL:
            return self.primitive("ne", [value, value.constant(0)])
        if source.is_float and dtype.is_float:
            return self.cast("fpext" if dtype.size > source.size else "fptrunc", value, dtype)
        # LLVM would saturate one lane at a time.
        if source.is_float and dtype.size < 4:
            # Its maximum would let a signalling NaN through.
            number = where(value.unordered(value), 0, value)
            raised = where(number > dtype.lowest, number, dtype.lowest)
            inside = where(raised < dtype.highest, raised, dtype.highest)
            return self.cast("fptosi", inside, DType.I32).convert(dtype)
        if source.is_float:
            # The greatest integer is no float, but the one after it is.
            too_high, raised = value >= float(dtype.highest + 1), where(value > dtype.lowest, value, dtype.lowest)
            whole = self.cast("fptosi" if dtype.is_signed else "fptoui", where(too_high, 0, raised), dtype)
            return where(value.unordered(value), 0, where(too_high, dtype.highest, whole))
        if dtype.is_float:
            return self.cast("sitofp" if source.is_signed else "uitofp", value, dtype)
        return self.cast("trunc" if dtype.size < source.size else "sext" if source.is_signed else "zext", value, dtype)

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        if value.type == type_of(dtype, value.lanes):
            return self.value(value.text, dtype, value.lanes)
        return self.cast("bitcast", value, dtype)

    def scales(self, value: Value) -> bool:
        return value.lanes == 16 and "avx512f" in self.cpu.features

    def scaled(self, value: Value, exponent: Value, is_zero: Value) -> Value:
        lanes, current_rounding = self.emit(f"bitcast {is_zero ^ True} to i16", DType.I16), self.constant(DType.I32, 4)
        operands = [value, exponent, self.splat(value.constant(0), 16), lanes, current_rounding]
        return self.call("llvm.x86.avx512.mask.scalef.ps.512", operands, DType.F32, 16)
