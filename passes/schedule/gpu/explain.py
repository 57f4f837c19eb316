"""For `--explain`: a GPU's choices in words, and the tiles that its units cannot hold."""

from collections.abc import Iterator

from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.passes.schedule.gpu.blockings import family_of
from ocannlc.passes.schedule.gpu.pricing import NestCost


def blocking_text(tiling: Tiling, blocking: Blocking) -> str:
    rows, columns = blocking.tile(tiling)
    parts = [f"{blocking.down}x{blocking.across} {'warps' if blocking.instruction else 'threads'} on {rows}x{columns}"]
    if blocking.width > 1:
        parts.append(f"vectors of {blocking.width}")
    if blocking.instruction:
        parts.append(blocking.instruction)
    if blocking.depth:
        kind, plural = "swizzled" if blocking.swizzled else "padded", "s" if blocking.buffers > 1 else ""
        parts.append(f"{blocking.depth} terms at a time in {blocking.buffers} {kind} buffer{plural}")
    return ", ".join(parts)


def against_nest(name: str, cost: NestCost) -> Iterator[str]:
    """The smallest of the tiles that are too large."""
    for leaf, reason in sorted(cost.staged.refused, key=lambda pair: pair[0].registers)[:1]:
        family = family_of(leaf)
        yield f"refuted: {family.threads} threads on {family.height}x{family.span} for {name}: {reason}"
