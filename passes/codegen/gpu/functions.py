"""The primitive operations in C. Signed overflow is undefined there, so integers wrap by way of unsigned types."""

from collections.abc import Callable, Sequence
from textwrap import dedent

from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.passes.codegen.common.arithmetic import Arithmetic, Expr
from ocannlc.passes.codegen.gpu.printer import Printer, Value

_COMPARISONS = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ordered": "{0} == {0} && {1} == {1}",
    "unordered": "{0} != {0} || {1} != {1}",
    "less_or_greater": "{0} < {1} || {0} > {1}",
    "less_or_unordered": "!({0} >= {1})",
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_C_NAMES = {"round": "rint", "abs": "fabs", "rem": "fmod"}


class CArithmetic(Arithmetic[Value]):
    converts_f16, underflow_is_slow = True, False

    def __init__(self, out: Printer) -> None:
        self.out = out

    def constant(self, dtype: DType, number: Number) -> Value:
        return self.out.constant(dtype, number)

    def primitive(self, function: str, operands: Sequence[Value]) -> Value:
        dtype = DType.BOOL if function in _COMPARISONS else operands[-1].dtype
        return self.out.let(dtype, self.expression(function, operands))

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
        first, last, dtype, dialect = operands[0], operands[-1], operands[0].dtype, self.out.dialect
        suffix = "f" if dtype is DType.F32 else ""
        if function in _OPERATORS and function + suffix not in dialect.renamed:
            return f"{first} {_OPERATORS[function]} {last}"
        if function == "neg":
            return f"-{first}"
        if function in ("max", "min"):
            # The comparison fails on a NaN, and so passes on the first operand's.
            return f"{last} != {last} || {last} {'>' if function == 'max' else '<'} {first} ? {last} : {first}"
        in_c = _C_NAMES.get(function, function)
        name = dialect.renamed.get(in_c + suffix) or dialect.math.format(name=in_c, f=suffix)
        if name.startswith("__ocml"):
            parameters = ", ".join(str(dtype) for _ in operands)
            self.out.define(name, f'extern "C" __attribute__((device)) {dtype} {name}({parameters});')
        return f"{name}({', '.join(map(str, operands))})"

    def convert(self, value: Value, dtype: DType) -> Value:
        out = self.out
        if DType.F16 in (value.dtype, dtype):
            return out.let(dtype, out.builtin("to_f16" if dtype is DType.F16 else "from_f16", value))
        if dtype is DType.BOOL:
            return out.let(dtype, f"{value} != 0")
        if not (value.dtype.is_float and dtype.is_integer):
            return out.let(dtype, f"({dtype}){value}")
        # The ends of the range, with the upper one excluded, are powers of two and so are exact.
        low, high = (out.constant(value.dtype, end) for end in (dtype.lowest, dtype.highest + 1))
        lowest, highest, zero = (out.constant(dtype, end) for end in (dtype.lowest, dtype.highest, 0))
        inside = f"{value} > {low} ? ({dtype}){value} : {value} == {value} ? {lowest} : {zero}"
        return out.let(dtype, f"{value} >= {high} ? {highest} : {inside}")

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        assert DType.F64 not in (value.dtype, dtype), "no function on a GPU needs the bits of an f64"
        out = self.out
        if out.type(value.dtype) == out.type(dtype):
            return Value(value.text, dtype)
        if dtype is DType.F32:
            return out.let(dtype, out.builtin("from_bits", f"(u32){value}"))
        bits = out.builtin("bits_of", value) if value.dtype is DType.F32 else value
        return out.let(dtype, f"({out.type(dtype)}){bits}")

    def call(self, name: str, definition: Callable[..., Expr], operands: Sequence[Expr], dtype: DType) -> Expr:
        """The definition becomes a helper, which keeps the source short. The device's compiler inlines it."""
        out = self.out
        if name not in out.definitions:
            inner = CArithmetic(Printer(out.gpu, out.definitions, out.threads))
            parameters = [Value(f"x{number}", operand.dtype) for number, operand in enumerate(operands)]
            inner.out.line(f"return {definition(*(Expr(inner, value) for value in parameters)).value};")
            declared = ", ".join(f"{out.type(value.dtype)} {value}" for value in parameters)
            out.helper(name, out.type(dtype), declared, dedent("\n".join(inner.out.lines)))
        return Expr(self, out.let(dtype, f"{name}({', '.join(operand.value.text for operand in operands)})"))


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
