"""Borders: where a product's window leaves its tensor, so that its terms multiply only padding."""

from itertools import product
from math import prod

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.indexing.index import ZERO
from ocannlc.formats.ir.scheduled import Border


def terms_within(stage: Stage, border: Border, slack: int = 0) -> tuple[int, int]:
    """So many terms of so many lie within the border, or no further beyond it than `slack`."""
    index, extents = border.subscript(stage), stage.extents
    longest = max(sorted(filter(index.stride, index.names())), key=extents.__getitem__)
    others, step, count = sorted(index.names() - {longest}), abs(index.stride(longest) or 1), extents[longest]
    within = 0
    for place in product(*(range(extents[name]) for name in others)):
        start, _ = index.substitute({name: ZERO + n for name, n in zip(others, place, strict=True)}).bounds()
        edges = border.first - slack, border.end + slack
        first, end = (min(max(-((start - edge) // step), 0), count) for edge in edges)
        within += end - first
    return within, prod(extents[name] for name in index.names())
