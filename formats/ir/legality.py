"""The verifier of the scheduled stage. A schedule that passes cannot race or leave its buffers."""

from bisect import bisect_left, insort
from dataclasses import replace
from heapq import heappop, heappush
from itertools import pairwise
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir import affine, gpu_legality
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.axes import REDUCED
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.layout import Layout, row_major
from ocannlc.formats.ir.program import MAX_CELLS
from ocannlc.formats.ir.scheduled import (
    ALIGNMENT,
    Entry,
    Kernel,
    Nest,
    Scheduled,
    Target,
    Tiling,
    followed_axes,
    lanes_of,
    lifetimes,
    without_schedule,
)
from ocannlc.formats.targets.machine import LEVELS, Cpu

MAX_TILE = 64
MAX_TASKS = 1 << 30


def _has_condition(stage: Stage) -> bool:
    if not isinstance(last := stage.body[-1], affine.Apply) or last.function != "where":
        return False
    return not any(isinstance(stage.body[n], affine.Reducing) for n in affine.reachable(stage.body, last.operands[:1]))


def tiling_problem(stage: Stage, tiling: Tiling) -> str | None:
    names, chosen = list(stage.extents), tiling.across + tiling.down
    if len(set(chosen)) < len(chosen) or not set(chosen) <= set(names):
        return "the tiling repeats an axis, or names one that does not exist"
    if any(name.is_reduced for name in tiling.down):
        return "a tile's rows must be axes of the result"
    if any(name.is_reduced for name in tiling.across):
        reduced = [name for name in names if name.is_reduced]
        if list(tiling.across) != reduced[-len(tiling.across) :] or tiling.vectors.bit_count() != 1:
            return "lanes run along a reduction's last axes, in a number of vectors that is a power of two"
    if stage.scatters and (tiling.down or tiling.rows > 1 or any(n.is_reduced or n.number == 0 for n in tiling.across)):
        return "a scatter has one row, and its lanes run along the result's later axes"
    if min(tiling.rows, tiling.vectors, tiling.unroll, tiling.run + 1) < 1:
        return "a tile has at least one row and one vector"
    if tiling.rows * tiling.vectors > MAX_TILE or tiling.unroll > 16:
        return f"a tile has at most {MAX_TILE} vectors, and is unrolled at most 16 times"
    if tiling.prefetch and tiling.prefetch not in (load.tensor for load in stage.loads):
        return f"it prefetches {tiling.prefetch}, which it does not read"
    if tiling.conditional and not _has_condition(stage):
        return "a conditional stage ends in a `where` whose condition does not depend on its reduction"
    return None


def order_problem(stage: Stage, tiling: Tiling, cpu: Cpu) -> str | None:
    """Why a tiling would take a reduction's terms out of their canonical order. Integers have no order to keep."""
    reduce, along = stage.reduce, [name for name in tiling.across if name.is_reduced]
    if not reduce or not reduce.dtype.is_float:
        return None
    if tiling.run:
        return "its terms are taken one after another, and not in runs"
    if stage.virtual_lanes == 1:
        dealt = prod(stage.extents[name] for name in along) > 1
        return "its terms are taken one after another, so lanes cannot run along them" if dealt else None
    last, vectors = REDUCED.axis(len(reduce.extents) - 1), stage.virtual_lanes // lanes_of(stage, cpu)
    if (along, tiling.vectors) != ([last], vectors):
        return f"its terms are dealt to {stage.virtual_lanes} lanes, so {vectors} vectors must run along {last}"
    return None


def _arithmetic_problem(stage: Stage, cpu: Cpu) -> str | None:
    if (dot := stage.dot) and dot.arithmetic.is_narrow:
        return None if cpu.multiplies(dot.arithmetic) else f"the processor has no {dot.arithmetic} arithmetic"
    return None


def _target_problem(kernel: Kernel, nest: Nest, target: Target) -> str | None:
    if isinstance(target, Gpu):
        return gpu_legality.nest_problem(kernel, nest, target)
    return "only a GPU has blocks" if nest.blocking or kernel.threads else _arithmetic_problem(nest.stage, target)


