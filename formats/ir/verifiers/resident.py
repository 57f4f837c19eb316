"""Resident kernels, whose scratch never leaves the registers. Attention is the usual one.

The last axis of the grid gives a task its rows, and each warp keeps its own share of them from the first nest to the
last. Every stage lies in the warp as the sums of a matrix instruction do, so one product's result is the next one's
operand. Only operands from other kernels pass through shared memory.
"""

from dataclasses import replace
from typing import NamedTuple

from ocannlc.formats.ir.affine import Load, Reduce, reachable
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import axis
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Kernel, Nest, Tiling, aligned
from ocannlc.formats.ir.verifiers.gpu_legality import SWIZZLE_BYTES, product_problem, sides
from ocannlc.formats.targets.matrix import INSTRUCTIONS, Instruction

MOST_COLUMNS = 128
"""Of a stage, and also the most terms of a reduction."""


class Axes(NamedTuple):
    """A nest's axes that are longer than 1 within a task and a turn, apart from its rows."""

    columns: tuple[AxisName, ...]
    terms: tuple[AxisName, ...]

    @property
    def is_product(self) -> bool:
        return bool(self.columns and self.terms)


def suits(unit: Instruction) -> bool:
    """Whether a lane's operands lie as its sums do."""
    return unit.backend == "cuda" and (unit.types[0].size == 2 or unit.pieces > 1)


def axes_of(nest: Nest) -> Axes:
    taken = {nest.turn, *map(RESULT.axis, nest.bound)}
    left = [name for name, extent in nest.stage.extents.items() if extent > 1 and name not in taken]
    return Axes(tuple(x for x in left if x.is_result), tuple(x for x in left if x.is_reduced))


def blocking_of(nest: Nest) -> tuple[Blocking, Instruction]:
    assert nest.blocking and nest.blocking.unit
    return nest.blocking, nest.blocking.unit


