"""Sizes as a lattice, and the arithmetic between them: strides, windows, parts and products."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from math import prod

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.passes.shapes.bounds import Bounds, Site, Unsolvable, Variable
from ocannlc.passes.shapes.free_sizes import FreeSizes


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


def _remedy(cells: int, steps: int, leftover: int, stride: int) -> str:
    """For an axis that holds so many whole steps of a stride, with cells left over."""
    if steps < 1:
        return f"\n  an axis of {cells} is too short: use a larger input, or a smaller window or stride"
    missing = stride - leftover
    return (
        f"\n  an axis of {cells} does not divide evenly, and {cells - leftover} or {cells + missing} would"
        "; for an image x"
        f'\n    crop it, as PyTorch\'s unpadded windows do: oc.einsum("h^{leftover}, w^{leftover}, c => h, w, c", x)'
        f'\n    or add zeros at its end: oc.einsum("h, w, c => h^{missing}, w^{missing}, c", x)'
    )


class SizeBounds(Bounds[AxisSize]):
    """Arithmetic gives a number, but not its basis, nor whether a 1 is a unit. So it only proposes a size,
    which is applied once matching axes have had their say.
    """

    bottom = UNIT

    def __init__(self, free: FreeSizes) -> None:
        super().__init__()
        self.free = free
        self._proposals: list[tuple[Axis, AxisSize, Site]] = []
        self._equations: list[list[Axis]] = []

    def join(self, first: AxisSize, second: AxisSize) -> AxisSize | None:
        if first.unit:
            return second
        return first if second.unit or first is second or first == second else None

    def meet(self, first: AxisSize, second: AxisSize) -> AxisSize:
        return first if first == second else UNIT

    def is_top(self, value: AxisSize) -> bool:
        return not value.unit

    def match(self, label: Axis, axes: Sequence[tuple[Axis, Site]]) -> None:
        """A label and the axes that it stands for. A unit matches a written 1, and each stays what it is."""
        units = [self.settled(axis) is UNIT for axis, _ in axes]
        mixed = not all(units)
        for (axis, site), unit in zip(axes, units, strict=True):
            if unit and mixed:
                self.propose(label, UNIT, site)
            else:
                self.equate(axis, label, site)

    def lift(self, variable: Axis, value: AxisSize, known: bool, why: Site | None, site: Site) -> None:
        if value.size != 1 or value != WRITTEN_ONE or self.settled(variable) != UNIT:
            super().lift(variable, value, known, why, site)

    def settled(self, axis: Axis) -> AxisSize | None:
        return root.value if (root := axis.root).closed else None

    def open_roots(self) -> list[Axis]:
        return [axis for axis in self.variables if axis.parent is None and not axis.closed]

    def size(self, axis: Axis) -> int:
        return axis.root.value.size

    def set_size(self, axis: Axis, value: AxisSize, site: Site) -> None:
        """Like `fix`, but an axis that is already this size keeps its basis."""
        if (found := self.settled(axis)) is None or found.size != value.size:
            self.fix(axis, value, site)

    def propose(self, axis: Axis, value: AxisSize, site: Site) -> None:
        self._proposals.append((axis, value, site))

    def force(self) -> None:
        self.propagate()
        while self._proposals:
            # A whole round at once, and the most specific first, so that their order cannot matter.
            proposals, self._proposals = self._proposals, []
            proposals.sort(key=lambda proposal: (proposal[1].unit, not proposal[1].basis, proposal[1].basis))
            for axis, value, site in proposals:
                self.set_size(axis, value, site)
            self.propagate()

    def offer_through_equations(self) -> None:
        """An axis whose size arithmetic ties to an open leaf's takes its offers on that leaf's behalf."""
        tied: dict[Axis, list[Axis]] = defaultdict(list)
        for axes in self._equations:
            for root in (roots := [axis.root for axis in axes if not axis.root.closed]):
                tied[root] += roots
        if not tied:
            return
        pending = [axis for axis in self.open_roots() if axis.leaf]
        reached = set(pending)
        while pending:
            root = pending.pop()
            if root in tied:
                root.leaf = True
                self._changed.add(root)
            for other in (*tied.get(root, ()), *(large.root for _, large, _ in root.uses)):
                if not other.closed and other not in reached:
                    reached.add(other)
                    pending.append(other)
        self.settle()

    def shown(self, axis: Axis, name: str) -> str:
        return name if (found := self.settled(axis)) is None else str(found.size)

    def _free_quotient(self, cells: int, by: int, site: Site) -> int:
        """The size that gives so many cells when multiplied by the other. Each call must make that possible."""
        size = cells // by if by else 0
        try:
            self.free.require_equal(size * by, cells)
            self.free.require_at_most(0, size)
        except ShapeError as error:
            raise Unsolvable(site, str(error)) from None
        return size

    def linear(self, terms: Sequence[tuple[Axis, int]], constant: int, site: Site, text: Callable[[], str]) -> None:
        """The terms and the constant add up to zero. The first is the axis that the others divide up."""
        axes = [axis for axis, _ in terms]

        def rule() -> None:
            total = constant
            unknown: Counter[Axis] = Counter()
            for axis, scale in terms:
                if self.settled(axis):
                    total += scale * self.size(axis)
                else:
                    unknown[axis.root] += scale
            scaled = [(axis, scale) for axis, scale in unknown.items() if scale]
            if is_free(total) and len(scaled) <= 1:
                size = (
                    self._free_quotient(-total, scaled[0][1], site) if scaled else self._free_quotient(total, 0, site)
                )
                self.propose(scaled[0][0], inferred(size), site)
                return
            if not scaled and total:
                raise Unsolvable(site, f"{text()} does not hold", axes)
            if len(scaled) == 1:
                size, rest = divmod(-total, scaled[0][1])
                if rest or size < 1:
                    problem = f"{text()} has no whole solution of at least 1"
                    if self.settled(axes[0]) and scaled[0][1] > 0:
                        problem += _remedy(self.size(axes[0]), size, rest, scaled[0][1])
                    raise Unsolvable(site, problem, axes)
                self.propose(scaled[0][0], inferred(size), site)

        self._equations.append(axes)
        self.watch(axes, rule)

    def products(self, left: Sequence[Axis], right: Sequence[Axis], site: Site, name: str) -> None:
        """Two groups of axes have as many cells."""

        def rule() -> None:
            unknown = [axis for axis in (*left, *right) if not self.settled(axis)]
            if len(unknown) > 1:
                return
            partial, whole = (right, left) if unknown and unknown[0] in right else (left, right)
            cells, known = prod(map(self.size, whole)), prod(map(self.size, partial)) or 1
            if is_free(cells, known):
                size = (
                    self._free_quotient(cells, known, site) if unknown else self._free_quotient(cells - known, 0, site)
                )
            elif (size := cells // known) * known != cells or size < 1 or (not unknown and size != 1):
                sides = ("*".join(self.shown(axis, "?") for axis in side) or "1" for side in (left, right))
                raise Unsolvable(site, f"dims asks of {name} that {' = '.join(sides)}", [*left, *right])
            if unknown:
                copied = self.settled(whole[0]) if len(whole) == len(partial) == 1 else None
                self.propose(unknown[0], copied or inferred(size), site)

        self.watch((*left, *right), rule)
