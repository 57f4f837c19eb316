"""Makes a sum whole again that `lower` has cut into chunks, where storing those would only cost time.

That holds for a product with many cells, and for the sums over long attention's scores that a band cuts anew.

y_chunks[i0, i1] = sum(p[i1, 1024*i0 + k0], over=[1024])    ->    y[i0] = sum(p[i0, k0], over=[4096])
y[i0] = sum(y_chunks[k0, i0], over=[4])
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import Apply, Dot, Load, Reduce, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import ACCUMULATE
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import axes, axis, named
from ocannlc.formats.ir.indexing.symbolic import is_free, typical
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.targets.matrix import Instruction, usable
from ocannlc.passes.common.reductions import MAX_CHAIN
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import MOST_VECTORS, CostModel, GpuModel, product_cycles
from ocannlc.passes.schedule.rewrites.accumulating import sums_over_queries
from ocannlc.passes.schedule.rewrites.attention import readers_of_scores, squares_of
from ocannlc.passes.schedule.rewrites.inlining import inline_views
from ocannlc.passes.schedule.rewrites.splitting import with_loops

_TERM = REDUCED.axis(0)
_CELLS_FOR_A_CORE, _CELLS_FOR_A_UNIT = 4096, 8192
_MOST_TERMS = 16 * MAX_CHAIN


def _plain(stage: Stage | None) -> Reduce | Dot | None:
    """Its reduction, if that has one axis, and nothing follows it."""
    last = stage.body[-1] if stage else None
    return last if isinstance(last, Reduce | Dot) and len(last.extents) == 1 and not last.limit else None


def _over(stage: Stage, count: int, start: int = 0) -> Stage:
    return with_loops(stage, REDUCED, (count,), {_TERM: axis(_TERM, count) + start})


def of_chunks(join: Stage, chunked: Mapping[Ref, Stage]) -> Stage | None:
    """The whole sum, if this stage only adds up the chunks of one."""
    load, *rest = join.body
    if not isinstance(load, Load) or len(rest) > 1 or not (chunks := chunked.get(load.tensor)):
        return None
    inner, cell = chunks.body[-1], axes(RESULT, join.shape)
    *outer, count = counts = chunks.shape[: len(chunks.shape) - len(join.shape)] or (0,)
    if not isinstance(inner, Reduce | Dot) or inner.limit or load.index != (*axes(REDUCED, counts), *cell):
        return None
    if is_free(*counts, *inner.extents):
        # Only fixed sizes are ever cut, so this is a sum of the model's own.
        return None
    if rest != ([Reduce(inner.dtype, inner.reduction, 0, counts)] if prod(counts) > 1 else []):
        return None
    length, *within = inner.extents
    extents, body = (*outer, count * length, *within), BodyBuilder()
    terms = axes(REDUCED, extents)
    before, cut, after = terms[: len(outer)], terms[len(outer)], terms[len(outer) + 1 :]
    places = named(RESULT, (*before, cut // length, *cell)) | named(REDUCED, (cut % length, *after))
    whole = (*chunks.body[:-1], replace(inner, extents=extents))
    return Stage(join.name, join.shape, body.finish(body.copy(whole, places)))


def _of_halves(join: Stage, whole: Mapping[Ref, Stage]) -> Stage | None:
    """The even chunks' total, and that of a shorter last one."""
    match join.body:
        case Load(_, one, index), Load(_, other, same), Apply(_, function, (0, 1)) if index == same:
            first, second = _plain(whole.get(one)), _plain(whole.get(other))
            if first and second and function == ACCUMULATE[first.reduction] and index == axes(RESULT, join.shape):
                both = _over(whole[one], first.extents[0] + second.extents[0])
                goes_on = _over(both, second.extents[0], first.extents[0]).body == whole[other].body
                return replace(both, name=join.name) if goes_on else None
    return None


