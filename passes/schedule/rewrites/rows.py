"""Takes a free batch and the axis after it as one axis of rows, in products with weights and between them.

    y[i0, i1, i2]: f32[batch, length, 64] = dot(x[i0, i1, k0], w[i2, k0])
    ->    y[i0, i1]: f32[batch*length, 64] = dot(x[i0, k0], w[i1, k0])

Register tiles and tasks then run on from one example to the next. So a call has one short tile and not one for each
example, and a task uses each weight for as many rows, however short the examples are. It applies on a CPU.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ocannlc.formats.ir.affine import Load, Stage, indices
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import Index, axes, flatten, named, names_in, unflatten
from ocannlc.formats.ir.indexing.symbolic import is_free, is_plural, typical
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import with_replaced
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.splitting import with_loops


class _Rows(NamedTuple):
    """How a stage treats each row of each example alone."""

    # Its batch's axis. The next one counts an example's rows.
    batch: int
    # The tensors whose rows it reads, each with its own axes for the example and the row.
    reads: list[tuple[Ref, tuple[int, int]]]


def _rows_of(stage: Stage) -> _Rows | None:
    batch = next((n for n, size in enumerate(stage.shape[:-1]) if is_free(size) and typical(size) == 1), None)
    if batch is None or stage.scatters or not is_plural(stage.shape[batch + 1]):
        return None
    pair, reads = axes(RESULT, stage.shape)[batch : batch + 2], []
    for step in stage.body:
        using = [index for index in indices(step) if not index.names().isdisjoint(names_in(pair))]
        if isinstance(step, Load) and tuple(using) == pair:
            reads.append((step.tensor, (step.index.index(pair[0]), step.index.index(pair[1]))))
        elif using:
            return None
    return _Rows(batch, reads) if reads else None


def _merging(flow: Flow) -> dict[Ref, _Rows]:
    """The products with weights, and the stages that rows pass through on their way to them or from them."""
    types, weights, readers = flow.types(), flow.weights | flow.constants(), flow.readers()
    able = {s.name: rows for s in flow.stages if s.name not in flow.laid_out and (rows := _rows_of(s))}
    for load in (load for stage in flow.stages for load in stage.loads if load.tensor in able):
        pair = slice(able[load.tensor].batch, able[load.tensor].batch + 2)
        # Past the end of one example would lie the next, and no longer a zero.
        if not all(map(Index.is_within, load.index[pair], types[load.tensor].shape[pair])):
            del able[load.tensor]
    pending = [s.name for s in flow.stages if s.dot and any(load.tensor in weights for load in s.loads)]
    merging = {}
    while pending:
        if (name := pending.pop()) in able and name not in merging:
            merging[name] = able[name]
            pending += (*(tensor for tensor, _ in able[name].reads), *readers[name])
    return merging


def _reordered(flow: Flow, merging: Mapping[Ref, _Rows]) -> Iterator[tuple[Ref, list[int]]]:
    """The stages that have other axes between the two, as attention's heads are, each with a better order of axes."""
    movable = {s.name: s for s in flow.stages if not s.scatters and s.name not in flow.results() | flow.laid_out}
    for tensor, pair in (read for rows in merging.values() for read in rows.reads):
        if tensor in movable and tensor not in merging and pair[1] != pair[0] + 1:
            yield tensor, [*pair, *(axis for axis in range(len(movable[tensor].shape)) if axis not in pair)]


def _merged(stage: Stage, batch: int) -> Stage:
    old = stage.shape
    shape = (*old[:batch], old[batch] * old[batch + 1], *old[batch + 2 :])
    new = axes(RESULT, shape)
    values = (*new[:batch], *unflatten(new[batch], old[batch : batch + 2]), *new[batch + 1 :])
    return with_loops(stage, RESULT, shape, named(RESULT, values))


def _transposed(stage: Stage, order: list[int]) -> Stage:
    shape = tuple(stage.shape[axis] for axis in order)
    return with_loops(stage, RESULT, shape, dict(zip(map(RESULT.axis, order), axes(RESULT, shape), strict=True)))


def with_rows_merged(flow: Flow) -> Flow:
    if not isinstance(flow.model, CpuModel) or not (merging := _merging(flow)):
        return flow
    orders, types = dict(_reordered(flow, merging)), flow.types()
    # Checks take a stage's name to say that it has the source's cells in the source's order.
    names = {tensor: flow.name_for_copy(tensor, f"{tensor}_by_rows") for tensor in orders}

    def moved(builder: BodyBuilder, load: Load) -> int | None:
        if rows := merging.get(load.tensor):
            index, pair = load.index, slice(rows.batch, rows.batch + 2)
            row = flatten(index[pair], types[load.tensor].shape[pair])
            return builder.add(replace(load, index=(*index[: pair.start], row, *index[pair.stop :])))
        if order := orders.get(load.tensor):
            return builder.add(Load(load.dtype, names[load.tensor], tuple(load.index[axis] for axis in order)))
        return None

    def reindexed(stage: Stage) -> Stage:
        is_affected = any(load.tensor in merging or load.tensor in orders for load in stage.loads)
        return with_replaced(stage, Load, moved) if is_affected else stage

    def rewritten(stage: Stage) -> Stage:
        if rows := merging.get(stage.name):
            stage = _merged(stage, rows.batch)
        elif order := orders.get(stage.name):
            stage = replace(_transposed(stage, order), name=names[stage.name])
        return reindexed(stage)

    noted = replace(flow, reindexings=(*flow.reindexings, reindexed), renamings=tuple(names.items()))
    return noted.with_stages(map(rewritten, flow.stages))
