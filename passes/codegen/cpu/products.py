"""One step of a sum of products, in the arithmetic that its stage states. A scalar step rounds as a vector's does."""

from ocannlc.formats.ir.affine import Dot
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.common.values import Value, fma
from ocannlc.passes.codegen.cpu.emitter import Emitter, type_of

# a vector's bytes: x86's instruction that multiplies 16-bit numbers, and adds each two neighbours' products
_PMADDWD = {16: "llvm.x86.sse2.pmadd.wd", 32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}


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


def _add_quads(out: Emitter, first: Value, second: Value, total: Value) -> Value:
    unsigned_first = (second, first) if first.dtype.is_signed else (first, second)
    instruction = out.cpu.quad_instruction
    if instruction and instruction.is_first_signed == unsigned_first[0].dtype.is_signed:
        factors = [_parts(out, words, DType.I8) for words in unsigned_first]
        return out.call(instruction.intrinsic, [total, *factors], DType.I32, out.lanes)
    # x86's `pmaddubsw` would take the bytes as they are, but it saturates. One product does fit in 16 bits.
    for left, right in zip(_even_and_odd_bytes(out, first), _even_and_odd_bytes(out, second), strict=True):
        if out.cpu.architecture == "x86_64":
            total += out.call(_PMADDWD[out.cpu.vector_bytes], [left, right], DType.I32, out.lanes)
        else:
            total += out.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", [left * right], DType.I32, out.lanes)
    return total


def multiply_add(out: Emitter, dot: Dot, first: Value, second: Value, total: Value) -> Value:
    if dot.pairs or dot.quads:
        # These instructions have no scalar forms, so a scalar takes a whole vector too.
        result = (_add_pairs if dot.pairs else _add_quads)(out, first, second, out.splat(total, out.lanes))
        return result if total.lanes > 1 else out.shuffle(result, result, [0])
    if dot.dtype is DType.F16:
        return out.intrinsic("fma", *map(out.as_half, out.alike(first, second, total))).reinterpret(DType.F16)
    return fma(first, second, total)
