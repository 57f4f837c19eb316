"""Lets a CPU's convolutions skip the taps at which a whole register tile reads only padding. It needs numerics.reorder.

    y = dot(x[i0 + k0 - 1, k1], w[k0, k1]), tile(...)    ->    the same, tile(..., borders=[border(0, 0, 0, 7)])

That is a tenth of the work for 3 taps on 7 rows, and more if the kernel is dilated or the image smaller.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import Apply, Const, Load, Stage, Within
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import Index
from ocannlc.formats.ir.indexing.symbolic import is_free, typical
from ocannlc.formats.ir.program import Types, leaf_types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Border, Entry, Nest, Scheduled, loads_behind
from ocannlc.formats.ir.verifiers.legality import border_problem
from ocannlc.passes.common.borders import terms_within
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel

# A border's test must guard so many multiply-adds, and spare this share of them.
_FEWEST_GUARDED, _LEAST_SPARED = 256, 0.01


def _zero_beyond(stage: Stage, number: int, types: Types) -> Iterator[tuple[Index, int]]:
    """Indices and extents such that this step is zero, or false, unless each index is within its extent."""
    match stage.body[number]:
        case Load(_, tensor, index):
            yield from zip(index, types[tensor].shape, strict=True)
        case Within(index, extent):
            yield index, extent
        case Apply(_, "cast" | "and", operands):
            for operand in operands:
                yield from _zero_beyond(stage, operand, types)
        case Apply(_, "where", (test, _, otherwise)) if isinstance(step := stage.body[otherwise], Const):
            yield from () if step.value else _zero_beyond(stage, test, types)


def _filled(tensor: Ref, axis: int, producers: Mapping[Ref, Stage], types: Types) -> tuple[int, int]:
    """The range along an axis that is not padding: all of it, unless the tensor is a padded copy."""
    stage, name, size = producers.get(tensor), RESULT.axis(axis), types[tensor].shape[axis]
    for index, extent in _zero_beyond(stage, len(stage.body) - 1, types) if stage else ():
        is_shift = index.names() == {name} and index.stride(name) == 1
        if is_shift and not is_free(size, extent, index.offset) and not index.is_within(extent):
            return max(-index.offset, 0), min(extent - index.offset, size)
    return 0, size


def _is_worthwhile(nest: Nest, border: Border) -> bool:
    stage, tiling, extents, index = nest.stage, nest.tiling, nest.stage.extents, border.subscript(nest.stage)
    last = max((name.number for name in index.names() if name.is_reduced), default=-1)
    guarded = prod(extent for name, extent in extents.items() if name.is_reduced and name.number > last)
    if typical(guarded) * tiling.rows * tiling.vectors < _FEWEST_GUARDED:
        return False
    # How far the subscript moves within a tile.
    reach, rows = 0, tiling.rows
    for name in reversed(tiling.down):
        reach += abs(index.stride(name) or 0) * (rows - 1)
        rows = -(-rows // max(typical(extents[name]), 1))
    within, terms = terms_within(stage, border, reach)
    return within <= (1 - _LEAST_SPARED) * terms


def with_padding_skipped(entry: Entry, flow: Flow, program: Scheduled) -> Entry:
    if not (isinstance(flow.model, CpuModel) and flow.model.reorder):
        return entry
    producers = {nest.stage.name: nest.stage for _, nest in entry.nests()}
    types = leaf_types(program.weights, entry.inputs) | {name: stage.type for name, stage in producers.items()}

    def borders_of(stage: Stage) -> Iterator[Border]:
        for operand in range(2) if stage.dot else ():
            for load in loads_behind(stage, operand)[:1]:
                for axis, index in enumerate(load.index):
                    if len(index.names()) > 1:
                        yield Border(operand, axis, *_filled(load.tensor, axis, producers, types))

    def skipping(nest: Nest) -> Nest:
        legal = (border for border in borders_of(nest.stage) if not border_problem(nest.stage, nest.tiling, border))
        borders = tuple(border for border in legal if _is_worthwhile(nest, border))
        return replace(nest, tiling=replace(nest.tiling, borders=borders)) if borders else nest

    return replace(entry, kernels=tuple(replace(k, nests=tuple(map(skipping, k.nests))) for k in entry.kernels))
