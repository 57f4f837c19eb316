"""A window's steps are never aligned, so on a GPU its operands and what they are made from run channels-last.

Likewise, a product's fixed weight is turned if its rows are not whole vectors and its columns are.
"""

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.dataflow import Flow

# The cells of the widest load of 16-bit data.
_VECTOR = 8


def _is_window(index: Index) -> bool:
    """Chunks of a sum, and heads in a row, mix rows with terms too. But they step by whole vectors."""
    inner = [name for name in index.names() if index.stride(name) == 1]
    rest = index.substitute(dict.fromkeys(inner[:1], ZERO))
    is_aligned = not any(n % _VECTOR for n in (rest.offset, *(scale for _, scale in rest.terms)))
    return len({name.kind for name in index.names()}) > 1 and not (is_aligned and inner)


def _beside_window(stage: Stage) -> AxisName | None:
    """If a window slides along an operand's innermost dimension, the nearest axis that is whole vectors instead."""
    for load in stage.loads if stage.dot else ():
        moving = [index for index in load.index if index.terms]
        if moving and _is_window(moving[-1]):
            nearest = next(filter(None, (index.sole_axis() for index in reversed(moving))), None)
            return nearest.name if nearest and nearest.extent % _VECTOR == 0 else None
    return None


def channels_last(flow: Flow) -> dict[Ref, Layout]:
    innermost: dict[Ref, int] = {}

    def turn(stage: Stage, name: AxisName) -> None:
        for load in stage.loads:
            for dimension, index in enumerate(load.index):
                if (axis := index.sole_axis()) and axis.name == name:
                    innermost.setdefault(load.tensor, dimension)

    for stage in flow.stages:
        if name := _beside_window(stage):
            turn(stage, name)
    for stage in reversed(flow.stages):
        if stage.name in innermost and not stage.dot:
            turn(stage, RESULT.axis(innermost[stage.name]))
    types, free = flow.types(), flow.fixed | ({stage.name for stage in flow.stages} - flow.results())
    for load in (load for stage in flow.stages if stage.dot for load in stage.loads if load.tensor in flow.fixed):
        shape = types[load.tensor].shape
        if len(shape) == 2 and shape[1] % _VECTOR and not shape[0] % _VECTOR:
            innermost.setdefault(load.tensor, 0)
    orders = {name: sorted(range(len(types[name].shape)), key=last.__eq__) for name, last in innermost.items()}
    return {name: Layout(tuple(order)) for name, order in orders.items() if name in free}