def as_tile(nest: Nest) -> Nest:
    """The nest with the tile that it really has: all its columns, and all its terms at once."""
    (blocking, unit), (columns, terms), extents = blocking_of(nest), axes_of(nest), nest.stage.extents
    width, depth = (aligned(extents[run[0]], unit.depth) if run else 0 for run in (columns, terms))
    tiling = Tiling(columns, max(width // unit.columns, 1), (RESULT.axis(nest.bound[-1]),), nest.tiling.rows)
    return replace(nest, tiling=tiling, blocking=replace(blocking, depth=depth, resident=False))


def operands_of(product: Nest) -> tuple[int, int]:
    """The steps that give the operand of the rows, and the one that the rows share."""
    found = sides(product.stage, as_tile(product).tiling)
    assert found
    return found


def has_fixed_operand(product: Nest) -> bool:
    """Whether its operand of the rows is the same in every turn, as the queries are."""
    return product.turn not in product.stage.varies[operands_of(product)[0]]


def staged_bytes(kernel: Kernel) -> int:
    """The buffers of the loop that needs the most."""

    def of(product: Nest) -> int:
        blocking, unit = blocking_of(tile := as_tile(product))
        rows, columns = blocking.tile(tile.tiling)
        lines = rows * has_fixed_operand(product) + columns * blocking.buffers
        return lines * blocking.depth * 2 * unit.pieces + 2 * SWIZZLE_BYTES

    return max(sum(of(nest) for nest in loop if axes_of(nest).is_product) for loop in kernel.loops())


def _reading_problem(nest: Nest, earlier: dict[Ref, Nest]) -> str | None:
    """A thread has only its own cells of what its kernel computes."""
    stage, own = nest.stage, axes_of(nest)
    for number, load in enumerate(stage.body):
        if not (isinstance(load, Load) and load.tensor in earlier):
            continue
        if stage.span and number in reachable(stage.body, [stage.span.first, stage.span.end]):
            return f"its span depends on {load.tensor}"
        source = earlier[load.tensor]
        if any(not index.is_within(size) for index, size in zip(load.index, source.stage.shape, strict=True)):
            return f"it reads beyond the ends of {load.tensor}"
        along = own.terms if own.terms and number in stage.term_steps else own.columns
        for column in axes_of(source).columns:
            if not along or load.index[column.number] != axis(along[0], source.stage.extents[column]):
                return f"it reads cells of {load.tensor} that another thread holds"
        if source.is_per_turn and not nest.is_per_turn and not _is_part(source, nest):
            return f"{load.tensor} must only reduce, as its total does"
    return None


def _is_part(part: Nest, total: Nest) -> bool:
    """Whether a turn's terms can go straight into the total."""
    reduce, whole = part.stage.reduce, total.stage.reduce
    if reduce is None or reduce is not part.stage.body[-1] or not axes_of(part).terms:
        return False
    return isinstance(whole, Reduce) and reduce.reduction == whole.reduction


def _nest_problem(nest: Nest, gpu: Gpu) -> str | None:
    stage, own = nest.stage, axes_of(nest)
    if any(len(run) > 1 or any(stage.extents[name] > MOST_COLUMNS for name in run) for run in own):
        return f"a task has one axis of columns and one of terms, each of at most {MOST_COLUMNS}"
    if stage.scatters or stage.limit or not all(stage.extents.values()) or nest.storage.space == "weight":
        return "it is a scatter, an update or empty, or has a limit"
    is_total = nest.turn is not None and not nest.is_per_turn
    if stage.reduce and (stage.reduce.dtype is not DType.F32 or not (own.terms or is_total)):
        return "a reduction is in f32, and has several terms"
    if not own.is_product:
        return None
    tile = as_tile(nest)
    assert tile.blocking
    return product_problem(stage, tile.tiling, tile.blocking, gpu) if nest.is_per_turn else "a product takes turns"


def resident_problem(kernel: Kernel, gpu: Gpu) -> str | None:
    """Why a kernel with a resident nest cannot run."""
    first, earlier = kernel.nests[0], dict[Ref, Nest]()
    if any((nest.blocking, nest.tiling.rows) != (first.blocking, first.tiling.rows) for nest in kernel.nests):
        return "the nests of a resident kernel have one blocking, and as many rows"
    assert first.blocking
    if not any(nest.turn for nest in kernel.nests):
        return "a resident kernel takes turns"
    blocking, unit = first.blocking, INSTRUCTIONS.get(first.blocking.instruction)
    if not (unit and unit.runs_on(gpu) and suits(unit)):
        return f"a resident kernel needs one of CUDA's instructions for 16 bits or pieces that {gpu.arch} has"
    if (blocking.across, blocking.width, blocking.depth, blocking.swizzled) != (1, 1, 0, True):
        return "a resident kernel has one warp across, a swizzle, and no width or depth"
    if blocking.threads > gpu.most_threads:
        return f"it needs {blocking.threads} threads, and a block has at most {gpu.most_threads}"
    rows = blocking.tile(first.tiling)[0]
    if [tile for _, tile in kernel.grid] != [*[1] * (len(kernel.grid) - 1), rows]:
        return f"a task must have {rows} rows along the grid's last axis, and one step of each other"
    for nest in kernel.nests:
        if problem := _nest_problem(nest, gpu) or _reading_problem(nest, earlier):
            return f"{nest.stage.name}: {problem}"
        if axes_of(nest).is_product:
            shared = reachable(nest.stage.body, operands_of(nest)[not has_fixed_operand(nest) :])
            if any(isinstance(x := nest.stage.body[n], Load) and x.tensor in earlier for n in shared):
                return f"{nest.stage.name}: what it stages must come from another kernel"
        earlier[nest.stage.name] = nest
    return _parts_problem(kernel)


def part_of(total: Nest) -> Ref:
    """The stage whose turns a total takes in."""
    reduce = total.stage.reduce
    term = total.stage.body[reduce.term] if isinstance(reduce, Reduce) else None
    assert isinstance(term, Load)
    return term.tensor


def _parts_problem(kernel: Kernel) -> str | None:
    """A part is never computed alone."""
    read = [load.tensor for nest in kernel.nests for load in nest.stage.loads]
    parts = (part_of(nest) for nest in kernel.nests if nest.turn and not nest.is_per_turn)
    return next((f"{name} is read by more than its total" for name in parts if read.count(name) > 1), None)
