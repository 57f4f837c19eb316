"""Lets every pass over long attention's scores skip what a mask hides from all of a task's rows.

`mask-spans` has given spans to the reductions that read the scores. If each of those keeps to its span, then nothing
reads the other cells, and the maps between them need not write any.
"""

from dataclasses import replace

from ocannlc.formats.ir.affine import Load, Stage, reachable
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Needed, Nest, Scheduled, keeps_to_moving_span, keeps_to_span
from ocannlc.passes.schedule.dataflow import Flow


def _end_of_span(stage: Stage, step: int) -> Load | None:
    load, *casts = (stage.body[number] for number in reachable(stage.body, [step]))
    return load if isinstance(load, Load) and len(casts) <= 1 else None


def _needed_by(reader: Nest, load: Load, source: Nest, shapes: dict[Ref, tuple[int, ...]]) -> Needed | None:
    """Which cells of the source this load takes, if that is only some."""
    if reader.tiling.needed and reader.stage.shape == source.stage.shape:
        return reader.tiling.needed if load.index == axes(RESULT, source.stage.shape) else None
    span = reader.stage.span
    keeps = keeps_to_moving_span if reader.accumulates else keeps_to_span
    if not (span and keeps(reader.stage, reader.tiling) and span.index in load.index):
        return None
    first, end = (_end_of_span(reader.stage, step) for step in (span.first, span.end))
    if not (first and end and first.index == end.index and len(first.index) == len(load.index)):
        return None
    along, shape = load.index.index(span.index), shapes.get(first.tensor)
    if shape is None or shapes.get(end.tensor) != shape or along in source.bound:
        return None
    sides = zip(shape, source.stage.shape, first.index, load.index, strict=True)
    broadcasts = all(size == 1 or (size == whole and ours == theirs) for size, whole, ours, theirs in sides)
    return Needed(RESULT.axis(along), first.tensor, end.tensor) if broadcasts else None


def _skipping(kernel: Kernel, shapes: dict[Ref, tuple[int, ...]]) -> Kernel:
    nests = list(kernel.nests)
    for number, nest in reversed(list(enumerate(nests))):
        reads = ((x, load) for x in nests[number + 1 :] for load in x.stage.loads if load.tensor == nest.stage.name)
        is_horizontal = any(name.is_reduced for name in nest.tiling.across)
        if nest.storage.space == "scratch" and not is_horizontal and not nest.stage.scatters:
            needs = {_needed_by(reader, load, nest, shapes) for reader, load in reads}
            nests[number] = replace(nest, tiling=replace(nest.tiling, needed=needs.pop() if len(needs) == 1 else None))
    return replace(kernel, nests=tuple(nests))


def with_hidden_cells_skipped(entry: Entry, flow: Flow, program: Scheduled) -> Entry:
    kernels, earlier = [], dict[Ref, tuple[int, ...]]()
    for kernel in entry.kernels:
        is_band = not kernel.threads and any(nest.stage.name in flow.bands for nest in kernel.nests)
        kernels.append(_skipping(kernel, earlier) if is_band else kernel)
        earlier.update((nest.stage.name, nest.stage.shape) for nest in kernel.nests)
    return replace(entry, kernels=tuple(kernels))
