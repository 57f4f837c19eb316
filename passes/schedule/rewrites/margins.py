"""Padding without a copy: a tensor under a window is stored with margins of zeros, which need no guard.

It applies on a CPU, to a tensor that is neither an input nor a result and that grows at most fourfold.

    padded[i0] = x[i0 - 1]                ->    y = dot(x[i0 + k0 - 1], w[k0])    with x stored between margins
    y = dot(padded[i0 + k0], w[k0])
"""

from collections.abc import Iterator, Sequence
from math import prod

from ocannlc.formats.ir.affine import Load, Stage, reachable
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.layout import MOST_BORDERED_AXES, Margins
from ocannlc.formats.ir.indexing.symbolic import Count, is_free, surely, typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.inlining import Inliner

_MOST_GROWTH = 4
_MOST_SLACK = 8


def _reach(excess: Count) -> int | None:
    """The least margin that holds so many cells in every call, if there is one near its typical value."""
    least = max(typical(excess), 0)
    return next((margin for margin in range(least, least + _MOST_SLACK) if surely(excess, margin)), None)


def _reaching(reads: Sequence[tuple[Stage, Load]], shape: Shape) -> Margins:
    """The margins that hold these stages' loads, if there are any worth having."""
    margins = []
    for axis, size in enumerate(shape):
        bounds = [load.index[axis].bounds() for _, load in reads]
        before, after = ([_reach(-low) for low, _ in bounds], [_reach(high + 1 - size) for _, high in bounds])
        if None in before + after:
            return ()
        margins.append((max(filter(None, before), default=0), max(filter(None, after), default=0)))
        # An empty tensor has no task to write its margins.
        may_be_empty = is_free(size) and not surely(1, size) and any(size not in stage.shape for stage, _ in reads)
        if may_be_empty and any(margins[-1]):
            return ()
    cells, own = (
        typical(prod(size + sum(margin) for size, margin in zip(shape, margins, strict=True))),
        typical(prod(shape)),
    )
    fits = own < cells <= _MOST_GROWTH * own and sum(map(any, margins)) <= MOST_BORDERED_AXES
    return tuple(margins) if fits else ()


def _summed(stage: Stage) -> Iterator[Load]:
    operands = stage.reduce.operands if stage.reduce and stage.reduce.reduction == "sum" else ()
    return (step for number in reachable(stage.body, operands) if isinstance(step := stage.body[number], Load))


def _owned(flow: Flow) -> dict[Ref, Stage]:
    """The stages whose layout is the scheduler's to choose."""
    fixed = flow.results() | flow.laid_out
    return {stage.name: stage for stage in flow.stages if stage.name not in fixed}


def without_padded_copies(flow: Flow) -> Flow:
    """Windows read the tensor itself, where it can have margins."""
    if not isinstance(flow.model, CpuModel):
        return flow
    owned, readers, named = _owned(flow), flow.readers(), {stage.name: stage for stage in flow.stages}

    def is_border(copy: Stage) -> bool:
        (source, *others), users = copy.body, [named[name] for name in readers[copy.name]]
        if others or not isinstance(source, Load) or source.tensor not in owned or not copy.shape:
            return False
        shifts = all(
            index.names() <= {RESULT.axis(n)} and index.stride(RESULT.axis(n)) in (0, 1)
            for n, index in enumerate(source.index)
        )
        summed = all(any(load.tensor == copy.name for load in _summed(user)) for user in users)
        return shifts and summed and bool(_reaching([(copy, source)], owned[source.tensor].shape))

    copies = {name: stage for name, stage in owned.items() if is_border(stage)}

    def reading_sources(stage: Stage) -> Stage:
        if not (read := [copies[name] for name in dict.fromkeys(x.tensor for x in stage.loads) if name in copies]):
            return stage
        inliner = Inliner(stage)
        for copy in (copy for copy in read if inliner.has_room(copy)):
            inliner.take(copy)
        return inliner.recorded_in(flow)

    return flow.with_stages(map(reading_sources, flow.stages)) if copies else flow


def margins_in(flow: Flow) -> dict[Ref, Margins]:
    owned, loads = _owned(flow), dict[Ref, list[tuple[Stage, Load]]]()
    for stage in flow.stages:
        for load in (load for load in _summed(stage) if load.tensor in owned):
            loads.setdefault(load.tensor, []).append((stage, load))
    return {name: margins for name, each in loads.items() if (margins := _reaching(each, owned[name].shape))}
