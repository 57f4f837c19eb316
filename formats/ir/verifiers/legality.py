"""The verifier of the scheduled stage. A schedule that passes cannot race or leave its buffers."""

from bisect import bisect_left
from dataclasses import replace
from heapq import heappop, heappush
from itertools import pairwise
from math import prod
from operator import attrgetter

from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir import affine, scheduled
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.axes import REDUCED
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.indexing.symbolic import (
    Count,
    at_shortest,
    divides,
    is_free,
    is_plural,
    surely,
    symbols_of,
    typical,
    value_at,
)
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import (
    ALIGNMENT,
    Border,
    Entry,
    Kernel,
    Needed,
    Nest,
    Scheduled,
    Target,
    Tiling,
    followed_axes,
    loads_behind,
)
from ocannlc.formats.ir.verifiers import gpu_legality, resident
from ocannlc.formats.ir.verifiers.verifying import blaming, refuse, require
from ocannlc.formats.targets.machine import LEVELS, Cpu

MAX_TILE = 64
MAX_TAPS = 256
MAX_TASKS = 1 << 30
# Room for many tensors of the largest size, with no overflow in an address.
_MOST_BYTES = 1 << 60

Homes = dict[Ref, tuple[Kernel, Nest]]
"""Where each earlier stage is computed."""


def _has_condition(stage: Stage) -> bool:
    if not isinstance(last := stage.body[-1], affine.Apply) or last.function != "where":
        return False
    return not any(isinstance(stage.body[n], affine.Reducing) for n in affine.reachable(stage.body, last.operands[:1]))


def tiling_problem(stage: Stage, tiling: Tiling, blocking: Blocking | None = None) -> str | None:
    names, chosen = list(stage.extents), tiling.across + tiling.down
    if len(set(chosen)) < len(chosen) or not set(chosen) <= set(names):
        return "the tiling repeats an axis, or names one that does not exist"
    if any(name.is_reduced for name in tiling.down):
        return "a tile's rows must be axes of the result"
    if any(name.is_reduced for name in tiling.across):
        reduced = [name for name in names if name.is_reduced]
        if list(tiling.across) != reduced[-len(tiling.across) :] or tiling.vectors.bit_count() != 1:
            return "lanes run along a reduction's last axes, in a number of vectors that is a power of two"
    if stage.group_steps and (tiling.run or any(name.is_reduced for name in tiling.across)):
        return "a sum in groups has no runs, and no lanes along it"
    has_rows = tiling.down or (tiling.rows > 1 and not blocking)
    if stage.scatters and (has_rows or any(n.is_reduced or n.number == 0 for n in tiling.across)):
        return "a scatter has one row, and its lanes run along the result's later axes"
    if min(tiling.rows, tiling.vectors, tiling.unroll, tiling.run + 1) < 1:
        return "a tile has at least one row and one vector"
    if tiling.rows * tiling.vectors > MAX_TILE or tiling.unroll > 16:
        return f"a tile has at most {MAX_TILE} vectors, and is unrolled at most 16 times"
    if tiling.prefetch and tiling.prefetch not in (load.tensor for load in stage.loads):
        return f"it prefetches {tiling.prefetch}, which it does not read"
    if tiling.conditional and not _has_condition(stage):
        return "a conditional stage ends in a `where` whose condition does not depend on its reduction"
    return next(filter(None, (border_problem(stage, tiling, border) for border in tiling.borders)), None)


