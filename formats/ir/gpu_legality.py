"""What a GPU asks of a schedule, beyond the rules that every target shares."""

from math import prod

from ocannlc.formats.ir import staging
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.axes import REDUCED
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.scheduled import Kernel, Nest, Tiling, aligned

WIDTHS = (1, 2, 4, 8, 16)


def work_bytes(stage: Stage, tiling: Tiling, blocking: Blocking) -> int:
    """The shared memory that a nest needs while it runs, after its kernel's scratch."""
    if blocking.depth:
        return staging.shared_bytes(stage, tiling, blocking)
    if stage.reduce and blocking.across > 1 and any(name.is_reduced for name in tiling.across):
        return blocking.across * blocking.down * tiling.rows * max(stage.reduce.dtype.size, 4)
    return 0


def blocking_problem(stage: Stage, tiling: Tiling, blocking: Blocking, gpu: Gpu) -> str | None:
    if min(blocking.across, blocking.down, blocking.buffers) < 1 or blocking.depth < 0 or blocking.width not in WIDTHS:
        return f"a block has at least one row of one thread, and a width that is one of {WIDTHS}"
    if blocking.depth:
        return staging.product_problem(stage, tiling, blocking, gpu)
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
    if nest.storage.layout.is_padded:
        return "a GPU has no margins or multiple"
    if (dot := nest.stage.dot) and dot.arithmetic.is_narrow:
        return f"a GPU sums products in f32 or f64, and this one needs a processor's {dot.arithmetic} arithmetic"
    if problem := blocking_problem(nest.stage, nest.tiling, nest.blocking, gpu):
        return problem
    if (threads := staging.block_threads(nest.blocking)) != kernel.threads:
        return f"its blocking has {threads} threads, and its kernel {kernel.threads}"
    return None


def shared_bytes(kernel: Kernel) -> int:
    """For a kernel whose nests have no problem."""
    scratch = (n.storage.offset + kernel.stored_bytes(n) for n in kernel.nests if n.storage.space == "scratch")
    work = (work_bytes(nest.stage, nest.tiling, nest.blocking) for nest in kernel.nests if nest.blocking)
    return aligned(max(scratch, default=0)) + max(work, default=0)
