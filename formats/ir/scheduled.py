"""The scheduled stage: fused stages, and plain records of how each one is run and stored."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from math import prod
from typing import Literal

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Apply, Check, Load, Stage, reachable
from ocannlc.formats.ir.control.statements import Statement
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.indexing.symbolic import Count, Symbol, is_plural, typical, upper_bound
from ocannlc.formats.ir.program import Port, Requirement, Role, Shape, Update, Weight
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.targets.machine import Cpu

ALIGNMENT = 64
MOST_SHUFFLED = 8
"""A CPU loads and shuffles up to so many vectors, in place of one gather."""

Target = Cpu | Gpu


@frozen
class Needed:
    """Of a task's cells, only those from the least `first` to the greatest `end` along this axis are ever read.

    Both are i32 tensors from earlier kernels, which broadcast against the stage.
    """

    axis: AxisName
    first: Ref
    end: Ref


def loads_behind(stage: Stage, operand: int) -> list[Load]:
    """The loads that a product's first or second operand only converts or pairs. There are none if it does more."""
    steps = [stage.body[n] for n in reachable(stage.body, stage.dot.operands[operand:][:1] if stage.dot else ())]
    loads = [step for step in steps if isinstance(step, Load)]
    conversions = sum(isinstance(step, Apply) and step.function in ("cast", "pair") for step in steps)
    return loads if len(loads) + conversions == len(steps) else []


@frozen
class Border:
    """A promise that a product's operand, 0 or 1, reads only zeros unless a subscript is from `first` up to `end`."""

    operand: int
    axis: int
    first: int
    end: int

    def subscript(self, stage: Stage) -> Index:
        return loads_behind(stage, self.operand)[0].index[self.axis]


@frozen
class Tiling:
    """A register tile of `rows` by `vectors`, and the loops around it.

    The axes `across` are taken as one, and run along the vector lanes. They are either axes of the
    result or, for a reduction that ends in a horizontal step, its last axes. The axes `down` are taken
    as one too, and give the tile's rows. The remaining axes loop outside, in the order of memory.
    """

    across: tuple[AxisName, ...] = ()
    vectors: int = 1
    down: tuple[AxisName, ...] = ()
    rows: int = 1
    # Whether each row tile visits every column, or each panel of columns visits every row.
    rows_outside: bool = True
    unroll: int = 1
    # Whether the totals pass through the stack, so that what follows the reduction is emitted once.
    rolled: bool = False
    # A panelled operand whose next panel is fetched while this one is used.
    prefetch: Ref | None = None
    # If it is not 0, the innermost loop of terms is summed in runs of about so many, which loses fewer digits.
    run: int = 0
    # Whether a register tile is skipped if the stage's last step, a `where`, is false in all its cells. They then
    # keep what memory holds, so either the stage is stored `over` its last operand, or nothing needs those cells.
    conditional: bool = False
    needed: Needed | None = None
    # A register tile skips the terms at which all its rows lie beyond one of these.
    borders: tuple[Border, ...] = ()


@frozen
class Storage:
    """Where a stage is kept.

    `arena` lasts for a call, `constant` until a weight changes, and `output` is the caller's array.
    `weight` is an update's, written in place. `scratch` belongs to one thread, and holds only the tile
    of the task that is running.
    """

    space: Literal["arena", "scratch", "constant", "output", "weight"]
    layout: Layout
    offset: Count = 0
    # An earlier stage whose memory this one takes, cell for cell. Nothing reads that stage afterwards.
    over: Ref | None = None


@frozen
class Nest:
    """A stage's loops. `bound` says which of its axes follows each axis of the kernel's grid, by `Stage.axis`.

    On a CPU, the grid's last axis may cut the terms of a sum. The nest then *accumulates*: one task takes all the tiles
    along that axis in order, and each adds its terms to what the earlier ones have stored.
    """

    stage: Stage
    bound: tuple[int, ...]
    tiling: Tiling
    storage: Storage
    inlined: tuple[Ref, ...] = ()
    blocking: Blocking | None = None
    # On a GPU, an axis that a task takes in turns, in a loop with the neighbouring nests that have one. If it is `i0`,
    # scratch holds only one turn's cells. If it is `k0`, the nest adds each turn's to its own, and ends the loop.
    turn: AxisName | None = None

    @property
    def accumulates(self) -> bool:
        return any(axis >= len(self.stage.shape) for axis in self.bound)

    @property
    def is_per_turn(self) -> bool:
        return self.turn is not None and self.turn.is_result


