"""Master weights. A narrow parameter would round most updates away, so an optimizer keeps it in f32."""

from collections.abc import Collection
from dataclasses import replace

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.axes import RESULT
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.index import axes
from ocannlc.formats.ir.shaped import Access, Node, Pointwise, Shaped, namer_for


def with_masters(program: Shaped, trained: Collection[Ref]) -> Shaped:
    """The master has the parameter's name, and the model reads a rounded copy of it."""
    namer, weights, copies = namer_for(program), [], []
    for weight in program.weights:
        if weight.tensor in trained and weight.dtype.is_narrow:
            master = Access(namer(f"{weight.tensor}_master"), axes(RESULT, weight.shape))
            copies.append(Node(weight.tensor, weight.dtype, weight.shape, Pointwise("cast", (master,))))
            weight = replace(weight.retyped(DType.F32), tensor=master.tensor)
        weights.append(weight)
    return Shaped(tuple(weights), tuple(replace(entry, nodes=(*copies, *entry.nodes)) for entry in program.entries))
