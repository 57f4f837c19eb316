"""Split-K: a reduction with too few cells to fill a GPU is cut into parts, and then joined. It needs numerics.reorder.

y[()] = sum(x[k0], over=[4096])    ->    y_parts[i0] = sum(x[256*i0 + k0], over=[256])
                                         y[()] = sum(y_parts[k0], over=[16])
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import MAX_STEPS, Dot, Load, Reduce, Reducing, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.functions import neutral
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import Index, axes, axis, named
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.program import MAX_RANK, Shape, Types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.ir.verifiers.gpu_legality import CHUNK_CELLS
from ocannlc.formats.targets.matrix import usable
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.gpu.layouts import settled_layouts
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.rewrites.attention import readers_of_scores

# A block of this many threads on each unit fills the device.
_BLOCK = 256
# The guards of a shorter last part take a few steps.
_MOST_STEPS = MAX_STEPS - 12
# The cells of a product that a thread keeps, if each operand has as many rows or columns.
_TILE = 4
# The terms that a thread should keep, and how many cost more than a launch: in any reduction, in a matmul, and in
# one on a matrix instruction.
_PLAIN_TERMS, _MATMUL_TERMS, _MATRIX_TERMS = (32, 256), (256, 768), (512, 2048)


def _wanted_parts(stage: Stage, reduce: Reducing, types: Types, layouts: Mapping[Ref, Layout], model: GpuModel) -> int:
    """How many parts would fill the device, if each thread has enough terms to be worth cutting."""
    cells, terms, extents = stage.type.cells, prod(reduce.extents), stage.extents
    one, other = stage.varies[reduce.operands[0]], stage.varies[reduce.operands[-1]]
    if all(prod(extents[n] for n in own if n.is_result) >= _TILE for own in (one - other, other - one)):
        threads, (kept, tolerated) = cells // _TILE**2, _MATRIX_TERMS if usable(stage, model.target) else _MATMUL_TERMS
    else:
        largest = max(stage.loads, key=lambda load: types[load.tensor].cells, default=None)
        order = layouts.get(largest.tensor, row_major(len(largest.index))).order if largest else ()
        innermost = [largest.index[n] for n in order if largest and largest.index[n].names()][-1:]
        # Threads share a sum that runs along memory.
        across = (index.stride(name) == 1 for index in innermost for name in index.names() if name.is_result)
        sharing = 1 if any(across) else min(terms, _BLOCK)
        threads, terms, (kept, tolerated) = cells * sharing, terms // sharing, _PLAIN_TERMS
    return max(min(model.machine.units * _BLOCK // threads, terms // kept), 1) if terms >= tolerated else 1


def _lengths(extents: Shape, wanted: int) -> Shape:
    """A part's length along each reduced axis, for about so many parts. The outermost axes are cut first.

    An axis is cut evenly, unless its divisors give under half the parts. Parts then start at whole vectors, and
    the last is shorter.
    """
    found = []
    for extent in extents:
        most = min(wanted, extent)
        count = next(count for count in range(most, 0, -1) if extent % count == 0)
        is_uneven = 2 * count < most and extent >= most * CHUNK_CELLS
        found.append(aligned(-(-extent // most), CHUNK_CELLS) if is_uneven else extent // count)
        wanted //= -(-extent // found[-1])
    return tuple(found)


def _cut(stage: Stage, reduce: Reduce | Dot, lengths: Shape, name: Ref) -> Iterator[Stage]:
    parts = [-(-extent // length) for extent, length in zip(reduce.extents, lengths, strict=True)]
    counts = tuple(count for count in parts if count > 1)
    shape, position, builder = (*counts, *stage.shape), stage.body.index(reduce), BodyBuilder()
    loops = axes(RESULT, shape)
    outer, values, guards = iter(loops), named(RESULT, loops[len(counts) :]), []
    for number, (count, size, extent) in enumerate(zip(parts, lengths, reduce.extents, strict=True)):
        values[REDUCED.axis(number)] = axis(REDUCED.axis(number), size) + (next(outer) * size if count > 1 else 0)
        guards.append((values[REDUCED.axis(number)], extent))
    idle = builder.const(reduce.dtype, neutral(reduce.reduction, reduce.dtype))
    first, *rest = (builder.guarded(guards, builder.copy(stage.body, values, root=x), idle) for x in reduce.operands)
    if isinstance(reduce, Dot):
        total = builder.add(replace(reduce, operands=(first, rest[0]), extents=lengths, span=None))
    else:
        total = builder.add(replace(reduce, term=first, extents=lengths, span=None))
    yield Stage(name, shape, builder.finish(total))
    builder = BodyBuilder()
    part = builder.add(Load(reduce.dtype, name, (*axes(REDUCED, counts), *axes(RESULT, stage.shape))))
    total = builder.add(Reduce(reduce.dtype, reduce.reduction, part, counts))
    result = builder.copy(stage.body, {}, lambda number, step: total if number == position else None)
    yield replace(stage, body=builder.finish(result))


def _with_join_taken(stage: Stage, join: Stage) -> Stage | None:
    """If a stage only goes on with the reduction of a join, as that of chunks does: the stage, reading the parts."""
    outer, inner = stage.reduce, join.body[-1]
    if not (isinstance(outer, Reduce) and isinstance(inner, Reduce) and inner.reduction == outer.reduction):
        return None
    term, part, extents = stage.body[outer.term], join.body[inner.term], (*outer.extents, *inner.extents)
    is_plain = isinstance(term, Load) and term.tensor == join.name and all(map(Index.is_within, term.index, join.shape))
    if not is_plain or outer.limit or outer.span or len(stage.shape) + len(extents) > MAX_RANK:
        return None
    assert isinstance(term, Load) and isinstance(part, Load)
    builder = BodyBuilder()
    places = named(RESULT, term.index) | named(REDUCED, axes(REDUCED, extents)[len(outer.extents) :])
    total = builder.add(Reduce(outer.dtype, outer.reduction, builder.add(part.at(places)), extents))
    result = builder.copy(stage.body, {}, lambda _, step: total if isinstance(step, Reduce) else None)
    return replace(stage, body=builder.finish(result))


def with_partial_sums(flow: Flow) -> Flow:
    if not (isinstance(flow.model, GpuModel) and flow.model.reorder):
        return flow
    types, whole, stages = flow.types(), flow.constants() | readers_of_scores(flow), list[Stage]()
    readers, layouts, joins = flow.readers(), settled_layouts(flow), dict[Ref, Stage]()
    for stage in flow.stages:
        reduce = stage.reduce
        can_be_cut = not (stage.limit or stage.name in whole) and stage.type.cells and len(stage.body) <= _MOST_STEPS
        if isinstance(reduce, Reduce | Dot) and can_be_cut and len(stage.extents) + len(reduce.extents) <= MAX_RANK:
            wanted = _wanted_parts(stage, reduce, types, layouts, flow.model)
            if wanted > 1 and (lengths := _lengths(reduce.extents, wanted)) != reduce.extents:
                stages += _cut(stage, reduce, lengths, flow.namer(f"{stage.name}_parts"))
                if len(readers[stage.name]) == 1:
                    joins[stage.name] = stages[-1]
                continue
        taken = (_with_join_taken(stage, joins[load.tensor]) for load in stage.loads if load.tensor in joins)
        stages.append(next(filter(None, taken), stage))
    return flow.with_stages(stages)
