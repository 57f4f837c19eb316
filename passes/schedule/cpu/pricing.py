"""What one task's share of a nest costs. Nests that differ only in their tensors' names share one `Price`."""

from functools import cached_property
from math import prod
from typing import Generic, NamedTuple, TypeVar

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.axes import RESULT, AxisName
from ocannlc.formats.ir.index import Index, names_in
from ocannlc.formats.ir.layout import Layout
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.results.choices import Form
from ocannlc.passes.schedule.cpu.grids import Bound, granules_of, grids_of
from ocannlc.passes.schedule.cpu.orientation import Orientation, Storage
from ocannlc.passes.schedule.cpu.tiles import Tile, Tiles
from ocannlc.passes.schedule.search.branch_and_bound import Strategy, Tally
from ocannlc.passes.schedule.search.model import Model

# The share of a fetch that arithmetic does not hide, in a nest that has plenty of it.
EXPOSED = 0.3
# Each separate run of memory starts with a miss that no prefetcher has foreseen.
_PIECE_CYCLES = 30


P = TypeVar("P")


class Traffic(NamedTuple):
    """Bytes, and the cycles to move them as the task's own intermediate or as what other kernels see."""

    size: float
    near: float
    far: float
    # The tasks in a row that read the same bytes.
    sharing: float = 1.0


@frozen
class Part:
    """One task's share of a nest."""

    cycles: float
    tile: Tile
    reads: tuple[Traffic, ...]
    write: Traffic
    tally: Tally


def _followed(index: Index) -> int | None:
    axis = index.sole_axis()
    return axis.name.number if axis and axis.name.is_result else None


def follows_of(stage: Stage) -> list[list[int | None]]:
    """For each load and each of its dimensions, the axis of the result that indexes it just as it is."""
    return [list(map(_followed, load.index)) for load in stage.loads]


class Price:
    def __init__(self, stage: Stage, way: Orientation, layout: Layout, storage: Storage, model: Model) -> None:
        self.stage, self.way, self.layout, self.model = stage, way, layout, model
        self.tiles = Tiles(stage, way, model)
        self._extents = stage.extents
        self._loads = [(names_in(x.index), prod(storage[x.tensor][1]), x.dtype.size) for x in stage.loads]
        self._far_byte = (EXPOSED if way.term.loads[2] else 1) / model.machine.far_bytes_per_cycle
        self._leaves: dict[tuple[Bound, Shape], int] = {}
        self._parts: dict[tuple[Bound, Shape], Part] = {}

    @cached_property
    def granules(self) -> Shape:
        return granules_of(self.stage, self.way, self.layout)

    @cached_property
    def grids(self) -> dict[Bound, list[Shape]]:
        return grids_of(self.stage, self.way, self.granules, self.model.threads)

    @cached_property
    def follows(self) -> list[list[int | None]]:
        return follows_of(self.stage)

    @cached_property
    def compulsory(self) -> tuple[list[float], float]:
        """The cycles to fetch each load's cells once, and to write the result for other kernels."""
        fetched = [self._read(load, self._extents, (), ()).size * self._far_byte for load in self._loads]
        return fetched, self.stage.type.bytes * self._far_byte

    def leaves(self, bound: Bound, sizes: Shape) -> int:
        if (key := (bound, sizes)) not in self._leaves:
            self._leaves[key] = len(self.tiles.fitting(self.tiles.box(bound, sizes)))
        return self._leaves[key]

    def _traffic(self, size: float, pieces: int = 1, sharing: float = 1.0) -> Traffic:
        machine, cpu = self.model.machine, self.model.cpu
        if size > cpu.l2_bytes // 2:
            near = size / machine.far_bytes_per_cycle
        else:
            near = size / machine.l2_bytes_per_cycle * (0.1 if size <= cpu.l1_bytes // 2 else 0.5 + size / cpu.l2_bytes)
        far = (size + pieces * _PIECE_CYCLES * machine.far_bytes_per_cycle) * self._far_byte
        return Traffic(size, near, far, sharing)

    def _read(
        self, load: tuple[set[AxisName], int, int], task: dict[AxisName, int], bound: Bound, sizes: Shape
    ) -> Traffic:
        used, cells, cell_bytes = load
        if not used <= task.keys():
            return self._traffic(min(prod(task.values()), cells) * cell_bytes)
        # Windows overlap, so they read far fewer cells than they have points, though more than their share.
        share, sharing = 1.5, 1.0
        for axis, size in zip(bound, sizes, strict=True):
            count = self.stage.shape[axis] / size
            share, sharing = (share / count, 1.0) if RESULT.axis(axis) in used else (share, sharing * count)
        return self._traffic(min(prod([task[name] for name in used]), min(share, 1) * cells) * cell_bytes, 1, sharing)

    def part_with(self, tile: Tile, bound: Bound, sizes: Shape, tally: Tally) -> Part:
        task = self._extents | {RESULT.axis(axis): size for axis, size in zip(bound, sizes, strict=True)}
        layout = self.layout
        stored = [task[RESULT.axis(axis)] for axis in layout.axes]
        innermost_cut = max((n for n, axis in enumerate(layout.axes) if axis in bound), default=0)
        write = self._traffic(prod(stored) * self.stage.dtype.size, 1 if layout.width else prod(stored[:innermost_cut]))
        reads = tuple(self._read(load, task, bound, sizes) for load in self._loads)
        return Part(self.tiles.cycles(tile, self.tiles.box(bound, sizes)), tile, reads, write, tally)

    def part(self, bound: Bound, sizes: Shape, strategy: Strategy) -> Part:
        """With the cheapest tile."""
        if (key := (bound, sizes)) not in self._parts:
            _, tile = self.tiles.cheapest(self.tiles.box(bound, sizes), strategy, tally := Tally())
            self._parts[key] = self.part_with(tile, bound, sizes, tally)
        return self._parts[key]


@frozen
class Priced(Generic[P]):
    """A nest whose orientation and layouts are decided. `reads` has the tensor of each load.

    Every target's price has the nest's `layout`, `follows` and `granules`.
    """

    stage: Stage
    form: Form
    price: P
    reads: tuple[Ref, ...]
    # The operand that is read in panels as wide as a tile.
    panelled: Ref | None

    @property
    def name(self) -> Ref:
        return self.stage.name


Arranged = Priced[Price]
