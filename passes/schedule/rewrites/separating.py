"""Takes a large window one axis at a time, on a CPU. A sum needs numerics.reorder.

y = max(x[i0 + k0, i1 + k1], over=[9, 9])    ->    y_lines = max(x[i0 + k0, i1], over=[9])
                                                   y = max(y_lines[i0, i1 + k0], over=[9])
"""

from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import IndexValue, Load, Reduce, Stage, Step, Within, indices
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Axis, Index, axes, axis
from ocannlc.formats.ir.indexing.symbolic import is_free, typical
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel

# What storing a cell and reading it again is worth, in terms.
_STORE = 2


def _sliding(stage: Stage, reduce: Reduce) -> Index | None:
    """The sum of an axis of the result and the last reduced one, if the terms use those two in no other way."""
    tap = REDUCED.axis(len(reduce.extents) - 1)
    used = [index for number in stage.term_steps for index in indices(stage.body[number])]
    sums = {Index(index.terms) for index in used if tap in index.names()}
    if len(sums) != 1 or not (window := sums.pop()).is_linear() or len(window.terms) != 2:
        return None
    is_alone = all(index.terms == window.terms or index.names().isdisjoint(window.names()) for index in used)
    is_forward = all(not is_free(scale) and scale > 0 for _, scale in window.terms)
    return window if is_alone and is_forward and any(name.is_result for name in window.names()) else None


def _separated(stage: Stage, flow: Flow) -> list[Stage]:
    reduce = stage.reduce
    if not isinstance(reduce, Reduce) or len(reduce.extents) < 2 or reduce.limit or reduce.span or reduce.lanes > 1:
        return [stage]
    may_reorder = flow.model.reorder or not reduce.dtype.is_float
    if not may_reorder or is_free(*reduce.extents) or (window := _sliding(stage, reduce)) is None:
        return [stage]
    (place,) = (atom.name.number for atom, _ in window.terms if isinstance(atom, Axis) and atom.name.is_result)
    *others, taps = reduce.extents
    shape = (*stage.shape[:place], length := window.bounds()[1] + 1, *stage.shape[place + 1 :])
    apart = typical(length) * (prod(others) + _STORE) + typical(stage.shape[place]) * taps
    if is_free(stage.shape[place]) or apart >= typical(stage.shape[place]) * prod(reduce.extents):
        return [stage]

    def along_line(index: Index) -> Index:
        return axis(RESULT.axis(place), length) + index.offset if index.terms == window.terms else index

    def moved(step: Step) -> Step:
        if isinstance(step, Load):
            return replace(step, index=tuple(map(along_line, step.index)))
        return replace(step, index=along_line(step.index)) if isinstance(step, IndexValue | Within) else step

    body = BodyBuilder()
    term = body.copy(list(map(moved, stage.body)), {}, root=reduce.term)
    total = body.add(replace(reduce, term=term, extents=tuple(others)))
    lines = Stage(flow.namer(f"{stage.name}_lines"), shape, body.finish(total))

    cell, body = list(axes(RESULT, stage.shape)), BodyBuilder()
    renamed = {REDUCED.axis(n): ZERO for n in range(len(others))} | {REDUCED.axis(len(others)): axis("k0", taps)}
    cell[place] = window.substitute(renamed)
    total = body.add(replace(reduce, term=body.add(Load(reduce.dtype, lines.name, tuple(cell))), extents=(taps,)))
    last = body.copy(stage.body, {}, lambda _, step: total if isinstance(step, Reduce) else None)
    return [*_separated(lines, flow), replace(stage, body=body.finish(last))]


def with_windows_separated(flow: Flow) -> Flow:
    if not isinstance(flow.model, CpuModel):
        return flow
    return flow.with_stages(part for stage in flow.stages for part in _separated(stage, flow))