def border_problem(stage: Stage, tiling: Tiling, border: Border) -> str | None:
    loads = loads_behind(stage, border.operand) if border.operand in (0, 1) else []
    if not (loads and stage.dot and stage.dot.dtype.is_float) or stage.word_axes or stage.group_steps:
        return "a border belongs to an operand that a product of floats only loads"
    places = {(load.tensor, load.index[border.axis]) if 0 <= border.axis < len(load.index) else None for load in loads}
    if len(places) > 1 or None in places:
        return "a border's axis must have one subscript in all of the operand's loads"
    index, extents = border.subscript(stage), stage.extents
    names = index.names()
    if not names <= extents.keys() or is_free(border.first, border.end, *index.bounds(), *(extents[n] for n in names)):
        return "a border has no lookups and no free sizes"
    moved = [extents[name] for name in names if index.stride(name)]
    if not moved or not 0 < prod(extents[name] for name in names) <= MAX_TAPS * max(moved):
        return f"a border's window slides along an axis, and has from 1 to {MAX_TAPS} taps"
    is_uneven = any(index.stride(name) is None for name in names if name.is_reduced or name in tiling.down)
    if is_uneven or any(name.is_reduced or name in names for name in tiling.across):
        return "a border's subscript moves evenly along terms and rows, and not along the lanes"
    return None


def order_problem(stage: Stage, tiling: Tiling, cpu: Cpu) -> str | None:
    """Why a tiling would take a reduction's terms out of their canonical order. Integers have no order to keep."""
    reduce, along = stage.reduce, [name for name in tiling.across if name.is_reduced]
    if not reduce or not reduce.dtype.is_float:
        return None
    if tiling.run:
        return "its terms are taken one after another, and not in runs"
    if tiling.borders:
        return "all its terms are taken, even those beyond a border"
    if stage.virtual_lanes == 1:
        dealt = is_plural(prod(stage.extents[name] for name in along))
        return "its terms are taken one after another, so lanes cannot run along them" if dealt else None
    last, vectors = REDUCED.axis(len(reduce.extents) - 1), stage.virtual_lanes // scheduled.lanes_of(stage, cpu)
    if (along, tiling.vectors) != ([last], vectors):
        return f"its terms are dealt to {stage.virtual_lanes} lanes, so {vectors} vectors must run along {last}"
    return None


def _verify_target(kernel: Kernel, nest: Nest, target: Target) -> None:
    if isinstance(target, Gpu):
        require(not nest.stage.span_moves, "on a GPU, a span has the same ends for every term")
        return refuse(gpu_legality.nest_problem(kernel, nest, target))
    require(not (nest.blocking or nest.turn or kernel.threads or kernel.beside), "only a GPU has blocks")
    if (dot := nest.stage.dot) and dot.arithmetic.is_narrow:
        require(target.multiplies(dot.arithmetic), f"the processor has no {dot.arithmetic} arithmetic")


def _verify_sharing(kernel: Kernel, nest: Nest, homes: Homes) -> None:
    """A task may read only its own tile of what its kernel computes."""
    shape, bound = tuple(nest.stage.extents.values()), nest.bound
    require(len(set(bound)) == len(bound) == len(kernel.grid), "it must bind a different axis to each axis of the grid")
    if nest.stage.scatters and 0 in bound:
        require(not nest.blocking and nest.stage.scatters_whole(nest.tiling.across), "tasks cannot share out its rows")
    for axis, (extent, tile) in zip(bound, kernel.grid, strict=True):
        matches = 0 <= axis < len(shape) and shape[axis] == extent and tile >= 1 and (is_free(extent) or tile < extent)
        require(matches, f"its axis {axis} does not match the grid's ({extent}, {tile})")
    if nest.accumulates:
        _verify_accumulating(kernel, nest)
    if nest.tiling.needed:
        _verify_needed(kernel, nest, nest.tiling.needed, homes)
    for name, load in ((load.tensor, load) for load in nest.stage.loads if load.tensor in homes):
        home, producer = homes[name]
        if home is kernel:
            is_own = followed_axes(load, producer.bound, nest.stage) == bound
            require(is_own, f"it reads {name} outside the tile of its task")
        else:
            require(producer.storage.space != "scratch", f"it reads {name}, which is another kernel's scratch")


