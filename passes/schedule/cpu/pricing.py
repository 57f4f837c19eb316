"""What one task's share of a nest costs."""

from collections.abc import Mapping
from math import gcd, lcm, prod
from typing import NamedTuple

from ocannlc.formats.frozen import frozen, kept
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, names_in
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.targets.machine import CACHE_LINE_BYTES, PAGE_BYTES
from ocannlc.passes.common.stages import is_costly
from ocannlc.passes.schedule.cpu.cuts import Cuts, grids_of
from ocannlc.passes.schedule.cpu.orientation import Orientation
from ocannlc.passes.schedule.cpu.tiles import RegisterTiles, Tile
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.search.accesses import Bound, Storage, address_of
from ocannlc.passes.schedule.search.branch_and_bound import Strategy, Tally, cached_method
from ocannlc.passes.schedule.search.nests import Grids

_MISPREDICTED_CYCLES = 10
# A processor with more cores than this has a larger third-level cache, or several.
_CORES_OF_A_CACHE = 8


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


def _run_length(address: Index, task: Mapping[AxisName, int], extents: Mapping[AxisName, int]) -> int:
    """How many of the cells that a task reads follow each other in memory."""
    by_stride = {address.stride(name): name for name in address.names() if extents.get(name, 1) > 1}
    length = 1
    while (name := by_stride.get(length)) and task[name] == extents[name]:
        length *= task[name]
    return length * task[name] if name else length


def _pages_in_turns(address: Index, task: Mapping[AxisName, int], cell_bytes: int) -> float:
    """How many pages a task goes through for each step along the cells that follow each other."""
    apart = {name: abs(address.stride(name) or 0) for name in address.names()}
    return prod(max(task[name] * min(x * cell_bytes / PAGE_BYTES, 1), 1) for name, x in apart.items() if x > 1)


