"""The order of a product's reduced axes. It follows the operands' layouts, so it is settled with the stage's form."""

from collections.abc import Collection
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.affine import Dot, Load, Stage
from ocannlc.formats.ir.axes import REDUCED
from ocannlc.formats.ir.index import axes, extents_of
from ocannlc.passes.schedule.rewrites.splitting import with_loops
from ocannlc.passes.schedule.search.accesses import Storage, in_memory_order
from ocannlc.passes.schedule.search.model import unwidened


def summed_along_memory(stage: Stage, storage: Storage, adaptable: Collection[Ref]) -> Stage:
    """A product with its reduced axes in the order of its largest operand's memory, the `adaptable` ones aside."""
    reduce = stage.reduce
    if not isinstance(reduce, Dot) or len(reduce.extents) < 2 or reduce.lanes > 1:
        return stage
    direct = {
        n: step
        for n in reduce.operands
        if isinstance(step := stage.body[unwidened(stage, n)], Load) and step.tensor not in adaptable
    }
    if not direct:
        return stage
    largest = max(direct, key=lambda n: prod(storage[direct[n].tensor][1]))
    extents = {name: extent for name, extent in extents_of(REDUCED, reduce.extents).items() if extent > 1}
    order = in_memory_order(extents, stage, largest, storage)
    sizes = tuple(extents[name] for name in order)
    return with_loops(stage, REDUCED, sizes, dict(zip(order, axes(REDUCED, sizes), strict=True))) if order else stage
