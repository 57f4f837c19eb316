"""One step of a sum of products, in the arithmetic that its stage states. A scalar step rounds as a vector's does."""

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.common.values import Value, fma
from ocannlc.passes.codegen.cpu.emitter import Emitter, type_of

# By a vector's bytes: x86's instructions that multiply 16-bit numbers, or bytes, and add neighbouring products.
_PMADDWD = {16: "llvm.x86.sse2.pmadd.wd", 32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {
    16: "llvm.x86.ssse3.pmadd.ub.sw.128",
    32: "llvm.x86.avx2.pmadd.ub.sw",
    64: "llvm.x86.avx512.pmaddubs.w.512",
}


def _parts(out: Emitter, words: Value, dtype: DType, cell: str = "") -> Value:
    """A vector of words as one of their parts."""
    lanes = out.lanes * 4 // dtype.size
    kind = type_of(cell or dtype, lanes)
    return out.emit(f"bitcast {out.splat(words, out.lanes)} to {kind}", dtype, lanes, kind)


def _add_pairs(out: Emitter, first: Value, second: Value, total: Value) -> Value:
    factors = [_parts(out, factor, DType.BF16, "bfloat") for factor in (first, second)]
    return out.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * out.lanes}", [total, *factors], DType.F32, out.lanes)


def _even_and_odd_bytes(out: Emitter, words: Value) -> tuple[Value, Value]:
    """Each as 16-bit numbers."""
    halves = _parts(out, words, DType.I16 if words.dtype.is_signed else DType.U16)
    return halves << 8 >> 8, halves >> 8


def _sums_of_halves(out: Emitter, first: Value, second: Value) -> Value:
    """Each word's two products. One product of bytes fits in 16 bits."""
    if out.cpu.architecture == "x86_64":
        return out.call(_PMADDWD[out.cpu.vector_bytes], [first, second], DType.I32, out.lanes)
    return out.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", [first * second], DType.I32, out.lanes)


def _add_quads(out: Emitter, stage: Stage, first: Value, second: Value, total: Value) -> Value:
    unsigned_first = (second, first) if first.dtype.is_signed else (first, second)
    instruction, factors = out.cpu.quad_instruction, [_parts(out, words, DType.I8) for words in unsigned_first]
    if instruction and instruction.is_first_signed == unsigned_first[0].dtype.is_signed:
        return out.call(instruction.intrinsic, [total, *factors], DType.I32, out.lanes)
    # `pmaddubsw` saturates, so it is exact only where one side is small.
    if stage.multiplies_nibbles and out.cpu.architecture == "x86_64":
        pairs = out.call(_PMADDUBSW[out.cpu.vector_bytes], factors, DType.I16, 2 * out.lanes)
        return total + _sums_of_halves(out, pairs, out.splat(pairs.constant(1), pairs.lanes))
    for halves in zip(_even_and_odd_bytes(out, first), _even_and_odd_bytes(out, second), strict=True):
        total += _sums_of_halves(out, *halves)
    return total


def multiply_add(out: Emitter, stage: Stage, first: Value, second: Value, total: Value) -> Value:
    dot = stage.dot
    assert dot
    if dot.pairs or dot.quads:
        # These instructions have no scalar forms, so a scalar takes a whole vector too.
        wide = out.splat(total, out.lanes)
        result = _add_pairs(out, first, second, wide) if dot.pairs else _add_quads(out, stage, first, second, wide)
        return result if total.lanes > 1 else out.shuffle(result, result, [0])
    if dot.dtype is DType.F16:
        return out.intrinsic("fma", *map(out.as_half, out.alike(first, second, total))).reinterpret(DType.F16)
    return fma(first, second, total)