def _sharing_problem(kernel: Kernel, nest: Nest, homes: dict[Ref, tuple[Kernel, Nest]]) -> str | None:
    """A task may read only its own tile of what its kernel computes."""
    shape = nest.stage.shape
    if len(set(nest.bound)) != len(kernel.grid) or len(nest.bound) != len(kernel.grid):
        return "it must bind a different axis to each axis of the grid"
    if nest.stage.scatters and 0 in nest.bound:
        return "tasks cannot share out the axis that a scatter's positions choose"
    for bound, (extent, tile) in zip(nest.bound, kernel.grid, strict=True):
        if not 0 <= bound < len(shape) or shape[bound] != extent or not 1 <= tile < extent:
            return f"its axis {bound} does not match the grid's ({extent}, {tile})"
    for load in nest.stage.loads:
        if load.tensor not in homes:
            continue
        home, producer = homes[load.tensor]
        if home is kernel and followed_axes(load, producer.bound) != nest.bound:
            return f"it reads {load.tensor} outside the tile of its task"
        if home is not kernel and producer.storage.space == "scratch":
            return f"it reads {load.tensor}, which is another kernel's scratch"
    return None


def _storage_problem(kernel: Kernel, nest: Nest, outputs: set[Ref], updates: set[Ref], checks: set[Ref]) -> str | None:
    storage, stage = nest.storage, nest.stage
    if not storage.layout.fits(stage.shape):
        return "its layout does not fit its shape"
    if not 0 <= storage.offset < MAX_CELLS or storage.offset % ALIGNMENT:
        return f"its offset must be a multiple of {ALIGNMENT}"
    if (storage.space == "output") != (stage.name in outputs):
        return "the outputs, and nothing else, are kept in the output space"
    if storage.space == "output" and storage.layout != row_major(len(stage.shape)):
        return "an output must be row-major"
    if storage.space != "arena" and stage.name in checks:
        return "a check must be kept in the arena"
    if (storage.space == "weight") != (stage.name in updates):
        return "the updates, and nothing else, are kept in the weight space"
    if storage.space != "scratch" and (storage.space == "constant") != kernel.setup:
        return "setup kernels, and no others, write constants"
    return None


def _overwriting_problem(kernel: Kernel, nest: Nest, homes: dict[Ref, tuple[Kernel, Nest]]) -> str | None:
    """A stage that is stored over another must fit it exactly, and change no cell that is still to be read."""
    stage, storage, name = nest.stage, nest.storage, nest.storage.over
    if name is None:
        return None
    base = homes[name][1] if any(load.tensor == name for load in stage.loads) and name in homes else None
    if not base or storage.space in ("output", "weight") or nest.blocking or stage.scatters:
        return f"on a CPU, a stage that is no result may be stored over one that it reads; {name} does not qualify"
    if (base.stage.type, base.storage) != (stage.type, replace(storage, over=None)):
        return f"it is stored over {name}, and so must have its type, space, layout and offset"
    loads = ((reader, load) for reader in kernel.nests for load in reader.stage.loads if load.tensor == name)
    if affine.reads_other_cells(stage, name) or any(followed_axes(x, nest.bound) != r.bound for r, x in loads):
        return f"it overwrites cells of {name} that are still to be read"
    return None


def _verify_disjoint(entry: Entry, space: str) -> None:
    spans = lifetimes(entry)
    blocks = sorted(
        (*spans[nest.stage.name], nest.storage.offset, size, nest.stage.name)
        for kernel, nest in entry.nests()
        if nest.storage.space == space and not nest.storage.over and (size := kernel.stored_bytes(nest))
    )
    live: list[tuple[int, int, Ref]] = []
    ending: list[tuple[int, tuple[int, int, Ref]]] = []
    for first, last, offset, size, name in blocks:
        while ending and ending[0][0] < first:
            del live[bisect_left(live, heappop(ending)[1])]
        block = offset, offset + size, name
        place = bisect_left(live, block)
        for start, end, other in live[max(place - 1, 0) : place + 1]:
            if start < offset + size and offset < end:
                raise FormatError(f"{name} overlaps {other} in the {space} while both are in use")
        insort(live, block)
        heappush(ending, (last, block))