def _verify_accumulating(kernel: Kernel, nest: Nest) -> None:
    stage, tiling, storage = nest.stage, nest.tiling, nest.storage
    is_last = max(nest.bound[:-1], default=-1) < len(stage.shape) and not is_free(*(size for size, _ in kernel.grid))
    require(is_last and not nest.blocking, "only the last axis of a CPU's fixed grid may cut a sum's terms")
    is_plain = stage.dot is stage.body[-1] and stage.dtype is DType.F32 and not (stage.limit or stage.group_steps)
    require(is_plain and not stage.word_axes, "a nest that accumulates is a product in f32, with nothing after it")
    is_simple = not (tiling.needed or tiling.borders or any(name.is_reduced for name in tiling.across))
    require(is_simple, "a nest that accumulates has no lanes along its terms, and no `needed` or `borders`")
    is_kept = storage.space == "arena" and not (storage.over or storage.layout.margins)
    require(is_kept, "a nest that accumulates has a place of its own in the arena, with no margins")


def _verify_needed(kernel: Kernel, nest: Nest, needed: Needed, homes: Homes) -> None:
    shape, read = nest.stage.shape, {load.tensor for other in kernel.nests for load in other.stage.loads}
    is_plain = not (nest.blocking or nest.stage.scatters or any(name.is_reduced for name in nest.tiling.across))
    require(is_plain and needed.axis.is_result and needed.axis.number < len(shape), "it cannot skip along that axis")
    for name in (needed.first, needed.end):
        require(name in read and name in homes and homes[name][0] is not kernel, f"{name} is not its kernel's operand")
        ends = homes[name][1].stage
        fits = len(ends.shape) == len(shape) and all(size in (1, shape[n]) for n, size in enumerate(ends.shape))
        require(fits and ends.dtype is DType.I32, f"{name} must be i32, and broadcast against it")


def _verify_storage(kernel: Kernel, nest: Nest, outputs: set[Ref], updates: set[Ref], checks: set[Ref]) -> None:
    name, shape = nest.stage.name, nest.stage.shape
    space, layout, offset = nest.storage.space, nest.storage.layout, nest.storage.offset
    require(layout.fits(shape), "its layout does not fit its shape")
    require(surely(0, offset) and divides(ALIGNMENT, offset), f"its offset must be a multiple of {ALIGNMENT}")
    require(at_shortest(offset) < _MOST_BYTES, "its offset is too large")
    require((space == "output") == (name in outputs), "the output space is for outputs, and what they overwrite")
    require(space != "output" or layout == row_major(len(shape)), "an output must be row-major")
    require(space == "arena" or name not in checks, "a check must be kept in the arena")
    require((space == "weight") == (name in updates), "the updates, and nothing else, are kept in the weight space")
    require(space == "scratch" or (space == "constant") == kernel.setup, "setup kernels, and only they, set constants")


def _verify_overwriting(kernel: Kernel, nest: Nest, name: Ref, homes: Homes) -> None:
    """A stage that is stored over the one of this name must fit it exactly, and change no cell that is still needed."""
    stage, storage = nest.stage, nest.storage
    reads_it = name in homes and any(load.tensor == name for load in stage.loads)
    allowed = reads_it and storage.space != "weight" and not nest.blocking and not stage.scatters
    require(allowed, f"on a CPU, all but an update may be stored over a stage that it reads; {name} does not qualify")
    _, base = homes[name]
    fits = base.stage.type == stage.type and replace(base.storage, over=name) == storage
    require(fits, f"it is stored over {name}, and so must have its type, space, layout and offset")
    loads = ((reader, load) for reader in kernel.nests for load in reader.stage.loads if load.tensor == name)
    if affine.reads_other_cells(stage, name) or any(followed_axes(x, nest.bound, r.stage) != r.bound for r, x in loads):
        raise FormatError(f"it overwrites cells of {name} that are still to be read")


def _rank_of(offset: Count) -> int:
    """It orders offsets. Typical sizes alone would not, because a tensor may be empty at them."""
    symbols = symbols_of(offset)
    ends = ({s.name: s.least for s in symbols}, {s.name: s.most for s in symbols})
    return typical(offset) + sum(value_at(offset, sizes) for sizes in ends)


