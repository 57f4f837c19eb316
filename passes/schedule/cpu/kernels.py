"""A CPU's candidate kernels. Each is priced nest by nest, and only as far as its floor leaves it a chance."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from math import inf
from typing import NamedTuple

from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.verifiers.legality import MAX_TASKS
from ocannlc.formats.memo import remembered
from ocannlc.formats.results.choices import KernelChoice, NestChoice
from ocannlc.passes.schedule.cpu.pricing import NestCost, TaskCost
from ocannlc.passes.schedule.cpu.tile_sets import Tile
from ocannlc.passes.schedule.dataflow import BAND_ROWS, Band
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, Tally, cached_method
from ocannlc.passes.schedule.search.fusion import FusionSearch
from ocannlc.passes.schedule.search.nests import (
    FormedNest,
    Grids,
    KernelPlan,
    bounds_under,
    count_tasks,
    shared_axes,
    uneven_cut,
)


@remembered
def _tasks(shape: Shape, axes: Bound, sizes: Shape, threads: int, accumulates: bool) -> tuple[int, float, float, bool]:
    """How many tasks, how many the work would fill, and how many the busiest thread runs; and if others do."""
    tasks, full_tasks, whole_tasks = 1, 1.0, 1
    for axis, size in zip(axes, sizes, strict=True):
        tasks, full_tasks = tasks * -(-shape[axis] // size), full_tasks * shape[axis] / size
        whole_tasks *= shape[axis] // size
    is_parallel = tasks > 1 and threads > 1
    if accumulates:
        # One thread takes all the tiles along the last axis.
        tasks //= -(-shape[axes[-1]] // sizes[-1])
        return tasks, full_tasks, -(-tasks // threads) * full_tasks / tasks, is_parallel
    # The last task along an axis may be short. Short ones make up for no whole one.
    with_short_ones = -(-tasks // threads) - (tasks - full_tasks)
    return tasks, full_tasks, max(1, full_tasks / threads, with_short_ones, -(-whole_tasks // threads)), is_parallel


def _before_accumulating(nests: Sequence[FormedNest[NestCost]], bounds: Sequence[Bound]) -> int:
    """How many nests come before the first whose terms the grid cuts."""
    pairs = enumerate(zip(nests, bounds, strict=False))
    return next((n for n, (nest, bound) in pairs if bound and bound[-1] >= len(nest.stage.shape)), len(bounds))


class _Outline(NamedTuple):
    """The kernels that start at one nest, and whose grids have the same axes."""

    owner: "CpuFusion"
    start: int
    bounds: Sequence[Bound]
    # For each nest, the sizes of tasks that suit it and all the nests before it.
    grids: Sequence[Grids]
    # Whether a kernel must hold all the nests.
    is_whole: bool = False

    def count_leaves(self) -> None:
        for nest, bound, grids in zip(self.owner.nests[self.start :], self.bounds, self.grids, strict=False):
            self.owner.tallies[nest.name].leaves += nest.cost.leaves(bound, grids)

    def priced(self) -> Iterator["_Candidate"]:
        reach = {sizes: count for count, grids in enumerate(self.grids, 1) for sizes in grids}
        plain = _before_accumulating(self.owner.nests[self.start :], self.bounds)
        for sizes, count in reach.items():
            kernel = _Candidate(self.owner, self.start, self.bounds[:count], sizes, count > plain)
            if self.is_whole:
                kernel.ends = kernel.ends[-1:]
            yield kernel


class _Candidate:
    """A kernel with its start and its grid, priced up to the nest before `done`. It may end after any of its nests."""

    def __init__(
        self, owner: "CpuFusion", start: int, bounds: Sequence[Bound], sizes: Shape, accumulates: bool
    ) -> None:
        self.owner, self.start, self.bounds, self.sizes = owner, start, bounds, sizes
        self.done, self.ends = start, range(start + 1, start + len(bounds) + 1)
        model, shape = owner.model, owner.nests[start].cost.stage.shape
        self.tasks, full_tasks, self.turns, is_parallel = _tasks(shape, bounds[0], sizes, model.threads, accumulates)
        # The kernel's cycles for each cycle of a task, and for each cycle of a whole nest.
        self.task_weight = self.turns + (model.machine.straggle if is_parallel else 0)
        self.nest_weight = self.task_weight / full_tasks
        # The launch, and the price of any memory that the kernel holds.
        self.fixed_cycles = model.machine.launch_cycles if is_parallel else 0
        # The cycles of the nests so far, if later ones read all their intermediates.
        self.settled = self.fixed_cycles + self.task_weight * model.machine.task_cycles
        # For each task: cycles, bytes touched, and the cycles saved if what tasks share stays in the cache.
        self.work, self.footprint, self.saving = float(model.machine.task_cycles), 0.0, 0.0
        self.parts: list[TaskCost] = []
        self.touched: set[Ref] = set()
        # What each intermediate adds to the kernel's cycles by going to the arena, unless its last reader joins.
        self.escaping: dict[Ref, float] = {}

    def take(self, part: TaskCost) -> None:
        """Adds the next nest. What the task has touched before is near, in its cache, and all else is far."""
        owner, nest, write = self.owner, self.owner.nests[self.done], part.write
        model, name = owner.model, nest.name
        for tensor, read in zip(nest.reads, part.reads, strict=True):
            if tensor in self.touched:
                self.work += read.near
                if owner.last_reader.get(tensor) == self.done:
                    self.escaping.pop(tensor, None)
            else:
                self.work += read.far
                self.saving += read.far * (1 - 1 / min(read.sharing, self.turns)) * model.machine.reuse_saving
                self.footprint += read.size
                self.touched.add(tensor)
        self.work += part.cycles + write.far
        memory_price = 0 if name in owner.effects.results else model.byte_price * nest.cost.stage.type.bytes
        if name in owner.last_reader:
            # It is written once with the map that overwrites it, and that pays.
            near = 0 if owner.is_overwritten(nest) else write.near
            self.work -= (spared := max(write.far - near, 0))
            in_scratch = min(model.byte_price * write.size * model.threads, memory_price)
            memory_price, self.escaping[name] = in_scratch, spared * self.task_weight + memory_price - in_scratch
        self.fixed_cycles += memory_price
        self.footprint += write.size
        self.touched.add(name)
        self.parts.append(part)
        self.done += 1
        cached_share = min(max(2 - 2 * self.footprint / model.target.l2_bytes, 0), 1)
        self.settled = self.fixed_cycles + self.task_weight * (self.work - self.saving * cached_share)

    def floor(self, end: int) -> float:
        return self.settled + self.nest_weight * self.owner.serial_floors(self.start, end)[self.done - self.start]

    def cycles(self, end: int, ceiling: float = inf) -> float:
        owner = self.owner
        while self.done < end:
            if self.floor(end) > ceiling:
                return inf
            nest = owner.nests[self.done]
            self.take(part := nest.cost.part(self.bounds[self.done - self.start], self.sizes, owner.strategy))
            owner.tallies[nest.name].add(part.tally)
        return self.settled + sum(self.escaping.values())

    def _choice(self, number: int) -> NestChoice:
        nest, tile = self.owner.nests[self.start + number], self.parts[number].tile
        box = nest.cost.tiles.box(self.bounds[number], self.sizes)
        unroll, rolled = nest.cost.tiles.loops(tile)
        made_here = any(other.name == nest.panelled for other in self.owner.nests[self.start : self.start + number])
        # A panel that is read only once comes from a cache quicker if nothing fetches it ahead.
        is_wanted = not tile.rows_outside if box.rows > tile.rows else not self.owner.model.caches_weights
        prefetch = bool(nest.panelled) and not made_here and is_wanted
        return NestChoice(nest.name, nest.form, tile.rows, tile.vectors, tile.rows_outside, unroll, rolled, prefetch)

    def planned(self, end: int, cycles: float, choice: KernelChoice | None = None) -> KernelPlan:
        owner, count = self.owner, end - self.start
        nests, grid = tuple(owner.nests[self.start : end]), tuple(zip(self.bounds[0], self.sizes, strict=True))
        choice = choice or KernelChoice(grid, tuple(map(self._choice, range(count))))
        scratch = frozenset(nest.name for nest in nests if owner.is_scratch(nest, end))
        floor = sum(nest.cost.tiles.floor for nest in nests) / owner.model.threads
        return KernelPlan(choice, nests, tuple(self.bounds[:count]), scratch, self.tasks, cycles, floor)


class CpuFusion(FusionSearch[CpuModel, NestCost]):
    def is_overwritten(self, nest: FormedNest[NestCost]) -> bool:
        """Whether its last reader will be stored over it, if the two share a kernel."""
        stage, reader = nest.cost.stage, self.nests[self.last_reader[nest.name]].cost.stage
        return nest.cost.is_costly and not reader.reduce and reader.type == stage.type

    @cached_method
    def serial_floors(self, start: int, end: int) -> list[float]:
        """From each of these nests to their end: cycles on one thread, with the bytes that must enter and leave."""
        floors = []
        seen: set[Ref] = set()
        for nest in self.nests[start:end]:
            reads, write = nest.cost.compulsory
            floors.append(nest.cost.tiles.floor + (0 if self.is_scratch(nest, end) else write))
            for tensor, read in zip(nest.reads, reads, strict=True):
                floors[-1] += 0 if tensor in seen else read
                seen.add(tensor)
            seen.add(nest.name)
        return [*accumulate(reversed(floors), initial=0.0)][::-1]

    def floor(self, start: int = 0) -> float:
        """The nests from this one on run on one thread, or else on all of them after at least one launch."""
        serial = self.serial_floors(0, len(self.nests))[start]
        return min(serial, serial / self.model.threads + (0 if start else self.model.machine.launch_cycles))

    def _banded(self, start: int, band: Band) -> Iterator[_Outline]:
        """Kernels that hold all the rest of a band. A task takes a few of its rows, of one head if it can."""
        bands, shape = self.effects.bands, self.nests[start].cost.stage.shape
        nests = list(takewhile(lambda n: n.name in bands and bands[n.name].first == band.first, self.nests[start:]))

        def reach(grid: dict[int, int]) -> list[Bound]:
            bounds, sizes = shared_axes(nests, tuple(grid), self.effects)[0], tuple(grid.values())
            even = takewhile(lambda pair: uneven_cut(*pair, sizes) is None, zip(nests, bounds, strict=False))
            return [bound for _, bound in even] if count_tasks(shape, grid.items()) <= MAX_TASKS else []

        heads, count = dict[int, int](), len(reach({band.axis: BAND_ROWS}))
        for axis, extent in enumerate(shape):
            if axis != band.axis and extent > 1 and len(reach(heads | {axis: 1, band.axis: BAND_ROWS})) == count:
                heads[axis] = 1
        for rows in (BAND_ROWS, BAND_ROWS // 2, BAND_ROWS // 4):
            if count and len(bounds := reach(grid := heads | {band.axis: rows})) == count:
                yield _Outline(self, start, bounds, [(tuple(grid.values()),)] * count, is_whole=True)

    def candidates(self, start: int) -> Iterator[_Outline]:
        """A kernel for each grid of the first nest, with as many nests as can share it."""
        nests, tally = self.nests, self.tallies[self.nests[start].name]
        bands = self.effects.bands if self.strategy.longest_kernel > 1 else {}
        band = bands.get(nests[start].name)
        if band and band.axis < len(nests[start].stage.shape) and (kernels := list(self._banded(start, band))):
            yield from kernels
            return
        room = next((n for n, nest in enumerate(nests[start + 1 :], 1) if nest.name in bands), None) if bands else None
        for axes, grids in nests[start].cost.grids.items():
            if 0 in axes and nests[start].stage.scatters and nests[start].name in self.effects.targets:
                # An update in place copies no rows, so there is nothing to share out.
                continue
            bounds, suiting = self.sharing(start, axes)[:room], [grids]
            for nest, bound in zip(nests[start + 1 :], bounds[1:], strict=False):
                suiting.append(nest.cost.even_grids(bound, suiting[-1]))
            tally.refuted += len(grids) - len(suiting[-1])
            yield _Outline(self, start, bounds, suiting)

    def as_chosen(self, choice: KernelChoice) -> KernelPlan:
        bounds, sizes = bounds_under(self.nests, choice.grid, self.effects), tuple(size for _, size in choice.grid)
        kernel = _Candidate(self, 0, bounds, sizes, _before_accumulating(self.nests, bounds) < len(bounds))
        for nest, bound, chosen in zip(self.nests, kernel.bounds, choice.nests, strict=True):
            if chosen.blocking:
                raise Refuted(f"{nest.name}: only a GPU has `threads`")
            tile = Tile(chosen.rows, chosen.vectors, chosen.rows_outside)
            if reason := nest.cost.tiles.choices.refusal(tile):
                raise Refuted(f"{nest.name} cannot have a tile of {tile.rows} rows by {tile.vectors} vectors: {reason}")
            kernel.take(nest.cost.part_with(tile, bound, sizes, Tally()))
        return kernel.planned(len(self.nests), kernel.cycles(len(self.nests)), choice)
