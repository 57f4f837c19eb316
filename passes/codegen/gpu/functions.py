"""The primitive operations in C. Signed overflow is undefined there, so integers wrap by way of unsigned types."""

from collections.abc import Callable, Mapping, Sequence
from textwrap import dedent
from types import MappingProxyType

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu.printer import Printer

_COMPARISONS = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "ordered": "{0} == {0} && {1} == {1}",
    "unordered": "{0} != {0} || {1} != {1}",
    "less_or_greater": "{0} < {1} || {0} > {1}",
    "less_or_unordered": "!({0} >= {1})",
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_C_NAMES = {"round": "rint", "abs": "fabs", "rem": "fmod"}


class GpuPrinter(Printer):
    # Bodies that take the place of functions of f32, by the function's name.
    hardware: Mapping[str, str] = MappingProxyType({})

    def _in_hardware(self, function: str, operands: Sequence[Value]) -> str:
        body, parameters = self.hardware[function], ", ".join(f"f32 {name}" for name in "xy"[: len(operands)])
        name = self.helper(f"{function}_{digest(body.encode())[:6]}", "f32", parameters, body)
        return f"{name}({', '.join(map(str, operands))})"

    def primitive(self, function: str, operands: Sequence[Value]) -> Value:
        dtype = DType.BOOL if function in _COMPARISONS else operands[-1].dtype
        return self.let(dtype, self.expression(function, operands))

    def expression(self, function: str, operands: Sequence[Value]) -> str:
        """A primitive as text. Unlike a named value, it may read an accumulator, which changes."""
        if function == "where":
            return "{} ? {} : {}".format(*operands)
        if function in _COMPARISONS:
            return _COMPARISONS[function].format(*operands)
        if operands[0].dtype.is_float:
            return self._of_floats(function, operands)
        if function == "fma":
            return _of_integers("add", operands[2], self.primitive("mul", operands[:2]))
        return _of_integers(function, *operands)

    def _of_floats(self, function: str, operands: Sequence[Value]) -> str:
        first, last, dtype, dialect = operands[0], operands[-1], operands[0].dtype, self.dialect
        suffix = "f" if dtype is DType.F32 else ""
        if function in _OPERATORS and function + suffix not in dialect.renamed:
            return f"{first} {_OPERATORS[function]} {last}"
        if dtype is DType.F32 and function in self.hardware:
            return self._in_hardware(function, operands)
        if function == "neg":
            return f"-{first}"
        if function in ("max", "min"):
            # The comparison fails on a NaN, and so passes on the first operand's.
            return f"{last} != {last} || {last} {'>' if function == 'max' else '<'} {first} ? {last} : {first}"
        in_c = _C_NAMES.get(function, function)
        name = dialect.renamed.get(in_c + suffix) or dialect.math.format(name=in_c, f=suffix)
        if name.startswith("__ocml"):
            parameters = ", ".join(str(dtype) for _ in operands)
            self.define(name, f'extern "C" __attribute__((device)) {dtype} {name}({parameters});')
        return f"{name}({', '.join(map(str, operands))})"

    def convert(self, value: Value, dtype: DType) -> Value:
        if DType.F16 in (value.dtype, dtype):
            return self.let(dtype, self.builtin("to_f16" if dtype is DType.F16 else "from_f16", value))
        if dtype is DType.BF16:
            return self.let(dtype, self.builtin("to_bf16", value))
        if dtype is DType.BOOL:
            return self.let(dtype, f"{value} != 0")
        if not (value.dtype.is_float and dtype.is_integer):
            return self.let(dtype, f"({dtype}){value}")
        # The ends of the range, with the upper one excluded, are powers of two and so are exact.
        low, high = (self.constant(value.dtype, end) for end in (dtype.lowest, dtype.highest + 1))
        lowest, highest, zero = (self.constant(dtype, end) for end in (dtype.lowest, dtype.highest, 0))
        inside = f"{value} > {low} ? ({dtype}){value} : {value} == {value} ? {lowest} : {zero}"
        return self.let(dtype, f"{value} >= {high} ? {highest} : {inside}")

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        if DType.F64 in (value.dtype, dtype):
            raise UnsupportedError("a cast of the bits of an f64 is not supported on a GPU")
        if self.type(value.dtype) == self.type(dtype):
            return Value(self, value.text, dtype)
        if dtype is DType.F32:
            return self.let(dtype, self.builtin("from_bits", f"(u32){value}"))
        bits = self.builtin("bits_of", value) if value.dtype is DType.F32 else value
        return self.let(dtype, f"({self.type(dtype)}){bits}")

    def subroutine(self, name: str, definition: Callable[[Value], Value], operand: Value, dtype: DType) -> Value:
        """The definition becomes a helper, which keeps the source short. The device's compiler inlines it."""
        if (function := name.removesuffix("_f32")) in self.hardware:
            return self.let(dtype, self._in_hardware(function, [operand]))
        if name not in self.definitions:
            inner = GpuPrinter(self.gpu, self.definitions, self.threads)
            inner.line(f"return {definition(Value(inner, 'x0', operand.dtype))};")
            self.helper(name, self.type(dtype), f"{self.type(operand.dtype)} x0", dedent("\n".join(inner.finish())))
        return self.let(dtype, f"{name}({operand})")


def _of_integers(function: str, first: Value, second: Value) -> str:
    dtype, unsigned = first.dtype, "(u64)" if first.dtype.size == 8 else "(u32)"
    match function:
        case "max" | "min":
            return f"{first} {'>' if function == 'max' else '<'} {second} ? {first} : {second}"
        case "div" | "rem":
            return f"({dtype})({first} {'/' if function == 'div' else '%'} {second})"
        case "shl" | "shr":
            # A count that is too large would be undefined, even if the result is not used.
            shifted = f"{unsigned}{first} <<" if function == "shl" else f"{first} >>"
            return f"({dtype})({shifted} ({second} & {8 * dtype.size - 1}))"
    return f"({dtype})({unsigned}{first} {_OPERATORS[function]} {unsigned}{second})"
