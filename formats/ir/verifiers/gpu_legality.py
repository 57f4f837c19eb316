"""What a GPU asks of a schedule, beyond the rules that every target shares."""

from collections.abc import Sequence
from math import gcd, prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Dot, Load, Reduce, Stage
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import axes, axis
from ocannlc.formats.ir.scheduled import Kernel, Nest, Tiling, aligned
from ocannlc.formats.targets.matrix import INSTRUCTIONS, takes

RIDING = Blocking(1, rides=True)
WIDTHS = (1, 2, 4, 8, 16)
CHUNK = 16
"""The bytes of the widest load, and of one row of an `ldmatrix`."""
CHUNK_CELLS = CHUNK // 2
"""The cells of 16 bits that it holds."""
BANK_CHUNKS = 8
MOST_BUFFERS = 8
MOST_SUMS = 256
SWIZZLE_BYTES = 1024
"""Where an instruction reads shared memory itself, it swizzles by the address's bits, which repeat after so many."""


@frozen
class SharedTile:
    """One operand's cells in one buffer of shared memory: `outer` rows or columns of the result, by `depth` terms."""

    dtype: DType
    outer: int
    depth: int
    terms_inner: bool
    swizzled: bool
    # The pieces of a split operand lie in so many planes, one after another.
    planes: int = 1

    @property
    def chunks(self) -> int:
        """The chunks from one line to the next. An odd number of them spreads eight lines over all the banks."""
        used = -(-(self.depth if self.terms_inner else self.outer) * self.dtype.size // CHUNK)
        return used if self.swizzled else used | 1

    @property
    def swizzle(self) -> tuple[int, int]:
        """`period` and `phases`. A slab has so many chunks of each line, with `c` at `c ^ line // period % phases`."""
        phases = gcd(self.chunks, BANK_CHUNKS)
        return BANK_CHUNKS // phases, phases

    @property
    def lines(self) -> int:
        return self.outer if self.terms_inner else self.depth

    @property
    def plane_cells(self) -> int:
        return self.lines * self.chunks * CHUNK // self.dtype.size

    @property
    def bytes(self) -> int:
        return self.planes * self.plane_cells * self.dtype.size


def shared_tile(dtype: DType, outer: int, blocking: Blocking, terms_inner: bool, swizzled: bool) -> SharedTile:
    """The tile for an operand of this type."""
    planes = blocking.pieces
    return SharedTile(DType.BF16 if planes > 1 else dtype, outer, blocking.depth, terms_inner, swizzled, planes)


def sides(stage: Stage, tiling: Tiling) -> tuple[int, int] | None:
    """The operand that is the same for every column, and the one that is the same for every row."""
    if not stage.dot:
        return None
    varies, (one, other) = stage.varies, stage.dot.operands
    for first, second in ((one, other), (other, one)):
        if varies[first].isdisjoint(tiling.across) and varies[second].isdisjoint(tiling.down):
            return first, second
    return None


def staged_types(stage: Stage, blocking: Blocking) -> tuple[DType, DType]:
    assert stage.reduce
    unit = blocking.unit
    return unit.types if unit else (stage.reduce.dtype, stage.reduce.dtype)


def _staging_bytes(stage: Stage, tiling: Tiling, blocking: Blocking) -> int:
    """The size of all the buffers of both operands, however they lie in memory."""
    orders = (False, True) if blocking.instruction else (False,)
    alignment = SWIZZLE_BYTES if blocking.reads_shared else 0
    return alignment + blocking.buffers * sum(
        max(shared_tile(dtype, outer, blocking, order, blocking.swizzled).bytes for order in orders)
        for dtype, outer in zip(staged_types(stage, blocking), blocking.tile(tiling), strict=True)
    )


def accumulators(tiling: Tiling, blocking: Blocking) -> int:
    """How many sums one thread keeps. A split product has a second set, for a turn's own."""
    return prod(blocking.tile(tiling)) // blocking.threads * (2 if blocking.pieces > 1 else 1)


def product_problem(stage: Stage, tiling: Tiling, blocking: Blocking, gpu: Gpu) -> str | None:
    """Why a stage cannot be run with a blocking that has a depth."""
    reduce = stage.reduce
    if not isinstance(reduce, Dot) or reduce.arithmetic.is_narrow or reduce.quads:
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
        if unit.reads_shared and (
            blocking.across > 1 or not blocking.swizzled or tiling.vectors not in range(2, 33, 2)
        ):
            return f"{unit.name} needs a swizzle, one group of warps across, and an even number of vectors up to 32"
    if (threads := blocking.threads) > gpu.most_threads:
        return f"it needs {threads} threads, and a block has at most {gpu.most_threads}"
    if accumulators(tiling, blocking) > MOST_SUMS:
        return f"a thread keeps at most {MOST_SUMS} sums"
    if (needed := _staging_bytes(stage, tiling, blocking)) > gpu.shared_bytes:
        return f"it needs {needed} bytes of shared memory, and a block has {gpu.shared_bytes}"
    return None


def work_bytes(stage: Stage, tiling: Tiling, blocking: Blocking) -> int:
    """The shared memory that a nest needs while it runs, after its kernel's scratch."""
    if blocking.depth:
        return _staging_bytes(stage, tiling, blocking)
    if stage.reduce and blocking.across > 1 and any(name.is_reduced for name in tiling.across):
        return blocking.across * blocking.down * tiling.rows * max(stage.reduce.dtype.size, 4)
    return 0


def blocking_problem(stage: Stage, tiling: Tiling, blocking: Blocking, gpu: Gpu) -> str | None:
    if min(blocking.across, blocking.down, blocking.buffers) < 1 or blocking.depth < 0 or blocking.width not in WIDTHS:
        return f"a block has at least one row of one thread, and a width that is one of {WIDTHS}"
    if blocking.depth:
        return product_problem(stage, tiling, blocking, gpu)
    if blocking.instruction or blocking.swizzled or blocking.buffers > 1:
        return "only a product with a depth has an instruction, buffers or a swizzle"
    if (threads := blocking.across * blocking.down) > gpu.most_threads:
        return f"it needs {threads} threads, and a block has at most {gpu.most_threads}"
    if any(name.is_reduced for name in tiling.across) and blocking.across.bit_count() != 1:
        return "the threads that share a sum are a power of two"
    return None


def order_problem(stage: Stage, tiling: Tiling, blocking: Blocking) -> str | None:
    """Why a block would take a reduction's terms out of their canonical order."""
    reduce, along = stage.reduce, [name for name in tiling.across if name.is_reduced]
    if not reduce or not reduce.dtype.is_float:
        return None
    if blocking.instruction:
        return "a matrix instruction sums in an order of its own"
    if stage.virtual_lanes == 1:
        dealt = prod(stage.extents[name] for name in along) > 1
        return "its terms are taken one after another, so threads cannot share them" if dealt else None
    last = REDUCED.axis(len(reduce.extents) - 1)
    if (along, blocking.across, tiling.vectors, blocking.width) != ([last], stage.virtual_lanes, 1, 1):
        return f"its terms are dealt to {stage.virtual_lanes} lanes, so as many threads must take one each along {last}"
    return None


def nest_problem(kernel: Kernel, nest: Nest, gpu: Gpu) -> str | None:
    if nest.blocking is None:
        return "on a GPU each nest needs a blocking"
    if nest.storage.layout.width or nest.tiling.prefetch:
        return "a GPU has no panels"
    if nest.storage.layout.is_padded or nest.tiling.borders:
        return "a GPU has no margins, multiple or borders"
    if (dot := nest.stage.dot) and (dot.arithmetic.is_narrow or dot.quads):
        return f"a GPU sums products in f32 or f64, and this one needs a processor's {dot.arithmetic} arithmetic"
    if nest.blocking.rides:
        return None if nest.blocking == RIDING else "a nest that rides on a product has no threads of its own"
    if kernel.is_resident and nest.blocking.instruction not in INSTRUCTIONS:
        return "each nest of a resident kernel names its instruction"
    if not kernel.is_resident and (problem := blocking_problem(nest.stage, nest.tiling, nest.blocking, gpu)):
        return problem
    if (threads := nest.blocking.threads) != kernel.threads:
        return f"its blocking has {threads} threads, and its kernel {kernel.threads}"
    return None


def rides_on(stage: Stage, earlier: Sequence[Stage]) -> bool:
    """Whether it is a map of these stages, cell by cell."""
    names, cell = {each.name for each in earlier}, axes(RESULT, stage.shape)
    own = [load for load in stage.loads if load.tensor in names]
    return bool(own) and not stage.reduce and stage.shape == earlier[0].shape and all(x.index == cell for x in own)


def riding_problem(kernel: Kernel) -> str | None:
    """Why a kernel's riders cannot run. An update would overwrite what other blocks may still read."""
    first, stages = kernel.nests[0], [nest.stage for nest in kernel.nests]
    if kernel.grid or kernel.riders != kernel.nests[1:] or not (first.blocking and first.blocking.depth):
        return "nests ride only on a staged product with no grid, and then all its kernel's others do"
    if any(nest.storage.space in ("scratch", "weight") or nest.turn for nest in kernel.nests):
        return "a kernel with riders has no scratch, updates or turns"
    astray = (stage for n, stage in enumerate(stages[1:], 1) if not rides_on(stage, stages[:n]))
    return next((f"{stage.name} is no map of the cells that its thread holds" for stage in astray), None)


def shared_bytes(kernel: Kernel) -> int:
    """The shared memory that a kernel needs, if its nests have no problem."""
    scratch = (n.storage.offset + kernel.stored_bytes(n) for n in kernel.nests if n.storage.space == "scratch")
    work = (work_bytes(nest.stage, nest.tiling, nest.blocking) for nest in kernel.nests if nest.blocking)
    return aligned(max(scratch, default=0)) + max(work, default=0)


def has_barriers(kernel: Kernel, gpu: Gpu) -> bool:
    """Whether a block's threads wait for each other. Those of one warp fold a sum by shuffles, except in OpenCL."""
    nest, *others = kernel.nests
    assert nest.blocking
    if others or nest.blocking.depth:
        return True
    shuffles = gpu.backend != "opencl" and not kernel.threads % gpu.warp and nest.blocking.across <= gpu.warp
    is_wide = nest.stage.reduce is not None and nest.stage.reduce.dtype is DType.F64
    return bool(work_bytes(nest.stage, nest.tiling, nest.blocking)) and (is_wide or not shuffles)


def launch_problem(launch: Sequence[Kernel], gpu: Gpu) -> str | None:
    """Why blocks of one size cannot run all these kernels. Smaller blocks share one, if they have no barrier.

    Only CUDA has a barrier for some of a block's warps, which lets the others leave.
    """
    threads = max(kernel.threads for kernel in launch)
    for kernel in launch if len(launch) > 1 else ():
        if kernel.setup or threads % kernel.threads:
            return f"{kernel.name} runs only once, or its threads do not divide {threads}"
        fits = kernel.threads == threads or (gpu.backend == "cuda" and not kernel.threads % gpu.warp)
        # PoCL loses threads' work where a barrier stands in a branch.
        if has_barriers(kernel, gpu) and (not fits or gpu.backend == "opencl"):
            return f"{kernel.name} has barriers, which do not suit the launch"
    return None


def loop_problem(kernel: Kernel, loop: Sequence[Nest]) -> str | None:
    """Why these nests cannot take turns."""
    count, own = loop[0].stage.shape[:1], {nest.stage.name for nest in loop}
    passing = {nest.stage.name for nest in loop if nest.is_per_turn}
    if not loop[0].is_per_turn or loop[-1].is_per_turn:
        return "a loop has nests with the turn i0, and then some with k0"
    for nest in loop:
        stage, last, taken = nest.stage, nest.stage.body[-1], (*nest.tiling.across, *map(RESULT.axis, nest.bound))
        if nest.is_per_turn:
            fits = nest.turn == RESULT.axis(0) and stage.shape[:1] == count and nest.storage.space == "scratch"
        else:
            is_total = isinstance(last, Reduce) and last.extents == count and not last.limit
            fits = is_total and nest.turn == REDUCED.axis(0) and nest.storage.space in ("scratch", "arena")
            term = stage.body[last.term] if isinstance(last, Reduce) else last
            fits = fits and isinstance(term, Load) and term.tensor in passing
            fits = fits and (not stage.span or stage.span.index == axis(REDUCED.axis(0), count[0]))
        if not fits or nest.turn in taken or stage.scatters or not stage.type.cells:
            return f"{stage.name} cannot take turns along {nest.turn}"
        for load in (load for load in stage.loads if load.tensor in own):
            if load.tensor not in passing or load.index[0] != axis(str(nest.turn), count[0]):
                return f"{stage.name} reads {load.tensor} outside its turn"
    outside = (load for nest in kernel.nests if nest.stage.name not in own for load in nest.stage.loads)
    return next((f"{load.tensor} is read after its turn" for load in outside if load.tensor in passing), None)
