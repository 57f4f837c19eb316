"""Matrix instructions as a table, and which of them a stage can use."""

from dataclasses import replace
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Apply, Body, Const, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Backend, Gpu
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import Index, axis

LANE, CELL = AxisName("lane"), AxisName("cell")
FEWEST_SPLIT_TERMS = 64
"""In a shorter sum, a chain of fused multiply-adds is more accurate than an instruction on pieces."""


@frozen
class Fragment:
    """Where in its matrix each of a lane's `cells` lies, in the axes `lane` and `cell`.

    An operand's `outer` is the result's row or column, and `inner` is the term. The sums' are the row and the column.
    """

    cells: int
    outer: Index
    inner: Index


@frozen
class Instruction:
    """So many threads as `warp` add the product of `rows` by `depth` and `depth` by `columns` cells to sums in f32."""

    name: str
    backend: Backend
    archs: tuple[str, ...]
    warp: int
    rows: int
    columns: int
    depth: int
    # Of the operand that gives the rows, and then of the one that gives the columns.
    types: tuple[DType, DType]
    # None if it reads them from shared memory, and takes a whole row of fragments at once.
    operands: tuple[Fragment, Fragment] | None
    sums: Fragment
    # What the dialect calls it or, in Metal, its operands' type.
    spelling: str
    # Where the assembler converts the operands to 16 bits, and uses the instruction for those.
    widened_on: tuple[str, ...] = ()
    # Where its sums are short or biased beside f32's, or it takes subnormal operands for zeros.
    lossy_on: tuple[str, ...] = ()
    # If more than one: each cell is split into so many numbers of bf16, the largest first, which add up to it.
    pieces: int = 1

    @property
    def rounds(self) -> bool:
        """Whether it drops bits of f32 operands, and so is used only when asked for."""
        return not self.types[0].is_narrow and self.pieces == 1

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The pieces that it multiplies, the smallest products first. The rest are below an ulp of the largest."""
        return [(first, rank - first) for rank in reversed(range(self.pieces)) for first in range(rank + 1)]

    @property
    def reads_shared(self) -> bool:
        return self.operands is None

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.backend == self.backend and gpu.arch in self.archs and (self.reads_shared or gpu.warp == self.warp)

    def label(self, arch: str) -> str:
        return f"{self.name}-as-f16" if arch in self.widened_on else self.name


_SINCE_ADA = ("sm_89", "sm_90", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121")
_SINCE_AMPERE = ("sm_80", "sm_86", "sm_87", *_SINCE_ADA)
_CDNA, _RDNA3 = ("gfx90a", "gfx942"), ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151")
_APPLE = ("apple7", "apple8", "apple9")
_HALVES, _BYTES = (DType.F16, DType.BF16), (DType.E4M3, DType.E5M2)


def _mma_sync(first: DType, second: DType) -> Instruction:
    """Four lanes share a row, and a register holds neighbouring terms."""
    packed, lane = 4 // first.size, axis(LANE, 32)
    a, b, c = axis(CELL, 4 * packed), axis(CELL, 2 * packed), axis(CELL, 4)
    group, start = lane // 4, lane % 4 * packed
    operands = (
        Fragment(4 * packed, group + a // packed % 2 * 8, start + a % packed + a // (2 * packed) * (4 * packed)),
        Fragment(2 * packed, group, start + b % packed + b // packed * (4 * packed)),
    )
    sums = Fragment(4, group + c // 2 * 8, lane % 4 * 2 + c % 2)
    names = [str(dtype) if dtype.is_narrow else "tf32" for dtype in (first, second)]
    name = f"mma.sync.m16n8k{8 * packed}.{'.'.join(dict.fromkeys(names))}"
    spelling = f"mma.sync.aligned.m16n8k{8 * packed}.row.col.f32.{'.'.join(names)}.f32"
    archs, widened = (_SINCE_ADA, ("sm_90", "sm_100", "sm_103", "sm_110")) if first.size == 1 else (_SINCE_AMPERE, ())
    # Ada adds products of 8-bit floats with 13 bits.
    shape, lossy = (16, 8, 8 * packed), ("sm_89",) if first.size == 1 else ()
    return Instruction(name, "cuda", archs, 32, *shape, (first, second), operands, sums, spelling, widened, lossy)


def _wgmma(dtype: DType) -> Instruction:
    """Each of four warps holds sixteen rows, as it does for `mma.sync`."""
    lane, cell = axis(LANE, 128), axis(CELL, 4)
    sums = Fragment(4, lane // 32 * 16 + lane % 32 // 4 + cell // 2 * 8, lane % 4 * 2 + cell % 2)
    spelling = f"wgmma.mma_async.sync.aligned.m64n{{}}k16.f32.{dtype}.{dtype}"
    return Instruction(
        f"wgmma.m64k16.{dtype}", "cuda", ("sm_90",), 128, 64, 8, 16, (dtype, dtype), None, sums, spelling
    )


def _split_wgmma() -> Instruction:
    """Three times the 8 bits of bf16 are the 24 of f32. Its errors lean towards zero, so they add up over layers."""
    plain = _wgmma(DType.BF16)
    return replace(plain, name="wgmma.m64k16.3xbf16", types=(DType.F32, DType.F32), pieces=3, lossy_on=plain.archs)


def _mfma(dtype: DType) -> Instruction:
    lane, cell, suffix = axis(LANE, 64), axis(CELL, 4), "f16" if dtype is DType.F16 else "bf16_1k"
    operand, sums = Fragment(4, lane % 16, lane // 16 * 4 + cell), Fragment(4, lane // 16 * 4 + cell, lane % 16)
    name, spelling = f"mfma.16x16x16.{dtype}", f"__builtin_amdgcn_mfma_f32_16x16x16{suffix}"
    # gfx90a flushes subnormals. Those of bf16 lie below 1e-38, but those of f16 start at 6e-5.
    lossy = ("gfx90a",) if dtype is DType.F16 else ()
    return Instruction(name, "hip", _CDNA, 64, 16, 16, 16, (dtype, dtype), (operand,) * 2, sums, spelling, (), lossy)


def _wmma(dtype: DType) -> Instruction:
    """Both halves of a wave hold the same operands."""
    lane = axis(LANE, 32)
    operand, sums = Fragment(16, lane % 16, axis(CELL, 16)), Fragment(8, axis(CELL, 8) * 2 + lane // 16, lane % 16)
    name, spelling = f"wmma.16x16x16.{dtype}", f"__builtin_amdgcn_wmma_f32_16x16x16_{dtype}_w32"
    return Instruction(name, "hip", _RDNA3, 32, 16, 16, 16, (dtype, dtype), (operand, operand), sums, spelling)


def _simdgroup(dtype: DType) -> Instruction:
    """All three matrices are held alike, two neighbours in a row to a lane."""
    lane = axis(LANE, 32)
    row, column = lane // 16 * 4 + lane // 2 % 4, lane // 8 % 2 * 4 + lane % 2 * 2 + axis(CELL, 2)
    plain, turned = Fragment(2, row, column), Fragment(2, column, row)
    name, spelling = f"simdgroup_matrix.8x8x8.{dtype}", "half" if dtype is DType.F16 else "bfloat"
    return Instruction(name, "metal", _APPLE, 32, 8, 8, 8, (dtype, dtype), (plain, turned), plain, spelling)


_ROWS = (
    *(_mma_sync(first, second) for first in _BYTES for second in _BYTES),
    *(_mma_sync(dtype, dtype) for dtype in (*_HALVES, DType.F32)),
    *(row(dtype) for row in (_wgmma, _mfma, _wmma, _simdgroup) for dtype in _HALVES),
    _split_wgmma(),
)
INSTRUCTIONS = {instruction.name: instruction for instruction in _ROWS}


def _is_exact(body: Body, number: int, dtype: DType) -> bool:
    """Whether a step only passes on values that a narrow type holds."""
    match step := body[number]:
        case _ if step.dtype.is_narrow and (step.dtype is dtype or step.dtype.size < dtype.size):
            return True
        case Const(value=value):
            return step.dtype.is_float and dtype.holds(value)
        case Apply(DType.F32, "cast", (source,)):
            return _is_exact(body, source, dtype)
        case Apply(_, "where", (_, *branches)):
            return all(_is_exact(body, branch, dtype) for branch in branches)
    return False


def in_type(builder: BodyBuilder, number: int, dtype: DType) -> int:
    """An operand in its instruction's type. Data of that type is moved as it is, and never widened on the way."""
    match step := builder.steps[number]:
        case _ if step.dtype is dtype:
            return number
        case Const(value=value):
            return builder.const(dtype, value)
        case Apply(DType.F32, "cast", (source,)):
            return in_type(builder, source, dtype)
        case Apply(_, "where", (condition, *branches)):
            return builder.apply("where", condition, *(in_type(builder, branch, dtype) for branch in branches))
    return builder.cast(builder.cast(number, DType.F32), dtype)


