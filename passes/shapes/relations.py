"""How the operations without a spec tie rows together. Ranks and sizes follow the same relations."""

from typing import Literal

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import graph as ir
from ocannlc.formats.ir.control.bodies import Carried, Chosen, Entered, Final
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.rows import BATCH, INPUT, KINDS, OUTPUT


@frozen
class Relation:
    """A row of `target` equals the source rows, holds them, or is the least row that holds them."""

    how: Literal["equal", "holds", "join"]
    target: Ref
    kind: int
    sources: tuple[tuple[Ref, int], ...]


def relations(node: ir.Node) -> list[Relation]:
    """Those that define the node's own rows come in the order of their kinds."""
    name = node.name
    match node.operation:
        case ir.Pointwise(operands=operands):
            return [Relation("join", name, kind, tuple((o, kind) for o in operands)) for kind in KINDS]
        case ir.Compose(left, right):
            return [
                Relation("holds", left, INPUT, ((right, OUTPUT),)),
                Relation("join", name, BATCH, ((left, BATCH), (right, BATCH))),
                Relation("equal", name, INPUT, ((right, INPUT),)),
                Relation("equal", name, OUTPUT, ((left, OUTPUT),)),
            ]
        case ir.Transpose(source):
            swapped = zip(KINDS, (BATCH, OUTPUT, INPUT), strict=True)
            return [Relation("equal", name, kind, ((source, other),)) for kind, other in swapped]
        case ir.Stretch(source):
            return [Relation("holds", name, kind, ((source, kind),)) for kind in KINDS]
        case ir.Random(like) | ir.AsSize(like) | Entered(_, like) | Carried(_, like) | Final(_, like) | Chosen(_, like):
            return [Relation("equal", name, kind, ((like, kind),)) for kind in KINDS]
    return []
