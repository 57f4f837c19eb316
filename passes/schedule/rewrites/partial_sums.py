"""Split-K: a reduction with too few cells to fill a GPU is cut into parts, and then joined. It needs numerics.reorder.

y[()] = sum(x[k0], over=[4096])    ->    y_parts[i0] = sum(x[256*i0 + k0], over=[256])
                                         y[()] = sum(y_parts[k0], over=[16])
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.affine import Dot, Load, Reduce, Reducing, Stage, Step, dependencies
from ocannlc.formats.ir.axes import REDUCED, RESULT
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.index import axes, axis, named
from ocannlc.formats.ir.program import MAX_RANK, Shape, Types
from ocannlc.formats.targets.gpu_machines import GpuMachine
from ocannlc.passes.schedule.dataflow import Flow

# A block of this many threads on each unit fills the device.
_BLOCK = 256
# The cells of a product that a thread keeps, if each operand has as many rows or columns.
_TILE = 4
# The terms that a thread should keep, and how many cost more than a launch: alone, and then in a staged product.
_KEPT, _TOLERATED = (32, 256), (256, 768)


def _threads(stage: Stage, reduce: Reducing, types: Types) -> tuple[int, int, bool]:
    """How many threads the stage can keep busy, the terms of each, and whether it is a product of matrices."""
    cells, terms, extents, varies = stage.type.cells, prod(reduce.extents), stage.extents, dependencies(stage.body)
    if isinstance(reduce, Dot):
        one, other = (varies[operand] for operand in reduce.operands)
        if all(prod(extents[n] for n in own if n.is_result) >= _TILE for own in (one - other, other - one)):
            return cells // _TILE**2, terms, True
    largest = max(stage.loads, key=lambda load: types[load.tensor].cells, default=None)
    innermost = [index.names() for index in largest.index if index.names()][-1:] if largest else []
    # Threads share a sum that runs along memory.
    sharing = 1 if any(name.is_result for names in innermost for name in names) else min(terms, _BLOCK)
    return cells * sharing, terms // sharing, False


def _parts(extents: Shape, wanted: int) -> Shape:
    """For each reduced axis from the outermost on, a divisor. Together they are at most `wanted`."""
    found = []
    for extent in extents:
        found.append(next(count for count in range(min(wanted, extent), 0, -1) if extent % count == 0))
        wanted //= found[-1]
    return tuple(found)


def _cut(stage: Stage, reduce: Reducing, parts: Shape, name: Ref) -> Iterator[Stage]:
    counts, rest = (
        tuple(n for n in parts if n > 1),
        tuple(size // n for size, n in zip(reduce.extents, parts, strict=True)),
    )
    shape, position, builder = (*counts, *stage.shape), stage.body.index(reduce), BodyBuilder()
    loops = axes(RESULT, shape)
    outer, values = iter(loops), named(RESULT, loops[len(counts) :])
    for number, (count, size) in enumerate(zip(parts, rest, strict=True)):
        values[REDUCED.axis(number)] = axis(REDUCED.axis(number), size) + (next(outer) * size if count > 1 else 0)

    def shorter(number: int, step: Step) -> int | None:
        return builder.add(replace(step, extents=rest)) if isinstance(step, Reducing) else None

    yield Stage(name, shape, builder.finish(builder.copy(stage.body, values, shorter, root=position)))
    builder = BodyBuilder()
    part = builder.add(Load(reduce.dtype, name, (*axes(REDUCED, counts), *axes(RESULT, stage.shape))))
    total = builder.add(Reduce(reduce.dtype, reduce.reduction, part, counts))
    result = builder.copy(stage.body, {}, lambda number, step: total if number == position else None)
    yield replace(stage, body=builder.finish(result))


def with_partial_sums(flow: Flow, machine: GpuMachine) -> Flow:
    types, constants, stages = flow.types(), flow.constants(), list[Stage]()
    for stage in flow.stages:
        reduce, parts = stage.reduce, Shape()
        if reduce and not (stage.limit or stage.scatters or stage.name in constants) and stage.type.cells:
            threads, terms, staged = _threads(stage, reduce, types)
            if terms >= _TOLERATED[staged] and len(stage.extents) + len(reduce.extents) <= MAX_RANK:
                parts = _parts(reduce.extents, max(min(machine.units * _BLOCK // threads, terms // _KEPT[staged]), 1))
        stages += (
            _cut(stage, reduce, parts, flow.namer(f"{stage.name}_parts")) if reduce and prod(parts) > 1 else [stage]
        )
    return flow.with_stages(stages)