def _verify_disjoint(entry: Entry, space: str) -> None:
    spans = scheduled.lifetimes(entry)
    stored = [
        (nest.stage.name, nest.storage.offset, size)
        for kernel, nest in entry.nests()
        if nest.storage.space == space and not nest.storage.over and (size := kernel.stored_bytes(nest))
    ]
    # The blocks in use, by their order in memory. Each must end before the next starts, whatever the sizes are.
    live: list[tuple[int, int]] = []
    ending: list[tuple[int, tuple[int, int]]] = []
    for number in sorted(range(len(stored)), key=lambda number: spans[stored[number][0]]):
        first, last = spans[stored[number][0]]
        while ending and ending[0][0] < first:
            del live[bisect_left(live, heappop(ending)[1])]
        block = _rank_of(stored[number][1]), number
        live.insert(place := bisect_left(live, block), block)
        neighbours = [stored[other] for _, other in live[max(place - 1, 0) : place + 2]]
        for (lower, start, size), (upper, end, _) in pairwise(neighbours):
            require(surely(start + size, end), f"{upper} overlaps {lower} in the {space} while both are in use")
        heappush(ending, (last, block))


def _verify_updates(entry: Entry, layouts: dict[Ref, Layout]) -> None:
    """An update overwrites its weight, so whatever could fail or needs the old value comes before."""
    targets = {update.tensor: update.weight for update in entry.updates}
    unchecked = {check.tensor for check in entry.checks}
    overwritten: set[Ref] = set()
    for kernel in entry.kernels:
        writers = {targets[nest.stage.name]: nest for nest in kernel.nests if nest.stage.name in targets}
        require(not writers or not unchecked, f"{kernel.name} updates a weight before every check has passed")
        for nest in kernel.nests:
            stage, weight = nest.stage, targets.get(nest.stage.name)
            if weight and nest.storage.layout != layouts[weight]:
                raise FormatError(f"{stage.name} must have the layout of {weight}")
            for load in stage.loads:
                writer = writers.get(load.tensor)
                racing = writer and followed_axes(load, writer.bound) != nest.bound
                other_cell = writer is nest and affine.reads_other_cells(stage, load.tensor)
                if load.tensor in overwritten or racing or other_cell:
                    raise FormatError(f"{stage.name} reads {load.tensor}, which may already be updated")
            overwritten.update([weight] if weight else ())
            unchecked.discard(stage.name)


def _verify_independent(launch: list[Kernel], entry: Entry) -> None:
    targets, checks = {update.tensor: update.weight for update in entry.updates}, {x.tensor for x in entry.checks}
    names = [(nest.stage.name, kernel) for kernel in launch for nest in kernel.nests]
    writers = dict(names) | {targets[name]: kernel for name, kernel in names if name in targets}
    for kernel in launch:
        for load in (load for nest in kernel.nests for load in nest.stage.loads):
            require(writers.get(load.tensor, kernel) is kernel, f"{kernel.name} reads {load.tensor} as it is written")
    require(checks.isdisjoint(writers) or targets.keys().isdisjoint(writers), "an update runs beside a check")


def _verify_block(kernel: Kernel, gpu: Gpu) -> None:
    for loop in (loop for loop in kernel.loops() if loop[0].turn):
        refuse(gpu_legality.loop_problem(kernel, loop))
    if kernel.riders:
        refuse(gpu_legality.riding_problem(kernel))
    if kernel.is_resident:
        refuse(resident.resident_problem(kernel, gpu))
    needed = (resident.staged_bytes if kernel.is_resident else gpu_legality.shared_bytes)(kernel)
    available = gpu.shared_bytes
    require(needed <= available, f"{kernel.name} needs {needed} bytes of shared memory, and has {available}")


