"""Splits axes where a reshape cuts them, which removes the divisions from indices. It applies on every target.

    y[i0]: f32[128] = x[i0 // 32, i0 % 32]    ->    y[i0, i1]: f32[4, 32] = x[i0, i1]

Readers of the stage follow its new shape. Axes under a window stay whole, unless the stage is a product. So does an
axis of a GPU's operand that would leave its product only a few terms in a row, as rotary positions' pairs would.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

from ocannlc.formats.ir.affine import Load, Reducing, Stage, indices
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisKind, AxisName
from ocannlc.formats.ir.indexing.index import Axis, Index, axes, flatten, named, unflatten
from ocannlc.formats.ir.indexing.symbolic import divided, divides, is_plural, typical
from ocannlc.formats.ir.program import MAX_RANK, Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.verifiers.gpu_legality import CHUNK_CELLS
from ocannlc.passes.common.stages import with_replaced
from ocannlc.passes.schedule.dataflow import Flow, is_quad
from ocannlc.passes.schedule.model import GpuModel


def _overlaps(index: Index) -> bool:
    """Whether one axis slides over the steps of another, as a window's do."""
    steps = [(atom, abs(typical(scale))) for atom, scale in index.terms]
    spans = [(step, typical(Index(((atom, step),)).bounds()[1])) for atom, step in steps]
    return any(reach >= step for (step, _), (_, reach) in pairwise(spans))


def _under_windows(flow: Flow) -> dict[Ref, set[AxisName]]:
    """Each stage's axes that a window slides along. Splitting one would put divisions in the window's inner loop."""
    found: dict[Ref, set[AxisName]] = defaultdict(set)
    for stage in reversed(flow.stages):
        for load in stage.loads:
            for dimension, index in enumerate(load.index):
                if _overlaps(index) or (index.is_linear() and index.names() & found[stage.name]):
                    found[load.tensor].add(RESULT.axis(dimension))
    return found


def _cut(stage: Stage, allowed: Collection[AxisName]) -> tuple[Axis, int] | None:
    """One of these axes, and the extent of an inner part of it that some division needs."""
    atoms = (atom for step in stage.body for index in indices(step) for atom in index.atoms())
    for division in (atom for atom in atoms if not isinstance(atom, Axis)):
        for part, scale in division.of.terms:
            if isinstance(part, Axis) and part.name in allowed:
                inner, rest = divided(division.by, abs(scale))
                if not rest and is_plural(inner) and inner != part.extent and divides(inner, part.extent):
                    return part, inner
    return None


def with_loops(stage: Stage, kind: AxisKind, extents: Shape, old_axes: Mapping[AxisName, Index]) -> Stage:
    """The stage with other axes for its result or its reduction, given the old ones in terms of those."""
    body, builder = list(stage.body), BodyBuilder()
    if kind is REDUCED:
        body = [replace(step, extents=extents) if isinstance(step, Reducing) else step for step in body]
    return Stage(stage.name, extents if kind is RESULT else stage.shape, builder.finish(builder.copy(body, old_axes)))


def _split(stage: Stage, axis: Axis, inner: int) -> Stage:
    kind, at = axis.name.kind, axis.name.number
    old = stage.reduce.extents if stage.reduce and kind is REDUCED else stage.shape
    new = (*old[:at], axis.extent // inner, inner, *old[at + 1 :])
    loops = axes(kind, new)
    values = (*loops[:at], flatten(loops[at : at + 2], new[at : at + 2]), *loops[at + 2 :])
    return with_loops(stage, kind, new, named(kind, values))


def with_terms_split(stage: Stage) -> Stage:
    while len(stage.extents) < MAX_RANK and (cut := _cut(stage, [name for name in stage.extents if name.is_reduced])):
        stage = _split(stage, *cut)
    return stage


def _parts(old: Shape, new: Shape) -> list[Shape]:
    """For each old axis, the extents of the new ones that make it up."""
    found, rest = [], list(new)
    for size in old:
        group = [rest.pop(0)]
        while size != group[-1]:
            size //= group[-1]
            group.append(rest.pop(0))
        found.append(tuple(group))
    return found


def _reading_split(stage: Stage, reshaped: Mapping[Ref, tuple[Shape, Shape]]) -> Stage:
    """The stage, reading tensors whose axes have been split. `reshaped` has the old and the new shape of each."""

    def split(builder: BodyBuilder, load: Load) -> int | None:
        if load.tensor not in reshaped:
            return None
        groups = map(unflatten, load.index, _parts(*reshaped[load.tensor]))
        return builder.add(replace(load, index=tuple(index for group in groups for index in group)))

    return with_replaced(stage, Load, split) if any(name in reshaped for name in stage.tensors) else stage


def split_axes(flow: Flow) -> Flow:
    updates = {update.tensor for update in flow.updates}
    reshaped: dict[Ref, tuple[Shape, Shape]] = {}
    reindexed: Callable[[Stage], Stage] = partial(_reading_split, reshaped=reshaped)
    stages, windowed = [], _under_windows(flow)
    products = (stage for stage in flow.stages if stage.dot and isinstance(flow.model, GpuModel))
    operands = {load.tensor for stage in products for load in stage.loads}
    for original in flow.stages:
        stage = reindexed(original)
        # An update keeps its weight's shape, and virtual lanes are dealt along a whole axis.
        dealt = not flow.model.reorder and stage.virtual_lanes > 1
        # A product needs its split more, to keep a strided window's phases out of its rows.
        whole = () if stage.dot else windowed[stage.name]
        cells = [stage.name not in updates and RESULT.axis(n) not in whole for n in range(len(stage.shape))]
        if stage.scatters:
            # Its positions count along one axis.
            cells[0] = False
        while len(stage.extents) < MAX_RANK and stage.name not in flow.laid_out and not is_quad(stage.body[-1]):
            allowed = [name for name in stage.extents if (not dealt if name.is_reduced else cells[name.number])]
            cut = _cut(stage, allowed)
            if not cut or (stage.name in operands and not stage.reduce and cut[1] < CHUNK_CELLS):
                break
            if cut[0].name.is_result:
                cells.insert(cut[0].name.number, True)
            stage = _split(stage, *cut)
        if stage.shape != original.shape:
            reshaped[stage.name] = original.shape, stage.shape
        stages.append(stage)
    return replace(flow, reindexings=(*flow.reindexings, reindexed)).with_stages(stages)
