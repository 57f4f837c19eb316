"""Lays out a cache for the product that reads all of it, and not for the scatter that writes a few rows."""

from ocannlc.formats.ir.affine import Load, Stage
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.schedule.dataflow import Flow, unwidened

# A register tile of this width is nearly the best, both for one token and for many.
_PANEL_VECTORS = 3


def _layout(stage: Stage, load: Load, lanes: int) -> Layout:
    """Each head's rows lie together. Keys lie in panels of positions, so that their product need not transpose them."""
    assert stage.dot
    shared = frozenset.intersection(*(stage.varies[operand] for operand in stage.dot.operands))
    heads = [n for n, index in enumerate(load.index) if n and all(x.is_result and x in shared for x in index.names())]
    channels = [n for n in range(1, len(load.index)) if n not in heads]
    if any(name.is_reduced for name in load.index[0].names()):
        return Layout((*heads, 0, *channels))
    return Layout(tuple(heads), tuple(channels), (0,), _PANEL_VECTORS * lanes)


def cache_layouts(flow: Flow, lanes: int) -> dict[Ref, Layout]:
    """For the weights whose filled part, which has a free size, a product reads just after a scatter has written it."""
    scatters = {stage.name for stage in flow.stages if stage.scatters}
    caches, found = {update.tensor: update.weight for update in flow.updates if update.tensor in scatters}, {}
    for stage in flow.stages:
        for operand in stage.dot.operands if stage.dot and stage.symbols and not stage.limit else ():
            if isinstance(load := stage.body[unwidened(stage, operand)], Load) and load.tensor in caches:
                found[caches[load.tensor]] = _layout(stage, load, lanes)
    return found
