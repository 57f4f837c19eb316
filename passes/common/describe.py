"""What `show` and `bench` say of each kernel: its instructions, its arithmetic and its traffic."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from ocannlc.formats.ir.affine import Load, Stage
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.axes import GRID, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis
from ocannlc.formats.ir.indexing.layout import row_major
from ocannlc.formats.ir.indexing.symbolic import is_free, largest, smallest, typical
from ocannlc.formats.ir.origins import KernelSources, Origins, kernel_sources
from ocannlc.formats.ir.program import MAX_CELLS
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, KernelInfo, Nest, Scheduled, Target, lanes_of
from ocannlc.formats.ir.verifiers.resident import as_tile, axes_of
from ocannlc.formats.targets.machine import WITHOUT_QUAD_INSTRUCTION, Cpu
from ocannlc.passes.common.borders import terms_within
from ocannlc.passes.common.staging import Homes, Part, as_staged, operands_of

_MOST_FLOPS = 1 << 62
_ADDED, _JOINED = ("tasks", "flops", "cycles", "bytes", "weight_bytes"), ("stages", "origins", "weights")


def describe_kernels(program: Scheduled, entry: Entry, origins: Origins) -> tuple[KernelInfo, ...]:
    """Arithmetic, tasks and traffic are formulas of any free sizes. Cycles are for their typical values."""
    lasting = {weight.tensor for weight in program.weights}
    lasting.update(nest.stage.name for _, nest in entry.nests() if nest.storage.space == "constant")
    homes = _homes(program, entry)

    def described(kernel: Kernel, sources: KernelSources) -> KernelInfo:
        # Conditional nests do next to nothing in an ordinary call.
        usual = [nest for nest in kernel.nests if not nest.tiling.conditional]
        flops = sum(map(_flops, usual))
        temporaries = kernel.temporaries()
        moved = {name: size for name, size in _traffic(usual).items() if name not in temporaries}
        return KernelInfo(
            kernel.name,
            stages=tuple(str(nest.stage.name) for nest in kernel.nests),
            instructions=", ".join(dict.fromkeys(_label(kernel, nest, program.target, homes) for nest in usual)),
            tasks=kernel.tasks,
            flops=flops if typical(flops) < _MOST_FLOPS else _MOST_FLOPS,
            setup=kernel.setup,
            cycles=kernel.cycles,
            bytes=sum(moved.values()),
            weight_bytes=sum(size for name, size in moved.items() if name in lasting),
            **sources._asdict(),
        )

    kernels = map(described, entry.kernels, kernel_sources(entry, program.weights, origins))
    return tuple(_as_one([next(kernels) for _ in launch]) for launch in entry.launches())


def _flops(nest: Nest) -> int:
    """A product's. Terms that it may skip do not count, so that no kernel beats its floor."""
    stage = nest.stage
    flops = 2 * stage.dot.products_per_term * prod(stage.extents.values()) if stage.dot else 0
    for within, terms in (terms_within(stage, border) for border in nest.tiling.borders):
        flops = flops * within // terms
    return flops


def _as_one(kernels: Sequence[KernelInfo]) -> KernelInfo:
    """Kernels that run side by side are timed together, so they are one row, under the name of the longest."""
    if len(kernels) == 1:
        return kernels[0]
    sums: dict[str, Any] = {name: sum(getattr(kernel, name) for kernel in kernels) for name in _ADDED}
    lists: dict[str, Any] = {
        name: tuple(dict.fromkeys(x for kernel in kernels for x in getattr(kernel, name))) for name in _JOINED
    }
    labels = dict.fromkeys(label for kernel in kernels for label in kernel.instructions.split(", "))
    return replace(max(kernels, key=lambda kernel: kernel.cycles), instructions=", ".join(labels), **sums | lists)


def _cells_read(load: Load, varying: frozenset[AxisName], stage: Stage) -> int:
    """A load reads no more cells than the loops that move it have turns, or than the box of its subscripts holds."""
    turns = prod(extent for axis, extent in stage.extents.items() if axis in varying)
    box = prod(largest(high - largest(low, 0) + 1, 0) for low, high in map(Index.bounds, load.index))
    return cells if is_free(cells := smallest(turns, box)) else min(cells, MAX_CELLS)


def _traffic(nests: Iterable[Nest]) -> dict[Ref, int]:
    """Compulsory traffic: the bytes of each tensor that these nests read or write, with each cell counted once."""
    moved: dict[Ref, int] = {}
    for nest in nests:
        stage = nest.stage
        cells, base = stage.type.cells, stage.scatter_base if nest.storage.space == "weight" else None
        if base and stage.reduce:
            cells = smallest(cells, prod(stage.shape[1:]) * prod(stage.reduce.extents))
        moved[stage.name] = cells * stage.dtype.size
        # Distinct loads of one tensor may be its halves or the same cells, so the largest stands for all.
        for step, varying in zip(stage.body, stage.varies, strict=True):
            if isinstance(step, Load):
                read = cells if step.tensor == base else _cells_read(step, varying, stage)
                moved[step.tensor] = largest(moved.get(step.tensor, 0), read * step.dtype.size)
    return moved