def _is_in_chunks(stage: Stage) -> bool:
    """Otherwise a sum over its first axis is the model's own, such as one over the queries, and must stay apart."""
    indices = (index.names() for load in stage.loads for index in load.index)
    return stage.shape[:1] == (1,) or any(_TERM in names and any(x.is_result for x in names) for names in indices)


def with_sums_over_scores_whole(flow: Flow) -> Flow:
    """A CPU joins only those that can accumulate. Its others are quicker in chunks."""
    if not (flow.model.reorder and (sinks := readers_of_scores(flow))):
        return flow
    if not isinstance(flow.model, GpuModel):
        without_views = inline_views(replace(flow, inlined={}))
        sinks = sums_over_queries(without_views, squares_of(without_views))
    whole = dict[Ref, Stage]()
    chunked = {stage.name: stage for stage in flow.stages if stage.name in sinks and _is_in_chunks(stage)}
    for stage in flow.stages:
        if joined := of_chunks(stage, chunked) or _of_halves(stage, whole):
            whole[stage.name] = joined
    return flow.with_stages(whole.get(stage.name, stage) for stage in flow.stages)


def _fills(product: Stage, unit: Instruction, model: GpuModel) -> bool:
    """Whether it has whole tiles of this instruction for all the device."""
    assert product.dot
    one, other = (product.varies[operand] for operand in product.dot.operands)
    sides = (prod(product.extents[name] for name in own) for own in (one - other, other - one))
    return min(sides) >= unit.rows and product.type.cells >= model.machine.units * _CELLS_FOR_A_UNIT


def _may_be_whole(product: Stage, model: CostModel) -> bool:
    dot = product.dot
    if not dot or dot.lanes > 1 or dot.span or dot.quads or dot.arithmetic is not DType.F32:
        return False
    # On a GPU, one long chain of f32 would lose digits that count. A large product is twice as quick in pieces.
    if isinstance(model, GpuModel):
        units = usable(product, model.target, native=model.native)
        return any(unit.pieces == 1 or _fills(product, unit, model) for unit in units)
    return not product.word_axes and prod(dot.extents) <= _MOST_TERMS


def _is_better_whole(product: Stage, terms: int, chunk: int, model: CostModel) -> bool:
    """Chunks give threads or blocks more to share, and keep a CPU's panel within its cache."""
    if isinstance(model, GpuModel):
        return product.type.cells >= model.machine.units * _CELLS_FOR_A_UNIT
    cells, cache_bytes = typical(product.type.cells), model.target.l2_bytes
    # Longer chunks cost less to store than the runs that would take their place.
    if 2 * chunk >= MAX_CHAIN or cells < model.threads * _CELLS_FOR_A_CORE:
        return False
    panel_bytes = terms * MOST_VECTORS * model.target.vector_bytes
    stored_bytes = cells * (terms // chunk) * product.dtype.size
    # A panel that outgrows the cache is only read again, and chunks that do are written too.
    return 2 * panel_bytes <= cache_bytes or stored_bytes > model.threads * cache_bytes


def with_products_whole(flow: Flow) -> Flow:
    if not flow.model.reorder:
        return flow
    readers, sinks = flow.readers(), readers_of_scores(flow)
    chunked = {s.name: s for s in flow.stages if s.dot and len(readers[s.name]) == 1 and s.name not in sinks}

    def joined(stage: Stage) -> Stage:
        whole = of_chunks(stage, chunked) if stage.reduce and stage.name not in flow.laid_out else None
        if not (whole and whole.dot and _may_be_whole(whole, flow.model)):
            return stage
        inner = chunked[stage.loads[0].tensor].dot
        assert inner
        terms, chunk = prod(whole.dot.extents), prod(inner.extents)
        favourite = "whole" if _is_better_whole(whole, terms, chunk, flow.model) else "chunks"
        cycles = dict.fromkeys(("whole", "chunks"), product_cycles(whole, flow.model))
        problem = whole.typical.shape, terms, chunk
        return whole if flow.algorithms.choose(stage.name, problem, cycles, favourite) == "whole" else stage

    return flow.with_stages(map(joined, flow.stages))