@frozen
class Kernel:
    """Nests that share outer axes. A task runs them in turn on one tile of the grid.

    The grid lists `(extent, tile)` for each axis. Tasks are independent, and threads share them out.
    Along a free extent a call may use smaller tiles, to give the threads even shares.
    """

    name: str
    grid: tuple[tuple[Count, int], ...]
    nests: tuple[Nest, ...]
    # Setup kernels read only weights. They run when the program is loaded or a weight is assigned.
    setup: bool = False
    # The cost model's estimate.
    cycles: int = 0
    # On a GPU, the number of threads in a block.
    threads: int = 0
    # On a GPU, whether it shares the launch of the kernel before it, and so runs at the same time.
    beside: bool = False

    @property
    def is_resident(self) -> bool:
        return any(nest.blocking and nest.blocking.resident for nest in self.nests)

    @property
    def accumulates(self) -> bool:
        return any(nest.accumulates for nest in self.nests)

    @property
    def riders(self) -> tuple[Nest, ...]:
        """The maps that its first nest's threads compute from the cells that they hold."""
        return tuple(nest for nest in self.nests if nest.blocking and nest.blocking.rides)

    def loops(self) -> list[list[Nest]]:
        """Its nests in runs: those that take turns together, and each of the others alone."""
        runs: list[list[Nest]] = []
        for before, nest in pairwise((None, *self.nests)):
            assert nest
            if not (before and before.turn and nest.turn and (before.is_per_turn or not nest.is_per_turn)):
                runs.append([])
            runs[-1].append(nest)
        return runs

    def in_one_turn(self, nest: Nest) -> tuple["Kernel", Nest]:
        """The kernel and the nest as if the nest's turns, if it has any, were one more axis of the grid."""
        if not nest.is_per_turn:
            return self, nest
        return replace(self, grid=(*self.grid, (nest.stage.shape[0], 1))), replace(nest, bound=(*nest.bound, 0))

    @property
    def tasks(self) -> int:
        """The number of its tasks, which on a GPU are blocks."""
        if not self.grid and len(self.nests) == 1 + len(self.riders) and (nest := self.nests[0]).blocking:
            return tiles_of(nest.stage, nest.tiling, nest.blocking)
        return prod(-(-extent // tile) for extent, tile in self.grid[: -1 if self.accumulates else None])

    def temporaries(self) -> set[Ref]:
        """Its stages that are gone when it ends: those in scratch, and those that it overwrites."""
        overwritten = {nest.storage.over for nest in self.nests}
        return {x.stage.name for x in self.nests if x.storage.space == "scratch" or x.stage.name in overwritten}

    def stored_shape(self, nest: Nest) -> Shape:
        if nest.storage.space != "scratch":
            return nest.stage.shape
        tiles = {axis: tile for axis, (_, tile) in zip(nest.bound, self.grid, strict=True)}
        tiles |= {0: 1} if nest.is_per_turn else {}
        return tuple(tiles.get(axis, size) for axis, size in enumerate(nest.stage.shape))

    def stored_bytes(self, nest: Nest) -> int:
        return nest.storage.layout.cells(self.stored_shape(nest)) * nest.stage.dtype.size


@frozen
class Entry:
    name: str
    inputs: tuple[Port, ...]
    kernels: tuple[Kernel, ...]
    outputs: tuple[Port, ...]
    updates: tuple[Update, ...] = ()
    checks: tuple[Check, ...] = ()
    role: Role = Role.CALL
    requirements: tuple[Requirement, ...] = ()
    # An entry with statements has nothing else. `sizes` are a block's free sizes, which its inputs need not show.
    control: tuple[Statement, ...] = ()
    sizes: tuple[Symbol, ...] = ()

    @property
    def has_control(self) -> bool:
        return bool(self.control)

    def nests(self) -> Iterator[tuple[Kernel, Nest]]:
        return ((kernel, nest) for kernel in self.kernels for nest in kernel.nests)

    def output_homes(self) -> dict[Ref, Ref]:
        """For each stage that belongs in an output's memory, that output: itself, or one that is stored over it."""
        homes = {port.tensor: port.tensor for port in self.outputs}
        for _, nest in reversed(list(self.nests())):
            if nest.storage.over and nest.stage.name in homes:
                homes[nest.storage.over] = homes[nest.stage.name]
        return homes

    def launches(self) -> list[list[Kernel]]:
        """Its kernels, with those that run side by side together."""
        found: list[list[Kernel]] = []
        for kernel in self.kernels:
            found += [] if kernel.beside and found else [[]]
            found[-1].append(kernel)
        return found

    def bytes_in(self, space: str) -> int:
        ends = dict.fromkeys(n.storage.offset + k.stored_bytes(n) for k, n in self.nests() if n.storage.space == space)
        return aligned(reduce(upper_bound, sorted(ends, key=typical, reverse=True), 0))

    def transient_bytes(self, threads: int) -> int:
        """The arena, and the scratch of each thread that has work. A GPU's scratch is its shared memory."""
        if any(kernel.threads for kernel in self.kernels):
            return self.bytes_in("arena")
        busy = threads if any(is_plural(kernel.tasks) for kernel in self.kernels) else 1
        return self.bytes_in("arena") + busy * self.bytes_in("scratch")


@frozen
class KernelInfo:
    """What `show` and `bench` say of a kernel. `flops` counts its contractions."""

    name: str
    stages: tuple[str, ...]
    instructions: str
    tasks: Count
    flops: Count
    setup: bool = False
    # The cost model's estimate, or 0 if there is none.
    cycles: int = 0
    # Its compulsory traffic, and the part of that which reads weights and constants.
    bytes: Count = 0
    weight_bytes: Count = 0
    # The model's source lines or ONNX nodes that it computes, and the names of the weights that it reads.
    origins: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    # Whether the data decides how much it does, so that these figures are only those of a usual call.
    depends_on_data: bool = False


@frozen
class Search:
    """How the schedule was found. `cost` is the model's estimate of one call, in cycles."""

    chosen_by: Literal["model", "search", "replay"]
    space: int
    expanded: int
    scored: int
    fathomed: int
    refuted: int
    timed: int
    cost: int
    seconds: float = 0.0


@frozen
class Scheduled:
    weights: tuple[Weight, ...]
    # One for each weight.
    layouts: tuple[Layout, ...]
    entries: tuple[Entry, ...]
    target: Target
    # The number of the host's threads, so 1 for a GPU.
    threads: int
    search: Search

    @property
    def compute(self) -> str:
        """The narrow arithmetic that some product really uses, such as `f16`, `i8` or `bf16+i8`, or else `f32`."""
        dots = (dot for entry in self.entries for _, nest in entry.nests() if (dot := nest.stage.dot))
        return "+".join(sorted({str(dot.arithmetic) for dot in dots if dot.quads or dot.arithmetic.is_narrow})) or "f32"


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def tiles_of(stage: Stage, tiling: Tiling, blocking: Blocking) -> int:
    """How many tiles of a block cover a stage."""
    cells = {RESULT.axis(n): size for n, size in enumerate(stage.shape) if n or not stage.scatters}
    rows, columns = (prod([cells.pop(name, 1) for name in run]) for run in (tiling.down, tiling.across))
    height, width = blocking.tile(tiling)
    return (tiling.rows if stage.scatters else -(-rows // height)) * -(-columns // width) * prod(cells.values())


def lanes_of(stage: Stage, cpu: Cpu) -> int:
    reduce = stage.reduce
    if reduce and reduce.dtype is DType.F16:
        # Its accumulators fill a register, but a vector never spans more than the virtual lanes.
        lanes = cpu.vector_bytes // reduce.dtype.size
        return min(lanes, stage.virtual_lanes) if stage.virtual_lanes > 1 else lanes
    return cpu.lanes((reduce or stage).dtype)


def keeps_to_span(stage: Stage, tiling: Tiling) -> bool:
    """Whether a CPU's tile takes only the terms within its cells' spans. Other loops may ignore a span."""
    if (
        not (stage.reduce and stage.span)
        or stage.span_moves
        or stage.limit
        or len(stage.reduce.extents) > 1
        or stage.word_axes
    ):
        return False
    index, term = stage.span.index, REDUCED.axis(0)
    is_shared = (index.names() - {term}).isdisjoint(tiling.down + tiling.across)
    return is_shared and index.stride(term) == 1 and all((index.stride(name) or 0) > 0 for name in index.names())


def keeps_to_moving_span(stage: Stage, tiling: Tiling) -> bool:
    """Whether a nest that accumulates leaves alone the cells that no term of a tile of the grid reaches."""
    if not (stage.span and stage.span_moves and stage.span.index.sole_axis()):
        return False
    return (stage.varies[stage.span.first] | stage.varies[stage.span.end]).isdisjoint(tiling.down + tiling.across)


def followed_axes(load: Load, dimensions: tuple[int, ...], of_terms: Stage | None = None) -> tuple[int, ...] | None:
    """The axes of a stage that a load uses, just as they are, for these dimensions of its tensor.

    Reduced axes count only if that stage is given.
    """
    used = [load.index[dimension].sole_axis() for dimension in dimensions if dimension < len(load.index)]
    names = [axis.name for axis in used if axis and (axis.name.is_result or (of_terms and axis.name.is_reduced))]
    first_term = len(of_terms.shape) if of_terms else 0
    followed = tuple(name.number + first_term * name.is_reduced for name in names)
    return followed if len(followed) == len(dimensions) else None


def without_schedule(program: Scheduled) -> affine.Affine:
    """What the program computes."""
    entries = tuple(
        affine.Entry(
            e.name,
            e.inputs,
            tuple(nest.stage for _, nest in e.nests()),
            e.outputs,
            e.updates,
            e.checks,
            e.role,
            e.requirements,
            e.control,
            e.sizes,
        )
        for e in program.entries
    )
    return affine.Affine(program.weights, entries)


def lifetimes(entry: Entry) -> dict[Ref, tuple[int, int]]:
    """The first and last nest during which each stage must stay intact, counted through the entry.

    Tasks run at their own pace, so whatever the arena holds is in use for whole kernels. A stage that is stored
    over another is left out, and prolongs the other's life.
    """
    spans: dict[Ref, tuple[int, int]] = {}
    shared: set[Ref] = set()
    start = 0
    for launch in entry.launches():
        end, now = start + sum(len(kernel.nests) for kernel in launch) - 1, start
        for loop in (loop for kernel in launch for loop in kernel.loops()):
            # What outlasts a turn is in use for the whole loop.
            whole, passing = (now, now + len(loop) - 1), {nest.stage.name for nest in loop if nest.is_per_turn}
            for nest in loop:
                for name in (load.tensor for load in nest.stage.loads if load.tensor in spans):
                    spans[name] = spans[name][0], end if name in shared else now if name in passing else whole[1]
                if nest.storage.space != "scratch":
                    shared.add(nest.stage.name)
                own = (now, now) if nest.is_per_turn else whole
                spans[nest.stage.name], now = (start, end) if nest.stage.name in shared else own, now + 1
        start = end + 1
    for _, nest in reversed(list(entry.nests())):
        if base := nest.storage.over:
            spans[base] = spans[base][0], spans.pop(nest.stage.name)[1]
    forever = {nest.stage.name for _, nest in entry.nests() if nest.storage.space == "constant"}
    forever.update(check.tensor for check in entry.checks)
    return spans | dict.fromkeys(forever, (0, start))