def _verify_updates(entry: Entry, layouts: dict[Ref, Layout]) -> None:
    """An update overwrites its weight, so whatever could fail or needs the old value comes before."""
    targets = {update.tensor: update.weight for update in entry.updates}
    unchecked = {check.tensor for check in entry.checks}
    overwritten: set[Ref] = set()
    for kernel in entry.kernels:
        writers = {targets[nest.stage.name]: nest for nest in kernel.nests if nest.stage.name in targets}
        if writers and unchecked:
            raise FormatError(f"{kernel.name} updates a weight before every check has passed")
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


def _verify_entry(entry: Entry, state: set[Ref], target: Target) -> None:
    homes: dict[Ref, tuple[Kernel, Nest]] = {}
    overwritten: set[Ref | None] = set()
    varying = state | {port.tensor for port in entry.inputs}
    outputs, updates, checks = ({r.tensor for r in group} for group in (entry.outputs, entry.updates, entry.checks))
    for kernel, nest in entry.nests():
        problem = (
            tiling_problem(nest.stage, nest.tiling)
            or _target_problem(kernel, nest, target)
            or _sharing_problem(kernel, nest, homes)
            or _storage_problem(kernel, nest, outputs, updates, checks)
            or _overwriting_problem(kernel, nest, homes)
        )
        if lost := [load.tensor for load in nest.stage.loads if load.tensor in overwritten]:
            problem = f"it reads {lost[0]}, which has been overwritten"
        if kernel.setup and any(load.tensor in varying for load in nest.stage.loads):
            problem = "a setup kernel may read only constants, and weights that no call updates"
        if problem:
            raise FormatError(f"{nest.stage.name}: {problem}")
        homes[nest.stage.name] = kernel, nest
        overwritten.add(nest.storage.over)
        if not kernel.setup:
            varying.add(nest.stage.name)
    if any(not kernel.nests or kernel.tasks > MAX_TASKS for kernel in entry.kernels):
        raise FormatError("a kernel has at least one nest and at most 2^30 tasks")
    for kernel in entry.kernels:
        if isinstance(target, Gpu) and (needed := gpu_legality.shared_bytes(kernel)) > target.shared_bytes:
            raise FormatError(
                f"{kernel.name} needs {needed} bytes of shared memory, and a block has {target.shared_bytes}"
            )
    if any(later.setup and not earlier.setup for earlier, later in pairwise(entry.kernels)):
        raise FormatError("setup kernels come first")
    for space in ("arena", "scratch", "constant"):
        _verify_disjoint(entry, space)


def _verify_cpu(cpu: Cpu) -> None:
    described = (cpu.architecture, cpu.features, cpu.vector_bytes, cpu.has_fma)
    known = (level.with_extensions(cpu.features) for level in LEVELS.values())
    if described not in [(c.architecture, c.features, c.vector_bytes, c.has_fma) for c in known]:
        raise FormatError(f"the processor is none of {', '.join(LEVELS)}")
    if not cpu.tune.replace("-", "_").replace(".", "_").isidentifier():
        raise FormatError("the processor's name is not valid")


def verify(program: Scheduled) -> None:
    affine.verify(without_schedule(program))
    if isinstance(program.target, Cpu):
        _verify_cpu(program.target)
    if program.threads < 1:
        raise FormatError("the number of threads is not valid")
    fitting = [layout.fits(w.shape) for w, layout in zip(program.weights, program.layouts, strict=False)]
    if len(program.layouts) != len(program.weights) or not all(fitting):
        raise FormatError("each weight needs a layout that fits its shape")
    if any(layout.is_padded for layout in program.layouts):
        raise FormatError("a weight has no margins or multiple")
    state = {update.weight for entry in program.entries for update in entry.updates}
    for entry in program.entries:
        _verify_entry(entry, state, program.target)
        _verify_updates(entry, {w.tensor: x for w, x in zip(program.weights, program.layouts, strict=True)})


def verify_order(program: Scheduled) -> None:
    """What `numerics.reorder: false` asks on top of `verify`."""
    for entry in program.entries:
        for _, nest in entry.nests():
            if isinstance(program.target, Cpu):
                problem = order_problem(nest.stage, nest.tiling, program.target)
            else:
                assert nest.blocking
                problem = gpu_legality.order_problem(nest.stage, nest.tiling, nest.blocking)
            if problem:
                raise FormatError(f"{nest.stage.name}: numerics.reorder is false, and {problem}")
