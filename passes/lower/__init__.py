"""`lower`: each shaped primitive becomes affine stages. Nothing is fused, so that `schedule` can choose."""

from dataclasses import replace

from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.calls import symbols_in
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.passes.lower.blocks import Outliner
from ocannlc.passes.lower.primitives import lower_entry


def lower(program: Shaped) -> Affine:
    """An entry with control becomes statements, and its blocks follow all the other entries."""
    weights, entries, blocks = program.weights, [], list[affine.Entry]()
    fixed = {weight.tensor for weight in weights} - {u.weight for entry in program.entries for u in entry.updates}
    for entry in program.entries:
        if not entry.has_control:
            entries.append(lower_entry(weights, entry))
            continue
        control, outputs, own = Outliner(entry, weights, fixed).outlined()
        needs = tuple(need for need in entry.requirements if not any(symbol.decided for symbol in symbols_in(need)))
        entries.append(affine.Entry(entry.name, entry.inputs, (), outputs, (), (), entry.role, needs, control))
        blocks += (replace(lower_entry(weights, block), sizes=tuple(symbols_in(block))) for block in own)
    return Affine(weights, (*entries, *blocks))