def takes(instruction: Instruction, stage: Stage, operands: tuple[int, ...]) -> bool:
    """Whether it can sum the products of these two steps, the first of which gives the rows."""
    if not stage.dot or stage.dot.dtype is not DType.F32 or stage.dot.pairs or len(operands) != 2:
        return False
    pairs = zip(operands, instruction.types, strict=True)
    return all(dtype is DType.F32 or _is_exact(stage.body, operand, dtype) for operand, dtype in pairs)


def permitted(gpu: Gpu, *, tf32: bool = False, native: bool = False) -> list[Instruction]:
    """The instructions that a GPU has and that `precision.compute` allows, the narrowest first."""
    present = (each for each in INSTRUCTIONS.values() if each.runs_on(gpu) and (tf32 or not each.rounds))
    return [each for each in present if native or gpu.arch not in each.lossy_on]


def usable(stage: Stage, gpu: Gpu, *, tf32: bool = False, native: bool = False) -> list[Instruction]:
    """The instructions that take a stage's operands in some order, the narrowest first."""
    operands = stage.reduce.operands if stage.reduce else ()
    is_long = stage.reduce is not None and prod(stage.reduce.extents) >= FEWEST_SPLIT_TERMS
    present = (each for each in permitted(gpu, tf32=tf32, native=native) if is_long or each.pieces == 1)
    return [each for each in present if takes(each, stage, operands) or takes(each, stage, operands[::-1])]
