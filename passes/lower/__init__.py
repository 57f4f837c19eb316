"""`lower`: each shaped primitive becomes affine stages. Nothing is fused, so that `schedule` can choose."""

from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.passes.lower.primitives import lower_entry


def lower(program: Shaped) -> Affine:
    return Affine(program.weights, tuple(lower_entry(program.weights, entry) for entry in program.entries))
