"""One step of a sum of products, in the arithmetic that its stage states. A scalar step rounds as a vector's does."""

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.cpu.emitter import Emitter, Value, type_of


def _as(e: Emitter, value: Value, kind: str) -> str:
    """A value's bits in a type that only an instruction's operands have."""
    return e.emit(f"bitcast {value} to {kind}", value.dtype, value.lanes).text


def _halves(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _bits_of_halves(e: Emitter, instruction: str, lanes: int) -> Value:
    result = e.emit(instruction, DType.F16, lanes)
    return e.emit(f"bitcast {_halves(lanes)} {result.text} to {result.type}", DType.F16, lanes)


def add_halves(e: Emitter, first: Value, second: Value) -> Value:
    kind = _halves(first.lanes)
    return _bits_of_halves(e, f"fadd {kind} {_as(e, first, kind)}, {_as(e, second, kind)}", first.lanes)


def _multiply_add_halves(e: Emitter, *operands: Value) -> Value:
    values = e.alike(*operands)
    lanes, kind = values[0].lanes, _halves(values[0].lanes)
    name = "llvm.fma.f16" if lanes == 1 else f"llvm.fma.v{lanes}f16"
    return _bits_of_halves(e, e.call_text(kind, name, [(kind, _as(e, value, kind)) for value in values]), lanes)


def pair(e: Emitter, low: Value, high: Value) -> Value:
    return e.binary("or", e.convert("zext", low, DType.U32), e.binary("shl", e.convert("zext", high, DType.U32), 16))


def _multiply_add_pairs(e: Emitter, first: Value, second: Value, total: Value) -> Value:
    """The instruction has no scalar form, and flushes subnormals, so a scalar takes a whole vector too."""
    floats, pairs = type_of(DType.F32, e.lanes), f"<{2 * e.lanes} x bfloat>"
    factors = [(pairs, _as(e, e.splat(factor, e.lanes), pairs)) for factor in (first, second)]
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * e.lanes}"
    result = e.emit(e.call_text(floats, name, [(floats, e.splat(total, e.lanes).text), *factors]), DType.F32, e.lanes)
    return result if total.lanes > 1 else e.shuffle(result, result, [0])


def multiply_add(e: Emitter, arithmetic: DType, first: Value, second: Value, total: Value) -> Value:
    if arithmetic is DType.F16:
        return _multiply_add_halves(e, first, second, total)
    if arithmetic is DType.BF16:
        return _multiply_add_pairs(e, first, second, total)
    return e.multiply_add(first, second, total)
