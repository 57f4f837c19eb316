"""Lets a CPU's band of queries also take the products that sum over those queries, as for the gradients of K and V.

Otherwise these need a band of keys, which computes the scores and their gradient again. Here one thread takes all of a
head's queries in order, a few at a time, and *accumulates* the products. So there must be heads for every thread.
It needs numerics.reorder.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import Dot, Load, Span, Stage, reachable
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED
from ocannlc.formats.ir.indexing.index import ZERO
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import followed_axes
from ocannlc.passes.common.stages import after_total, with_replaced
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.margins import margins_in

# A backward pass's time, in products of the scores' size: with one band, and with two.
_ONE_BAND, _TWO_BANDS = 6.2, 8.2
_TERM = REDUCED.axis(0)


def _with_idle_threads(heads: int, threads: int) -> float:
    """One band's time, given that threads can share out only whole heads."""
    return _ONE_BAND * -(-heads // threads) * threads / max(heads, 1)


def _separate_heads(band: Sequence[Stage], rows: int) -> int:
    """The heads that every stage of a band keeps apart. The gradient of a query that they share does not."""

    def is_kept(axis: int) -> bool:
        axes = {band[0].name: axis}
        for stage in band[1:]:
            follows = {followed_axes(x, (axes[x.tensor],)) for x in stage.loads if x.tensor in axes} or {(axis,)}
            if len(follows) > 1 or not (own := follows.pop()):
                return False
            axes[stage.name] = own[0]
        return True

    return prod(size for axis, size in enumerate(band[0].shape) if axis != rows and is_kept(axis))


def band_estimates(flow: Flow, product: float) -> dict[str, float]:
    """The cycles of either way, given the stages in one band and the cycles of one of its products."""
    members = [(stage, flow.bands[stage.name]) for stage in flow.stages if stage.name in flow.bands]
    firsts = {band.first for stage, band in members if band.axis >= len(stage.shape)}
    bands = {first: [stage for stage, band in members if band.first == first] for first in firsts}
    heads = min(_separate_heads(band, flow.bands[first].axis) for first, band in bands.items())
    return {"one-band": product * _with_idle_threads(heads, flow.model.threads), "two-bands": product * _TWO_BANDS}


def sums_over_queries(flow: Flow, squares: Mapping[Ref, tuple[int, ...]]) -> set[Ref]:
    """The products that could accumulate and may gain by it. They sum along the first long axis of a square."""
    model, named = flow.model, {stage.name: stage for stage in flow.stages}
    if not (isinstance(model, CpuModel) and model.reorder and model.budget is None):
        return set()

    def gains(load: Load) -> bool:
        square, long_axes = named[load.tensor], squares[load.tensor]
        if len(long_axes) < 2 or square.symbols or load.index[long_axes[0]].stride(_TERM) != 1:
            return False
        heads = prod(size for axis, size in enumerate(square.shape) if axis not in long_axes)
        return _with_idle_threads(heads, model.threads) < _TWO_BANDS

    def is_plain(stage: Stage, dot: Dot) -> bool:
        is_whole = len(dot.extents) == 1 and not (dot.limit or stage.symbols or stage.word_axes)
        return is_whole and dot.arithmetic is DType.F32 and stage.name not in squares

    products = (stage for stage in flow.stages if stage.dot and is_plain(stage, stage.dot))
    loads = {stage.name: [load for load in stage.loads if load.tensor in squares] for stage in products}
    return {name for name, of_squares in loads.items() if of_squares and all(map(gains, of_squares))}


def _span_of_keys(stage: Stage, square: Load, long_axes: tuple[int, ...], flow: Flow, body: BodyBuilder) -> Span | None:
    """The stage's span says which queries see a key. From the same mask, this says which keys a query sees."""
    (queries, keys), types = long_axes, flow.types()
    end, *_ = (stage.body[n] for n in reachable(stage.body, [stage.span.first])) if stage.span else (None,)
    if not (isinstance(end, Load) and (tables := flow.crosswise.get(end.tensor)) and types.keys() >= {*tables}):
        return None
    if len(end.index) != len(square.index) or (end.index[queries], end.index[keys]) != (ZERO, square.index[keys]):
        return None
    index, shape = list(end.index), list(types[end.tensor].shape)
    index[queries], index[keys] = square.index[queries], ZERO
    shape[queries], shape[keys] = types[square.tensor].shape[queries], 1
    if any(types[table].shape != tuple(shape) for table in tables):
        return None
    first, last = (body.cast(body.add(Load(end.dtype, table, tuple(index))), DType.I64) for table in tables)
    return Span(square.index[keys], first, last)


def as_accumulating(stage: Stage, flow: Flow, squares: Mapping[Ref, tuple[int, ...]]) -> Iterator[Stage]:
    """The bare product, and then whatever follows it. An output, or a tensor with margins, is a copy."""
    square = next(load for load in stage.loads if load.tensor in squares)

    def respanned(body: BodyBuilder, dot: Dot) -> int:
        return body.add(replace(dot, span=_span_of_keys(stage, square, squares[square.tensor], flow, body)))

    whole = with_replaced(stage, Dot, respanned)
    if whole.body[-1] is whole.dot and stage.name not in flow.results() and stage.name not in margins_in(flow):
        yield whole
        return
    assert whole.dot
    body, name = BodyBuilder(), flow.name_for_copy(stage.name, f"{stage.name}_total")
    yield Stage(name, stage.shape, body.finish(body.copy(whole.body, {}, root=whole.body.index(whole.dot))))
    yield after_total(whole, name)
