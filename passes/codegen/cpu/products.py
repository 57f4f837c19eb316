"""One step of a sum of products, in the arithmetic that its stage states. A scalar step rounds as a vector's does."""

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.common.values import Value, fma
from ocannlc.passes.codegen.cpu.emitter import Emitter, type_of


def _multiply_add_pairs(out: Emitter, first: Value, second: Value, total: Value) -> Value:
    """The instruction has no scalar form, and flushes subnormals, so a scalar takes a whole vector too."""
    pairs = type_of("bfloat", 2 * out.lanes)
    factors = [out.cast("bitcast", out.splat(factor, out.lanes), factor.dtype, pairs) for factor in (first, second)]
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * out.lanes}"
    result = out.call(name, [out.splat(total, out.lanes), *factors], DType.F32, out.lanes)
    return result if total.lanes > 1 else out.shuffle(result, result, [0])


def multiply_add(out: Emitter, arithmetic: DType, first: Value, second: Value, total: Value) -> Value:
    if arithmetic is DType.F16:
        return out.intrinsic("fma", *map(out.as_half, out.alike(first, second, total))).reinterpret(DType.F16)
    if arithmetic is DType.BF16:
        return _multiply_add_pairs(out, first, second, total)
    return fma(first, second, total)