def _verify_entry(entry: Entry, state: set[Ref], target: Target) -> None:
    homes: Homes = {}
    overwritten: set[Ref | None] = set()
    varying = state | {port.tensor for port in entry.inputs}
    outputs = set(entry.output_homes())
    updates, checks = ({each.tensor for each in group} for group in (entry.updates, entry.checks))
    for kernel, nest in entry.nests():
        with blaming(nest.stage.name):
            for name in (load.tensor for load in nest.stage.loads):
                require(name not in overwritten, f"it reads {name}, which has been overwritten")
                if kernel.setup:
                    require(name not in varying, "a setup kernel may read only constants, and weights that stay fixed")
            if kernel.setup or nest.storage.space == "constant":
                is_fixed = not nest.stage.symbols and not is_free(nest.storage.offset)
                require(is_fixed, "a constant is made before any call, so it cannot depend on a free size")
            refuse(tiling_problem(nest.stage, nest.tiling, nest.blocking))
            _verify_target(kernel, nest, target)
            _verify_sharing(kernel, nest, homes)
            _verify_storage(kernel, nest, outputs, updates, checks)
            if nest.storage.over:
                _verify_overwriting(kernel, nest, nest.storage.over, homes)
        homes[nest.stage.name] = kernel, nest
        overwritten.add(nest.storage.over)
        if not kernel.setup:
            varying.add(nest.stage.name)
    for port in entry.outputs:
        require(port.tensor not in overwritten, f"the output {port.name} is overwritten")
    for kernel in entry.kernels:
        require(
            kernel.nests and typical(kernel.tasks) <= MAX_TASKS, "a kernel has at least one nest and at most 2^30 tasks"
        )
        if isinstance(target, Gpu):
            _verify_block(kernel, target)
    for launch in (launch for launch in entry.launches() if len(launch) > 1):
        assert isinstance(target, Gpu)
        refuse(gpu_legality.launch_problem(launch, target))
        _verify_independent(launch, entry)
    require(all(one.setup or not later.setup for one, later in pairwise(entry.kernels)), "setup kernels come first")
    for space in ("arena", "scratch", "constant"):
        _verify_disjoint(entry, space)


def _verify_cpu(cpu: Cpu) -> None:
    known = (level.with_extensions(cpu.features) for level in LEVELS.values())
    essentials = attrgetter("architecture", "features", "vector_bytes", "has_fma")
    require(essentials(cpu) in map(essentials, known), f"the processor is none of {', '.join(LEVELS)}")
    require(cpu.tune.replace("-", "_").replace(".", "_").isidentifier(), "the processor's name is not valid")


def verify(program: Scheduled) -> None:
    affine.verify(scheduled.without_schedule(program))
    if isinstance(program.target, Cpu):
        _verify_cpu(program.target)
    require(program.threads >= 1, "the number of threads is not valid")
    require(len(program.layouts) == len(program.weights), "each weight needs a layout")
    layouts = {weight.tensor: layout for weight, layout in zip(program.weights, program.layouts, strict=True)}
    require(all(layouts[w.tensor].fits(w.shape) for w in program.weights), "each weight needs a layout that fits")
    require(not any(layout.is_padded for layout in program.layouts), "a weight has no margins or multiple")
    state = {update.weight for entry in program.entries for update in entry.updates}
    for entry in program.entries:
        _verify_entry(entry, state, program.target)
        _verify_updates(entry, layouts)


def verify_order(program: Scheduled) -> None:
    """What `numerics.reorder: false` asks on top of `verify`."""
    for nest in (nest for entry in program.entries for _, nest in entry.nests()):
        if nest.accumulates:
            problem: str | None = "its terms are taken one after another, and not a tile of the grid at a time"
        elif isinstance(program.target, Cpu):
            problem = order_problem(nest.stage, nest.tiling, program.target)
        else:
            assert nest.blocking
            problem = gpu_legality.order_problem(nest.stage, nest.tiling, nest.blocking)
        require(not problem, f"{nest.stage.name}: numerics.reorder is false, and {problem}")
