"""The layouts that are settled before a GPU's search, because a stage's form cannot see its readers.

Each rule names the dimension of a tensor that runs innermost, and the first rule to name a tensor has its way.
"""

from collections.abc import Iterator, Mapping

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.verifiers.gpu_legality import CHUNK_CELLS
from ocannlc.passes.schedule.dataflow import Flow

Innermost = Iterator[tuple[Ref, int]]

# The cells of a run that is worth turning a tensor for.
_LONG_RUN = 64


def _along(stage: Stage, name: AxisName) -> Innermost:
    """What a stage reads, each with its dimension that is this axis."""
    for load in stage.loads:
        for dimension, index in enumerate(load.index):
            if (axis := index.sole_axis()) and axis.name == name:
                yield load.tensor, dimension


def _is_window(index: Index) -> bool:
    """Chunks of a sum, and heads in a row, mix rows with terms too. But they step by whole vectors."""
    inner = [name for name in index.names() if index.stride(name) == 1]
    rest = index.substitute(dict.fromkeys(inner[:1], ZERO))
    is_aligned = not any(n % CHUNK_CELLS for n in (rest.offset, *(scale for _, scale in rest.terms)))
    return len({name.kind for name in index.names()}) > 1 and not (is_aligned and inner)


def _beside_window(stage: Stage) -> AxisName | None:
    """If a window slides along an operand's innermost dimension, the nearest axis that is whole vectors instead."""
    for load in stage.loads if stage.dot else ():
        moving = [index for index in load.index if index.terms]
        if moving and _is_window(moving[-1]):
            nearest = next(filter(None, (index.sole_axis() for index in reversed(moving))), None)
            return nearest.name if nearest and nearest.extent % CHUNK_CELLS == 0 else None
    return None


def _channels_last(flow: Flow) -> Innermost:
    """A window's steps are never aligned, so its operands and what they are made from run along their channels."""
    found: dict[Ref, int] = {}
    for stage in flow.stages:
        for tensor, dimension in _along(stage, name) if (name := _beside_window(stage)) else ():
            found.setdefault(tensor, dimension)
    for stage in reversed(flow.stages):
        if stage.name in found and not stage.dot:
            for tensor, dimension in _along(stage, RESULT.axis(found[stage.name])):
                found.setdefault(tensor, dimension)
    yield from found.items()


def _is_ragged(shape: tuple[int, ...]) -> bool:
    """Whether its rows are not whole vectors, and its columns are."""
    return len(shape) > 1 and bool(shape[-1] % CHUNK_CELLS) and not shape[-2] % CHUNK_CELLS


def _ragged_weights(flow: Flow) -> Innermost:
    types = flow.types()
    for load in (load for stage in flow.stages if stage.dot for load in stage.loads):
        if load.tensor in flow.fixed and len(load.index) == 2 and _is_ragged(types[load.tensor].shape):
            yield load.tensor, 0


def _ragged_products(flow: Flow) -> Innermost:
    """Such as the logits of an odd vocabulary, with the maps that follow them cell by cell, unless one is a result."""
    families: dict[Ref, set[Ref]] = {}
    shapes = {stage.name: stage.shape for stage in flow.stages}
    for stage in flow.stages:
        if stage.dot and _is_ragged(stage.shape) and min(stage.shape[-2:]) >= _LONG_RUN:
            families[stage.name] = {stage.name}
        elif not stage.reduce:
            same = (x.tensor for x in stage.loads if x.tensor in families and x.index == axes(RESULT, stage.shape))
            if source := next(same, None):
                families[stage.name] = families[source]
                families[source].add(stage.name)
    results = flow.results()
    yield from ((name, len(shapes[name]) - 2) for name, family in families.items() if results.isdisjoint(family))


def _gradients(flow: Flow) -> Innermost:
    """A product that goes to an update lies as the weight does. It can write either way, and a map cannot."""
    named, updates = {stage.name: stage for stage in flow.stages}, {update.tensor for update in flow.updates}
    found = {name: len(named[name].shape) - 1 for name in updates if named[name].shape[-1:] >= (_LONG_RUN,)}
    for stage in reversed(flow.stages):
        if stage.name in found and not stage.dot and len(stage.shape) > 1 and not stage.scatters:
            found |= {name: n for name, n in _along(stage, RESULT.axis(found[stage.name])) if name in named}
    yield from ((name, dimension) for name, dimension in found.items() if named[name].dot)


def settled_layouts(flow: Flow) -> Mapping[Ref, Layout]:
    innermost: dict[Ref, int] = {}
    for rule in (_channels_last, _ragged_weights, _ragged_products, _gradients):
        innermost = dict(rule(flow)) | innermost
    types, free = flow.types(), flow.fixed | ({stage.name for stage in flow.stages} - flow.results())
    orders = {name: sorted(range(len(types[name].shape)), key=last.__eq__) for name, last in innermost.items()}
    return {name: Layout(tuple(order)) for name, order in orders.items() if name in free}
