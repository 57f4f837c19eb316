"""Compulsory traffic: the bytes that a kernel reads and writes, with each cell counted once."""

from collections import Counter
from collections.abc import Collection, Iterable
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.affine import Load, Stage, dependencies
from ocannlc.formats.ir.axes import AxisName
from ocannlc.formats.ir.program import MAX_CELLS


def _cells_read(load: Load, varying: frozenset[AxisName], stage: Stage) -> int:
    """No more than there are turns of the loops that move the load, or places in the box of its subscripts."""
    turns = prod(extent for axis, extent in stage.extents.items() if axis in varying)
    return min(
        turns, MAX_CELLS, prod(max(high - max(low, 0) + 1, 0) for low, high in (index.bounds() for index in load.index))
    )


def traffic(stages: Iterable[Stage], private: Collection[Ref], in_place: Collection[Ref]) -> Counter[Ref]:
    """Bytes by tensor. `private` stages never leave their task, and those `in_place` overwrite a weight."""
    moved: Counter[Ref] = Counter()
    for stage in stages:
        cells, base = prod(stage.shape), stage.scatter_base if stage.name in in_place else None
        if base and stage.reduce:
            cells = min(cells, prod(stage.shape[1:]) * prod(stage.reduce.extents))
        moved[stage.name] = cells * stage.dtype.size
        # Distinct loads of one tensor may be its halves or the same cells, so the largest stands for all.
        for step, varying in zip(stage.body, dependencies(stage.body), strict=True):
            if isinstance(step, Load):
                read = cells if step.tensor == base else _cells_read(step, varying, stage)
                moved[step.tensor] = max(moved[step.tensor], read * step.dtype.size)
    return Counter({name: size for name, size in moved.items() if name not in private})