class NestCost:
    """The costs of one nest on a CPU, for whatever grid and register tile it is given."""

    def __init__(
        self,
        stage: Stage,
        follows: list[list[int | None]],
        orientation: Orientation,
        layout: Layout,
        storage: Storage,
        model: CpuModel,
    ) -> None:
        self.stage, self.orientation, self.layout, self.model = stage, orientation, layout, model
        # Free sizes decide this, and not their typical values, because fusion must be legal in every call.
        self.follows = follows
        self.tiles = RegisterTiles(stage, orientation, model)
        self.is_costly = any(map(is_costly, stage.body))
        self._extents = stage.extents
        self._loads = [(names_in(x.index), prod(storage[x.tensor][1]), x.dtype.size) for x in stage.loads]
        # For each load of a map, the axes along which its cells share a cache line.
        addresses = [ZERO if stage.reduce else address_of(load, storage) for load in stage.loads]
        self._within_lines = [[name for name in each.names() if each.stride(name) == 1] for each in addresses]
        # The first load of a tensor is charged for fetching what the others read too.
        tensors = [load.tensor for load in stage.loads]
        self._repeats = [tensors.count(name) if tensors.index(name) == n else 1 for n, name in enumerate(tensors)]
        # Unless it is prefetched or packed, a piece of memory also shares a line with the piece before it.
        self._is_product_or_pack = bool(stage.dot or layout.width)
        self._misses = 1 if self._is_product_or_pack else 2
        hides_fetches = stage.dot and orientation.inner_loop.loads.per_vector
        self._exposed = model.machine.exposed_fetch if hides_fetches else 1
        self._far_byte = self._exposed / model.machine.far_bytes_per_cycle
        self._across = [name.number for name in orientation.across if name.is_result]
        # The address of each load that a map transposes from beyond the caches.
        is_far = not layout.width and stage.type.cells > 1 and stage.type.bytes > model.machine.l3_bytes / 4
        along = [RESULT.axis(axis) for axis in layout.axes if stage.shape[axis] > 1][-1] if is_far else None
        self._turned = {
            number: address
            for number, address in enumerate(addresses)
            if along and self._within_lines[number] and abs(address.stride(along) or 0) > 1
        }

    @kept
    def granules(self) -> Shape:
        """For each axis, what a tile must be a multiple of to keep vectors and panels whole, or 0 to stay whole."""
        shape, orientation, layout = self.stage.shape, self.orientation, self.layout
        can_cut_rows = not self.stage.scatters or self.stage.scatters_whole(orientation.across)
        granules = [int(axis > 0 or can_cut_rows) for axis in range(len(shape))]
        down = [name.number for name in orientation.down]
        height = orientation.lanes if orientation.transposes else orientation.height
        widths = (self._across, orientation.width or orientation.lanes), (layout.across, layout.width), (down, height)
        for run, width in widths:
            if run is down and orientation.cases:
                granules[run[0]] = orientation.cases * (orientation.cases < shape[run[0]])
            elif run and width:
                granules[run[0]] = lcm(granules[run[0]], width // gcd(width, prod(shape[axis] for axis in run[1:])))
                for axis in run[1:]:
                    granules[axis] = 0
        return tuple(granules)

    @kept
    def grids(self) -> dict[Bound, Grids]:
        orientation = self.orientation
        shares_vectors = bool(orientation.inner_loop.loads.per_vector and orientation.down)
        traits = orientation.horizontal, shares_vectors, bool(self._turned)
        return grids_of(Cuts(self.stage.shape, self.granules, tuple(self._across), self.model.threads, *traits))

    @cached_method
    def even_grids(self, bound: Bound, grids: Grids) -> Grids:
        """Those that keep the nest's vectors and panels whole."""
        for number, granule in enumerate(self.granules[axis] for axis in bound):
            if granule != 1:
                grids = tuple([sizes for sizes in grids if granule and not sizes[number] % granule])
        return grids

    @kept
    def compulsory(self) -> tuple[list[float], float]:
        """The cycles to fetch each load's cells once, and to write the result for other kernels."""
        reads = (self._read(n, self._extents, (), (), misses_pages=False) for n in range(len(self._loads)))
        fetched = [read.size * self._far_byte for read in reads]
        return fetched, self.stage.type.bytes * self._far_byte

    @cached_method
    def leaves(self, bound: Bound, grids: Grids) -> int:
        return self.tiles.count_fitting(bound, grids)

    def _traffic(self, size: float, pieces: float = 1, sharing: float = 1.0) -> Traffic:
        machine, cpu = self.model.machine, self.model.target
        if size * min(self.model.threads, _CORES_OF_A_CACHE) > machine.l3_bytes:
            near = size / machine.far_bytes_per_cycle
        else:
            share = machine.l1_fetch if size <= cpu.l1_bytes // 2 else machine.l2_fetch + size / cpu.l2_bytes
            near = size * min(share / machine.l2_bytes_per_cycle, 1 / machine.l3_bytes_per_cycle)
        far = (size + pieces * self._misses * machine.miss_cycles * machine.far_bytes_per_cycle) * self._far_byte
        return Traffic(size, near, far, sharing)

    def _read(
        self, number: int, task: dict[AxisName, int], bound: Bound, sizes: Shape, *, misses_pages: bool = True
    ) -> Traffic:
        """A floor counts no misses of pages, because smaller tasks may have none."""
        used, cells, cell_bytes = self._loads[number]
        if not used <= task.keys():
            if self.stage.dot:
                # Its lookups stay within the part of the table that the task's other axes pick.
                cells //= prod(self._extents[name] // task[name] for name in used if name.is_result)
            return self._traffic(min(prod(task.values()), cells) * cell_bytes)
        # Windows overlap, so they read far fewer cells than they have points, though more than their share.
        share, sharing = self.model.machine.window_overlap, 1.0
        for axis, size in zip(bound, sizes, strict=True):
            count = self.stage.shape[axis] / size
            share, sharing = (share / count, 1.0) if RESULT.axis(axis) in used else (share, sharing * count)
        count, pieces = min(self._repeats[number] * prod([task[name] for name in used]), min(share, 1) * cells), 1.0
        cuts_lanes = {*self._across[:1]} & {*bound} and used.issuperset(self.orientation.across)
        if (address := self._turned.get(number)) is not None:
            pieces = max(count / _run_length(address, task, self._extents), 1)
            pages = _pages_in_turns(address, task, cell_bytes) if misses_pages else 0
            count *= min(max(pages / self.model.machine.mapped_pages, 1), 2)
        elif cuts_lanes and not self._is_product_or_pack:
            # A task that cuts the lanes' axis reads a piece of each row.
            pieces = max(count / prod([task[name] for name in self.orientation.across]), 1)
        for name in self._within_lines[number]:
            # Tasks that share out the cells of a line each fetch all of it.
            count *= max(min(CACHE_LINE_BYTES // cell_bytes, self._extents[name]) / max(task[name], 1), 1)
        if self.orientation.width and used.issuperset(self.orientation.across):
            # The last panel is fetched whole, however few of its columns exist.
            columns = prod([self._extents[name] for name in self.orientation.across])
            count *= aligned(columns, self.orientation.width) / max(columns, 1)
        read = self._traffic(count * cell_bytes, pieces, sharing)
        # Nothing prefetches the rows' panels, so no part of fetching them is hidden.
        is_row_panels = self.orientation.height and used.isdisjoint(self.orientation.across)
        return read._replace(far=read.far / self._exposed) if is_row_panels else read

    def _shared_lines(self, bound: Bound, sizes: Shape, written: float) -> float:
        """The cycles that a task loses if threads, which share out the grid's first axis, meet within cache lines."""
        shape, threads = self.stage.shape, self.model.threads
        stored = [axis for axis in self.layout.axes if shape[axis] > 1]
        if bound[0] not in stored[1:] or sizes[0] >= shape[bound[0]]:
            return 0.0
        step = prod(shape[axis] for axis in stored[stored.index(bound[0]) + 1 :]) * self.stage.dtype.size
        if gcd(shape[bound[0]], sizes[0]) * step % CACHE_LINE_BYTES == 0:
            return 0.0
        rows, at_border = written / (sizes[0] * step), min(threads * sizes[0] / shape[bound[0]], 1)
        return rows * at_border * self.model.machine.shared_line_cycles

    def _handed_over(self, bound: Bound, written: float) -> float:
        """The cycles for other cores to fetch small panels from this one, which may keep those that it made whole."""
        if self.stage.type.bytes > self.model.threads * self.model.target.l2_bytes:
            return 0.0
        is_whole = bound[0] not in self.layout.down
        return written / self.model.machine.far_bytes_per_cycle / (2 if is_whole else 1)

    def _accumulating(self, tile: Tile, bound: Bound, sizes: Shape, tally: Tally) -> TaskCost:
        """One tile of a grid whose last axis cuts the terms. It reads and writes all of its task's cells again."""
        whole = self.part_with(tile, bound[:-1], sizes[:-1], tally)
        share = sizes[-1] / self._extents[self.stage.axis(bound[-1])]
        reads = tuple(self._traffic(read.size * share) for read in whole.reads)
        return TaskCost(whole.cycles * share + whole.write.near, tile, reads, whole.write, tally)

    def part_with(self, tile: Tile, bound: Bound, sizes: Shape, tally: Tally) -> TaskCost:
        if bound and bound[-1] >= len(self.stage.shape):
            return self._accumulating(tile, bound, sizes, tally)
        task = self._extents | {RESULT.axis(axis): size for axis, size in zip(bound, sizes, strict=True)}
        layout = self.layout
        stored = [task[RESULT.axis(axis)] for axis in layout.axes]
        innermost_cut = max((n for n, axis in enumerate(layout.axes) if axis in bound), default=0)
        write = self._traffic(prod(stored) * self.stage.dtype.size, 1 if layout.width else prod(stored[:innermost_cut]))
        if self.stage.type.bytes > self.model.machine.l3_bytes:
            # Memory delivers each line before it is written, and later takes it back.
            write = write._replace(far=2 * write.far)
        if bound and self.model.threads > 1:
            lost = (
                self._handed_over(bound, write.size) if layout.width else self._shared_lines(bound, sizes, write.size)
            )
            write = write._replace(far=write.far + lost)
        reads = tuple(self._read(number, task, bound, sizes) for number in range(len(self._loads)))
        cycles = self.tiles.cycles(tile, self.tiles.box(bound, sizes))
        if self.stage.scatters and 0 in bound:
            # It looks at every term to find those of its own rows, and cannot foresee which they are.
            terms = prod(size for name, size in task.items() if name not in (RESULT.axis(0), *self.orientation.across))
            cycles += terms * _MISPREDICTED_CYCLES
        return TaskCost(cycles, tile, reads, write, tally)

    @cached_method
    def part(self, bound: Bound, sizes: Shape, strategy: Strategy) -> TaskCost:
        """A task's cost with the cheapest tile."""
        _, tile = self.tiles.cheapest(self.tiles.box(bound, sizes), strategy, tally := Tally())
        return self.part_with(tile, bound, sizes, tally)
