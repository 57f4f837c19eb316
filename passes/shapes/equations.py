"""Sizes as a lattice, and the arithmetic between them: strides, windows, parts and products."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.passes.shapes.bounds import Bounds, Site, Variable


@frozen
class AxisSize:
    """A unit is a size 1 that inference made. It broadcasts, which a 1 that the user wrote does not."""

    size: int
    basis: str = ""
    unit: bool = False

    def __str__(self) -> str:
        return f"{self.basis}={self.size}" if self.basis else str(self.size)


UNIT = AxisSize(1, unit=True)
WRITTEN_ONE = AxisSize(1)
Axis = Variable[AxisSize]


def inferred(size: int) -> AxisSize:
    return UNIT if size == 1 else AxisSize(size)


class Unsolvable(Exception):
    def __init__(self, site: Site, problem: str, axes: Sequence[Axis]) -> None:
        self.site, self.problem, self.axes = site, problem, axes


class SizeBounds(Bounds[AxisSize]):
    bottom = UNIT

    def join(self, first: AxisSize, second: AxisSize) -> AxisSize | None:
        return second if first.unit else first if second.unit or first is second or first == second else None

    def meet(self, first: AxisSize, second: AxisSize) -> AxisSize:
        return first if first == second else UNIT

    def is_top(self, value: AxisSize) -> bool:
        return not value.unit

    def _both_one(self, first: Axis, second: Axis) -> bool:
        """A unit and a written 1 match, and each stays what it is."""
        return self.size(first) == 1 and {self.settled(first), self.settled(second)} == {UNIT, WRITTEN_ONE}

    def equate(self, first: Axis, second: Axis, site: Site, offset: int = 0) -> None:
        if not self._both_one(first, second):
            super().equate(first, second, site)

    def lift(self, variable: Axis, value: AxisSize, known: bool, why: Site | None, site: Site) -> None:
        if not (value.size == 1 and value == WRITTEN_ONE and self.settled(variable) == UNIT):
            super().lift(variable, value, known, why, site)

    def settled(self, axis: Axis) -> AxisSize | None:
        root, _ = axis.root()
        return root.value if root.closed else None

    def size(self, axis: Axis) -> int:
        return axis.root()[0].value.size

    def set_size(self, axis: Axis, value: AxisSize, site: Site) -> None:
        """Like `fix`, but an axis that is already this size keeps its basis."""
        if (found := self.settled(axis)) is None or found.size != value.size:
            self.fix(axis, value, site)

    def shown(self, axis: Axis, name: str) -> str:
        return name if (found := self.settled(axis)) is None else str(found.size)

    def linear(self, terms: Sequence[tuple[Axis, int]], constant: int, site: Site, text: Callable[[], str]) -> None:
        """The terms and the constant add up to zero."""

        def rule() -> None:
            total = constant
            unknown: Counter[Axis] = Counter()
            for axis, scale in terms:
                if self.settled(axis):
                    total += scale * self.size(axis)
                else:
                    unknown[axis.root()[0]] += scale
            scaled = [(axis, scale) for axis, scale in unknown.items() if scale]
            if not scaled and total:
                raise Unsolvable(site, f"{text()} does not hold", [axis for axis, _ in terms])
            if len(scaled) == 1:
                size, rest = divmod(-total, scaled[0][1])
                if rest or size < 1:
                    problem = f"{text()} has no whole solution of at least 1"
                    raise Unsolvable(site, problem, [axis for axis, _ in terms])
                self.fix(scaled[0][0], inferred(size), site)

        self.watch((axis for axis, _ in terms), rule)

    def products(self, left: Sequence[Axis], right: Sequence[Axis], site: Site, name: str) -> None:
        """Two groups of axes have as many cells."""

        def rule() -> None:
            unknown = [axis for axis in (*left, *right) if not self.settled(axis)]
            if len(unknown) > 1:
                return
            partial, whole = (right, left) if unknown and unknown[0] in right else (left, right)
            size, rest = divmod(prod(map(self.size, whole)), prod(map(self.size, partial)) or 1)
            if rest or size < 1 or (not unknown and size != 1):
                sides = ("*".join(self.shown(axis, "?") for axis in side) or "1" for side in (left, right))
                raise Unsolvable(site, f"dims asks of {name} that {' = '.join(sides)}", [*left, *right])
            if unknown:
                copied = self.settled(whole[0]) if len(whole) == len(partial) == 1 else None
                self.fix(unknown[0], copied or inferred(size), site)

        self.watch((*left, *right), rule)
