"""What one task's share of a nest costs. Nests that differ only in their tensors' names share one `NestCost`."""

from functools import cached_property
from math import prod
from typing import NamedTuple

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.axes import RESULT, AxisName
from ocannlc.formats.ir.index import names_in
from ocannlc.formats.ir.layout import Layout
from ocannlc.formats.ir.program import Shape
from ocannlc.passes.schedule.cpu.grids import granules_of, grids_of
from ocannlc.passes.schedule.cpu.orientation import Orientation
from ocannlc.passes.schedule.cpu.tiles import RegisterTiles, Tile
from ocannlc.passes.schedule.search.accesses import Bound, Storage, follows_of
from ocannlc.passes.schedule.search.branch_and_bound import Strategy, Tally
from ocannlc.passes.schedule.search.model import CpuModel


class Traffic(NamedTuple):
    """Bytes, and the cycles to move them as the task's own intermediate or as what other kernels see."""

    size: float
    near: float
    far: float
    # The tasks in a row that read the same bytes.
    sharing: float = 1.0


@frozen
class TaskCost:
    """One task's share of a nest."""

    cycles: float
    tile: Tile
    reads: tuple[Traffic, ...]
    write: Traffic
    tally: Tally


class NestCost:
    """The costs of one nest on a CPU, for whatever grid and register tile it is given."""

    def __init__(
        self, stage: Stage, orientation: Orientation, layout: Layout, storage: Storage, model: CpuModel
    ) -> None:
        self.stage, self.orientation, self.layout, self.model = stage, orientation, layout, model
        self.tiles = RegisterTiles(stage, orientation, model)
        self._extents = stage.extents
        self._loads = [(names_in(x.index), prod(storage[x.tensor][1]), x.dtype.size) for x in stage.loads]
        self._far_byte = (
            model.machine.exposed_fetch if orientation.inner_loop.loads.per_vector else 1
        ) / model.machine.far_bytes_per_cycle
        self._leaves: dict[tuple[Bound, Shape], int] = {}
        self._parts: dict[tuple[Bound, Shape], TaskCost] = {}

    @cached_property
    def granules(self) -> Shape:
        return granules_of(self.stage, self.orientation, self.layout)

    @cached_property
    def grids(self) -> dict[Bound, list[Shape]]:
        return grids_of(self.stage, self.orientation, self.granules, self.model.threads)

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
        machine, cpu = self.model.machine, self.model.target
        if size > cpu.l2_bytes // 2:
            near = size / machine.far_bytes_per_cycle
        else:
            share = machine.l1_fetch if size <= cpu.l1_bytes // 2 else machine.l2_fetch + size / cpu.l2_bytes
            near = size / machine.l2_bytes_per_cycle * share
        far = (size + pieces * machine.miss_cycles * machine.far_bytes_per_cycle) * self._far_byte
        return Traffic(size, near, far, sharing)

    def _read(
        self, load: tuple[set[AxisName], int, int], task: dict[AxisName, int], bound: Bound, sizes: Shape
    ) -> Traffic:
        used, cells, cell_bytes = load
        if not used <= task.keys():
            return self._traffic(min(prod(task.values()), cells) * cell_bytes)
        # Windows overlap, so they read far fewer cells than they have points, though more than their share.
        share, sharing = self.model.machine.window_overlap, 1.0
        for axis, size in zip(bound, sizes, strict=True):
            count = self.stage.shape[axis] / size
            share, sharing = (share / count, 1.0) if RESULT.axis(axis) in used else (share, sharing * count)
        return self._traffic(min(prod([task[name] for name in used]), min(share, 1) * cells) * cell_bytes, 1, sharing)

    def part_with(self, tile: Tile, bound: Bound, sizes: Shape, tally: Tally) -> TaskCost:
        task = self._extents | {RESULT.axis(axis): size for axis, size in zip(bound, sizes, strict=True)}
        layout = self.layout
        stored = [task[RESULT.axis(axis)] for axis in layout.axes]
        innermost_cut = max((n for n, axis in enumerate(layout.axes) if axis in bound), default=0)
        write = self._traffic(prod(stored) * self.stage.dtype.size, 1 if layout.width else prod(stored[:innermost_cut]))
        reads = tuple(self._read(load, task, bound, sizes) for load in self._loads)
        return TaskCost(self.tiles.cycles(tile, self.tiles.box(bound, sizes)), tile, reads, write, tally)

    def part(self, bound: Bound, sizes: Shape, strategy: Strategy) -> TaskCost:
        """With the cheapest tile."""
        if (key := (bound, sizes)) not in self._parts:
            _, tile = self.tiles.cheapest(self.tiles.box(bound, sizes), strategy, tally := Tally())
            self._parts[key] = self.part_with(tile, bound, sizes, tally)
        return self._parts[key]
