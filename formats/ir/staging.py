"""The size of a GPU's staged product, whose operands pass through shared memory, and the rules that it must keep."""

from math import gcd, prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import (
    Dot,
    Load,
    Stage,
    dependencies,
    reachable,
)
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.targets.matrix import INSTRUCTIONS, Instruction, takes

CHUNK = 16
"""The bytes of the widest load, and of one row of an `ldmatrix`."""
BANK_CHUNKS = 8
MOST_BUFFERS = 8
MOST_SUMS = 256


@frozen
class SharedTile:
    """One operand's cells in one buffer of shared memory: `outer` rows or columns of the result, by `depth` terms."""

    dtype: DType
    outer: int
    depth: int
    terms_inner: bool
    swizzled: bool

    @property
    def chunks(self) -> int:
        """The chunks from one line to the next. An odd number of them spreads eight lines over all the banks."""
        used = -(-(self.depth if self.terms_inner else self.outer) * self.dtype.size // CHUNK)
        return used if self.swizzled else used | 1

    @property
    def swizzle(self) -> tuple[int, int]:
        """`period` and `phases`: in a line, chunk `c` is kept at `c ^ line // period % phases`."""
        phases = gcd(self.chunks, BANK_CHUNKS)
        return BANK_CHUNKS // phases, phases

    @property
    def bytes(self) -> int:
        return (self.outer if self.terms_inner else self.depth) * self.chunks * CHUNK


def instruction_of(blocking: Blocking) -> Instruction | None:
    return INSTRUCTIONS[blocking.instruction] if blocking.instruction else None


def block_tile(tiling: Tiling, blocking: Blocking) -> tuple[int, int]:
    """The rows and columns of the result that a block computes at a time."""
    unit = instruction_of(blocking)
    rows, columns = (unit.rows, unit.columns) if unit else (1, blocking.width)
    return blocking.down * tiling.rows * rows, blocking.across * tiling.vectors * columns


def block_threads(blocking: Blocking) -> int:
    unit = instruction_of(blocking)
    return blocking.down * blocking.across * (unit.warp if unit else 1)


def sides(stage: Stage, tiling: Tiling) -> tuple[int, int] | None:
    """The operand that is the same for every column, and the one that is the same for every row."""
    if not stage.dot:
        return None
    varies, (one, other) = dependencies(stage.body), stage.dot.operands
    for first, second in ((one, other), (other, one)):
        if varies[first].isdisjoint(tiling.across) and varies[second].isdisjoint(tiling.down):
            return first, second
    return None


def staged_types(stage: Stage, blocking: Blocking) -> tuple[DType, DType]:
    assert stage.reduce
    unit = instruction_of(blocking)
    return unit.types if unit else (stage.reduce.dtype, stage.reduce.dtype)


def shared_bytes(stage: Stage, tiling: Tiling, blocking: Blocking) -> int:
    """The size of all the buffers of both operands, however they lie in memory."""
    orders = (False, True) if blocking.instruction else (False,)
    return blocking.buffers * sum(
        max(SharedTile(dtype, outer, blocking.depth, order, blocking.swizzled).bytes for order in orders)
        for dtype, outer in zip(staged_types(stage, blocking), block_tile(tiling, blocking), strict=True)
    )


def _sums(tiling: Tiling, blocking: Blocking) -> int:
    return prod(block_tile(tiling, blocking)) // block_threads(blocking)


def registers(stage: Stage, tiling: Tiling, blocking: Blocking) -> int:
    """An estimate of a thread's 32-bit registers: sums, operands, loads on their way to a buffer, and addresses."""
    types, unit, threads = staged_types(stage, blocking), instruction_of(blocking), block_threads(blocking)
    cells = (unit.operands[0].cells, unit.operands[1].cells) if unit else (1, blocking.width)
    held = (tiling.rows * cells[0] + tiling.vectors * cells[1]) * types[0].size
    varies, moving = dependencies(stage.body), 0
    for operand, outer in zip(sides(stage, tiling) or (), block_tile(tiling, blocking), strict=False):
        loads = (n for n in reachable(stage.body, [operand]) if isinstance(stage.body[n], Load))
        size = sum(stage.body[n].dtype.size for n in loads if varies[n] == varies[operand])
        moving += -(-outer * blocking.depth // threads) * max(size, types[0].size)
    return _sums(tiling, blocking) * (2 if types[0].size == 8 else 1) + (held + moving) // 4 + 32


def product_problem(stage: Stage, tiling: Tiling, blocking: Blocking, gpu: Gpu) -> str | None:
    """Why a stage cannot be run with a blocking that has a depth."""
    reduce = stage.reduce
    if not isinstance(reduce, Dot) or reduce.arithmetic.is_narrow:
        return "only a sum of products in 32 bits or more is staged"
    if any(not name.is_result for name in tiling.across + tiling.down) or not (operands := sides(stage, tiling)):
        return "a staged product needs one operand that its columns share, and one that its rows share"
    limited = reduce.limit.index.names() if reduce.limit else set()
    if any(name.is_reduced for name in limited) and not limited.isdisjoint(tiling.across + tiling.down):
        return "its limit differs between the cells that share a term"
    if min(blocking.across, blocking.down, blocking.depth, tiling.rows, tiling.vectors) < 1:
        return "a staged product has at least one thread, one cell and one term"
    if not 1 <= blocking.buffers <= MOST_BUFFERS or blocking.width not in (1, 2, 4):
        return f"a staged product has 1 to {MOST_BUFFERS} buffers, and a width of 1, 2 or 4"
    if blocking.instruction:
        if not (unit := INSTRUCTIONS.get(blocking.instruction)) or not unit.runs_on(gpu):
            return f"{gpu.arch} has no instruction {blocking.instruction}"
        if not takes(unit, stage, operands):
            return f"{unit.name} cannot take its operands exactly"
        if blocking.depth % unit.depth or blocking.width != 1:
            return f"{unit.name} needs a depth that is a multiple of {unit.depth}, and a width of 1"
    if (threads := block_threads(blocking)) > gpu.most_threads:
        return f"it needs {threads} threads, and a block has at most {gpu.most_threads}"
    if _sums(tiling, blocking) > MOST_SUMS:
        return f"a thread keeps at most {MOST_SUMS} sums"
    if (needed := shared_bytes(stage, tiling, blocking)) > gpu.shared_bytes:
        return f"it needs {needed} bytes of shared memory, and a block has {gpu.shared_bytes}"
    return None


def has_async_copies(gpu: Gpu) -> bool:
    return gpu.backend == "cuda" and int("".join(filter(str.isdigit, gpu.arch)) or 0) >= 80
