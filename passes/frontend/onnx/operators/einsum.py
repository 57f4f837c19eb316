"""Equations: an Einsum becomes contractions of two operands at a time."""

import re
from collections.abc import Sequence

from ocannlc.formats.errors import FormatError, ShapeError
from ocannlc.formats.ir.sizes import Size, calc
from ocannlc.passes.frontend.building.builder import Value, broadcast_at, loops
from ocannlc.passes.frontend.onnx.registry import operator

# A tensor, and the label of each of its axes. Those of an ellipsis are numbers that count from its end.
Labelled = tuple[Value, list[str]]
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(term: str, rank: int | None, unnamed: int = 0) -> list[str]:
    """An operand's ellipsis covers what its rank leaves, and the result's covers `unnamed` axes."""
    if not (parts := _TERM.fullmatch(term)):
        raise FormatError(f"{term!r} is not a term of an equation")
    unnamed = unnamed if rank is None else rank - len(parts[1] + parts[3])
    labels = [*parts[1], *map(str, range(unnamed if parts[2] else 0, 0, -1)), *parts[3]]
    if rank not in (None, len(labels)):
        raise ShapeError(f"the term {term!r} does not fit an operand with {rank} axes")
    return labels


def _contract(operands: Sequence[Labelled], result: Sequence[str]) -> Labelled:
    sizes: dict[str, Size] = {}
    for value, labels in operands:
        for label, size in zip(labels, value.shape, strict=True):
            sizes[label] = calc("broadcast", sizes.get(label, 1), size)
    summed = [label for label in sizes if label not in result]
    index = dict(zip([*result, *summed], loops("i", len(result)) + loops("k", len(summed)), strict=True))
    reads = [x.at(*broadcast_at([index[label] for label in labels], x.shape)) for x, labels in operands]
    shape, first = [sizes[label] for label in result], operands[0][0]
    return first.builder.contract(shape, reads, [sizes[label] for label in summed]), list(result)


@operator("Einsum")
def einsum(*values: Value, equation: str) -> Value:
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(terms := left.split(",")) != len(values):
        raise FormatError(f"its equation has {len(terms)} terms, for {len(values)} operands")
    waiting = [(value, _labels(term, value.rank)) for value, term in zip(values, terms, strict=True)]
    used = [label for _, labels in waiting for label in labels]
    if not arrow:
        right = "..." + "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
    result = _labels(right, None, len({label for label in used if label.isdigit()}))
    if len(set(result)) < len(result) or not set(result) <= set(used):
        raise FormatError(f"the result {right!r} repeats a label, or has one that no operand has")

    def still_needed(group: Sequence[Labelled], others: Sequence[Labelled]) -> list[str]:
        later = {*result, *(label for _, labels in others for label in labels)}
        return [label for label in dict.fromkeys(label for _, labels in group for label in labels) if label in later]

    # A label of one operand alone is summed first, so that it does not lengthen a product.
    for n, operand in enumerate(waiting):
        if (kept := still_needed([operand], waiting[:n] + waiting[n + 1 :])) != operand[1]:
            waiting[n] = _contract([operand], kept)
    while len(waiting) > 2:
        pairs = (
            ([waiting[a], waiting[b]], waiting[:a] + waiting[a + 1 : b] + waiting[b + 1 :])
            for b in range(len(waiting))
            for a in range(b)
        )
        pair, others = min(pairs, key=lambda choice: len(still_needed(*choice)))
        waiting = [_contract(pair, still_needed(pair, others)), *others]
    return _contract(waiting, result)[0]
