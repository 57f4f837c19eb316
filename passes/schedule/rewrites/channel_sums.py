"""Takes a CPU's long sum over channels and pixels one channel at a time, as in a group norm. It needs numerics.reorder.

    y_chunks[i0] = sum(x[(4096*i0 + k0) // 784, ...], over=[4096])    ->    y_channels[i0] = sum(x[i0, k0, k1], ...)
    y[()] = sum(y_chunks[k0], over=[49])                                    y[()] = sum(y_channels[k0], over=[256])

Between convolutions a tensor may lie with its channels last. Chunks of the flattened tensor would then be gathered.
"""

from collections.abc import Iterator, Sequence
from math import prod

from ocannlc.formats.ir.affine import Reduce, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import Index, named
from ocannlc.formats.ir.program import MAX_RANK
from ocannlc.passes.common.reductions import Sum, add_reduction
from ocannlc.passes.common.stages import Stages
from ocannlc.passes.common.windows import windowed_axes
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.inlining import Inliner, cell_cost
from ocannlc.passes.schedule.rewrites.splitting import with_terms_split
from ocannlc.passes.schedule.rewrites.unchunking import of_chunks

_FEWEST_PIXELS = 32
# The operations of a map that is worth computing again, and how many may follow each other.
_CHEAP, _MOST_MAPS = 4, 2


def _is_over_channels(stage: Stage) -> bool:
    """Whether its first reduced axis is some tensor's second, and the others are all the later ones."""
    terms = [{name} for name in stage.extents if name.is_reduced]
    read = ([{name for name in index.names() if name.is_reduced} for index in load.index] for load in stage.loads)
    return [set(), *terms] in read


def _by_channel(stage: Stage, reduce: Reduce, flow: Flow) -> list[Stage]:
    stages, (channels, *pixels) = Stages({}, flow.namer), reduce.extents

    def term(body: BodyBuilder, cell: Sequence[Index], pixel: Sequence[Index]) -> tuple[int]:
        places = named(RESULT, cell[:-1]) | named(REDUCED, (cell[-1], *pixel))
        return (body.copy(stage.body, places, root=reduce.term),)

    of_pixels = Sum(reduce.reduction, tuple(pixels), term, along_memory=True)
    parts = add_reduction(stages, flow.namer(f"{stage.name}_channels"), (*stage.shape, channels), of_pixels)
    of_parts = Sum(reduce.reduction, (channels,), lambda b, cell, k: (stages.load(b, parts, (*cell, *k)),), True)
    add_reduction(stages, stage.name, stage.shape, of_parts)
    return stages.made


def with_sums_by_channel(flow: Flow) -> Flow:
    convolves = any(stage.dot and windowed_axes(stage) for stage in flow.stages)
    if not (isinstance(flow.model, CpuModel) and flow.model.reorder and convolves):
        return flow
    readers, types = flow.readers(), flow.types()
    chunked = {stage.name: stage for stage in flow.stages if stage.reduce and len(readers[stage.name]) == 1}
    maps = {stage.name: stage for stage in flow.stages if not stage.reduce and cell_cost(stage, types) <= _CHEAP}

    def with_maps_inlined(stage: Stage) -> Iterator[Stage]:
        """Ever more of them. A variance reads the tensor through a square, and a difference from the mean."""
        inliner = Inliner(stage)
        for _ in range(_MOST_MAPS + 1):
            yield inliner.finished()
            for name in [name for name in inliner.loads if name in maps]:
                if inliner.can_take(maps[name]):
                    inliner.take(maps[name])

    def regrouped(stage: Stage) -> list[Stage]:
        whole = of_chunks(stage, chunked) if stage.reduce and stage.name not in flow.laid_out else None
        if not (whole and isinstance(whole.reduce, Reduce)):
            return [stage]
        chunk = prod(size for name, size in chunked[stage.loads[0].tensor].extents.items() if name.is_reduced)
        for split in map(with_terms_split, with_maps_inlined(whole)):
            if isinstance(split.reduce, Reduce) and len(split.extents) < MAX_RANK and _is_over_channels(split):
                pixels = prod(split.reduce.extents[1:])
                return (
                    _by_channel(split, split.reduce, flow) if pixels >= _FEWEST_PIXELS and pixels % chunk else [stage]
                )
        return [stage]

    return flow.with_stages(part for stage in flow.stages for part in regrouped(stage))
