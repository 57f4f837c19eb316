"""The ways to cut a correlation's windows into tiles, and an estimate that chooses among them and the direct sum."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.calls import at_typical_sizes
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.symbolic import is_free, typical
from ocannlc.formats.ir.program import MAX_RANK
from ocannlc.formats.targets.description import Machine
from ocannlc.passes.schedule.rewrites.winograd.matrices import SIZES
from ocannlc.passes.schedule.rewrites.winograd.windows import Correlation

# Longer tiles and windows lose too many digits, and so do more windows than two with the most points.
_LONGEST_TILE, _LONGEST_WINDOW = 4, 5
_MOST_WINDOWS, _MOST_POINTS = 3, 6**3
_KERNELS = 4
# It costs accuracy and memory, so it must be clearly quicker.
_MARGIN = 0.85


@frozen
class Cut:
    """A window in `count` tiles, each of so many `cells` and `taps`."""

    cell: AxisName
    tap: AxisName
    cells: int
    taps: int
    count: int
    # A kernel's gradient has few cells and many taps, so its taps are cut, and their tiles added up at each point.
    by_taps: bool

    @property
    def points(self) -> int:
        return self.cells + self.taps - 1

    @property
    def step(self) -> int:
        return self.taps if self.by_taps else self.cells

    @property
    def kernel_tiles(self) -> int:
        return self.count if self.by_taps else 1

    @property
    def result_tiles(self) -> int:
        return 1 if self.by_taps else self.count

    @property
    def point(self) -> AxisName:
        """The name of the points' axis."""
        return AxisName(f"{self.cell}'")


Cuts = tuple[Cut, ...]
DIRECT: Cuts = ()


def _cuts(found: Correlation, cell: AxisName, tap: AxisName) -> Iterator[Cut]:
    cells, taps = found.extents[cell], found.extents[tap]
    by_taps = not is_free(cells) and taps > cells
    long, short = (taps, cells) if by_taps else (cells, taps)
    for step in (size + 1 - short for size in SIZES):
        if 1 < step <= _LONGEST_TILE and short <= _LONGEST_WINDOW:
            yield Cut(cell, tap, *((short, step) if by_taps else (step, short)), -(-long // step), by_taps)


def _cycles(found: Correlation, cuts: Sequence[Cut], machine: Machine, is_fixed: bool) -> float:
    """The estimate with these cuts. With none, it is that of the direct sum."""
    plain, extents, lanes = found.plain, found.extents, machine.cpu.lanes(found.signal.dtype)
    moving = machine.cpu.vector_bytes / machine.far_bytes_per_cycle

    def vectors(names: Sequence[AxisName]) -> int:
        return prod(extents[name] for name in names[:-1]) * -(-extents[names[-1]] // lanes)

    def transform(names: Sequence[AxisName], before: Sequence[int], after: Sequence[int]) -> float:
        sizes = (prod(after[: done + 1]) * prod(before[done + 1 :]) for done in range(len(cuts)))
        costs = (1 + machine.transform_point_cycles * cut.points for cut in cuts)
        work = sum(size * cost for size, cost in zip(sizes, costs, strict=True))
        return vectors(names) * (work + machine.transform_traffic * moving * max(prod(before), prod(after)))

    cells, taps = ([extents[name] for name in names] for names in (found.windows, found.windows.values()))
    points, kernel, overhead = [prod(cells) * prod(taps)], taps, 0.0
    if cuts:
        points, kernel = [cut.points * cut.count for cut in cuts], [cut.points * cut.kernel_tiles for cut in cuts]
        overhead = _KERNELS * machine.launch_cycles + (0 if is_fixed else transform(plain.kernel, taps, kernel))
        overhead += transform(plain.signal, [sum(pair) for pair in zip(cells, taps, strict=True)], points)
        overhead += transform(plain.result, [cut.points * cut.result_tiles for cut in cuts], cells)
    terms = vectors(plain.result) * prod(extents[name] for name in plain.reduced) * prod(points)
    slowdown = machine.one_vector_slowdown if extents[plain.result[-1]] <= lanes else 1
    arithmetic = terms / machine.vector_ports * slowdown
    hidden, exposed = sorted((arithmetic, vectors(plain.kernel) * prod(kernel) * moving))
    return overhead + exposed + machine.exposed_fetch * hidden


def estimates(found: Correlation, machine: Machine, is_fixed: bool) -> dict[Cuts, float]:
    """The cycles of the direct sum and of each accurate way to cut. A kernel that `is_fixed` is transformed once."""
    plain, windows = found.plain, len(found.windows)
    if not (plain.own and plain.signal) or windows > _MOST_WINDOWS or len(found.extents) + 2 * windows >= MAX_RANK:
        return {DIRECT: 0}
    # Only a batch and the result's sides may be free.
    if is_free(*(size for name, size in found.extents.items() if name not in (*plain.result[:-1], *found.windows))):
        return {DIRECT: 0}
    choices = product(*(_cuts(found, *window) for window in found.windows.items()))
    accurate = (cuts for cuts in choices if prod(cut.points for cut in cuts) <= _MOST_POINTS)
    usual = replace(found, extents={name: typical(size) for name, size in found.extents.items()})
    return {cuts: _cycles(usual, at_typical_sizes(cuts), machine, is_fixed) for cuts in (DIRECT, *accurate)}


def cheapest(cycles: Mapping[Cuts, float]) -> Cuts:
    """The direct sum, if that is about as good."""
    return min(cycles, key=lambda cuts: cycles[cuts] * (1 if cuts else _MARGIN))


def name_of(cuts: Cuts) -> str:
    return f"winograd-{'x'.join(str(cut.step) for cut in cuts)}" if cuts else "direct"
