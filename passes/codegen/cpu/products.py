"""One step of a sum of products, in the arithmetic that its stage states. A scalar step rounds as a vector's does."""

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.cpu.emitter import Emitter, Value, half_type, type_of


def _bitcast(out: Emitter, value: Value, kind: str) -> str:
    """A value's bits in a type that only an instruction's operands have."""
    return out.emit(f"bitcast {value} to {kind}", value.dtype, value.lanes).text


def add_halves(out: Emitter, first: Value, second: Value) -> Value:
    kind = half_type(first.lanes)
    return out.half_bits(f"fadd {kind} {_bitcast(out, first, kind)}, {_bitcast(out, second, kind)}", first.lanes)


def _multiply_add_halves(out: Emitter, *operands: Value) -> Value:
    values = out.alike(*operands)
    lanes, kind = values[0].lanes, half_type(values[0].lanes)
    name = "llvm.fma.f16" if lanes == 1 else f"llvm.fma.v{lanes}f16"
    return out.half_bits(out.call_text(kind, name, [(kind, _bitcast(out, value, kind)) for value in values]), lanes)


def pair(out: Emitter, low: Value, high: Value) -> Value:
    return out.binary(
        "or", out.convert("zext", low, DType.U32), out.binary("shl", out.convert("zext", high, DType.U32), 16)
    )


def _multiply_add_pairs(out: Emitter, first: Value, second: Value, total: Value) -> Value:
    """The instruction has no scalar form, and flushes subnormals, so a scalar takes a whole vector too."""
    floats, pairs = type_of(DType.F32, out.lanes), f"<{2 * out.lanes} x bfloat>"
    factors = [(pairs, _bitcast(out, out.splat(factor, out.lanes), pairs)) for factor in (first, second)]
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * out.lanes}"
    result = out.emit(
        out.call_text(floats, name, [(floats, out.splat(total, out.lanes).text), *factors]), DType.F32, out.lanes
    )
    return result if total.lanes > 1 else out.shuffle(result, result, [0])


def multiply_add(out: Emitter, arithmetic: DType, first: Value, second: Value, total: Value) -> Value:
    if arithmetic is DType.F16:
        return _multiply_add_halves(out, first, second, total)
    if arithmetic is DType.BF16:
        return _multiply_add_pairs(out, first, second, total)
    return out.multiply_add(first, second, total)
