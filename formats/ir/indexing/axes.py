"""The names of axes. Each has a kind and a number, and prints as both: `k1` is a stage's second reduced axis."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from functools import cache


class AxisKind(StrEnum):
    # An axis of the tensor that is being computed.
    RESULT = "i"
    # An axis that a reduction runs over.
    REDUCED = "k"
    # A position that is read from a tensor at run time, as in a gather.
    LOOKUP = "p"
    # A loop of a contraction, until `lower` has found out whether it is reduced.
    LOOP = "l"
    # An axis of a kernel's grid of tasks.
    GRID = "g"
    # Any other integer with a known range, such as a lane or a loop counter in generated code. It has no number.
    VARIABLE = ""

    def __init__(self, letter: str) -> None:
        self.axis: Callable[[int], AxisName] = cache(lambda number: AxisName(f"{letter}{number}"))


RESULT, REDUCED, LOOKUP, LOOP, GRID, VARIABLE = AxisKind
_LETTERS = frozenset(AxisKind)


class AxisName(str):
    """It is a string, so that it hashes, sorts and prints as its text does."""

    __slots__ = ("is_lookup", "is_reduced", "is_result", "kind", "number")
    kind: AxisKind
    number: int
    is_result: bool
    is_reduced: bool
    is_lookup: bool

    def __new__(cls, text: str) -> AxisName:
        name = super().__new__(cls, text)
        is_numbered = text[:1] in _LETTERS and text[1:].isdecimal() and len(text) < 10
        name.kind, name.number = (AxisKind(text[0]), int(text[1:])) if is_numbered else (VARIABLE, -1)
        name.is_result, name.is_reduced, name.is_lookup = (name.kind is kind for kind in (RESULT, REDUCED, LOOKUP))
        return name