def _label(kernel: Kernel, nest: Nest, target: Target, homes: Homes) -> str:
    if isinstance(target, Cpu):
        return _cpu_label(kernel, nest, target)
    assert nest.blocking
    if kernel.is_resident:
        tile = as_tile(nest)
        return _staged_label(kernel, tile, target, homes) if axes_of(nest).is_product else "resident"
    if nest.blocking.rides:
        return "riding"
    return _staged_label(kernel, nest, target, homes) if nest.blocking.depth else _thread_label(nest, nest.blocking)


def _cpu_label(kernel: Kernel, nest: Nest, cpu: Cpu) -> str:
    """The type and lanes of a nest's arithmetic and, for a product, its instruction and its largest register tile."""
    stage, tiling, reduce, lanes = nest.stage, nest.tiling, nest.stage.reduce, lanes_of(nest.stage, cpu)
    extents = stage.extents | {stage.axis(n): tile for n, (_, tile) in zip(nest.bound, kernel.grid, strict=True)}
    rows, columns = (typical(prod(extents[name] for name in run)) for run in (tiling.down, tiling.across))
    dtype = (reduce or stage).dtype
    if not reduce and any(step.dtype is dtype.widened for step in stage.body):
        dtype = dtype.widened
    vector = f"{dtype}x{lanes}" if columns > 1 else f"{dtype}x1" if reduce and dtype.is_narrow else "scalar"
    if not stage.dot:
        return vector
    instruction = "dpbf16" if stage.dot.pairs else "fma" if cpu.has_fma and dtype.is_float else "mul+add"
    if stage.dot.quads:
        instruction = cpu.quad_instruction.name if cpu.quad_instruction else WITHOUT_QUAD_INSTRUCTION
        # A sum in groups ends as an f32, and its instructions are on i32.
        vector = vector.replace("f32", "i32")
    return f"{instruction}.{vector} {min(tiling.rows, rows)}x{min(tiling.vectors, -(-columns // lanes))}"


def _thread_label(nest: Nest, blocking: Blocking) -> str:
    """The type and width of a thread's arithmetic and, for a product, its register tile."""
    stage, tiling, reduce = nest.stage, nest.tiling, nest.stage.reduce
    dtype = (reduce or stage).dtype
    label = f"{dtype}x{blocking.width}"
    if stage.dot:
        label = f"{'fma' if dtype.is_float else 'mul+add'}.{label} {tiling.rows}x{tiling.vectors}"
    shares = blocking.across > 1 and any(name.is_reduced for name in tiling.across)
    return f"{label} reduce.{blocking.across}" if shares else label


def _staged_label(kernel: Kernel, nest: Nest, gpu: Gpu, homes: Homes) -> str:
    """The arithmetic, a block's rows, columns and terms, and the instructions that move the operands."""
    tiling, blocking = nest.tiling, nest.blocking
    assert blocking and nest.stage.reduce
    unit, dtype, staged = blocking.unit, nest.stage.reduce.dtype, as_staged(nest.stage, tiling, blocking)
    parts = _parts(*kernel.in_one_turn(nest))
    operands = [o for part in parts for o in operands_of(staged, tiling, blocking, part, gpu, homes)]
    words = [unit.label(gpu.arch) if unit else f"{'fma' if dtype.is_float else 'mul+add'}.{dtype}"]
    words.append("x".join(map(str, (*blocking.tile(tiling), blocking.depth))))
    words += ["ldmatrix"] if any(operand.by_ldmatrix for operand in operands) else []
    words += ["cp.async"] if any(operand.is_async for operand in operands) else []
    return " ".join(words)


def _parts(kernel: Kernel, nest: Nest) -> Iterator[Part]:
    """What each kind of task runs of a nest. A short last tile of the grid has code of its own."""
    choices = [
        [(tile, axis(GRID.axis(n), extent // tile) * tile), (extent % tile, ZERO + extent // tile * tile)]
        for n, (extent, tile) in enumerate(kernel.grid)
    ]
    names = [nest.stage.axis(bound) for bound in nest.bound]
    for chosen in product(*choices):
        extents = nest.stage.extents | {name: size for name, (size, _) in zip(names, chosen, strict=True)}
        if all(extents.values()):
            yield Part(extents, {name: origin for name, (_, origin) in zip(names, chosen, strict=True)})


def _homes(program: Scheduled, entry: Entry) -> Homes:
    homes = {w.tensor: (w.shape, layout) for w, layout in zip(program.weights, program.layouts, strict=True)}
    homes |= {port.tensor: (port.shape, row_major(len(port.shape))) for port in entry.inputs}
    kept = (nest for _, nest in entry.nests() if nest.storage.space != "scratch")
    return homes | {nest.stage.name: (nest.stage.shape, nest.storage.layout) for nest in kept}
