"""What one task's share of a nest costs."""

from collections.abc import Mapping, Sequence
from math import gcd, lcm, prod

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
from ocannlc.passes.schedule.cpu.tile_sets import Tile
from ocannlc.passes.schedule.cpu.tiles import RegisterTiles, TaskExtent
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.search.accesses import Bound, Storage, address_of
from ocannlc.passes.schedule.search.branch_and_bound import Strategy, Tally, cached_method
from ocannlc.passes.schedule.search.nests import Grids

_MISPREDICTED_CYCLES = 10
# A processor with more cores than this has a larger third-level cache, or several.
_CORES_OF_A_CACHE = 8
# A stage that leaves its result in the wrong caches has mostly fetched its operands from other cores too.
_WITH_OPERANDS = 1.5


@frozen
class Traffic:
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


@frozen
class _Load:
    """What a load's traffic follows from, whatever the task."""

    used: frozenset[AxisName]
    # Its tensor's cells, and the bytes of one.
    cells: int
    cell_bytes: int
    # The first load of a tensor is charged for fetching what the others read too.
    repeats: int
    is_looked_up: bool
    # In a map: the axes along which its cells share a cache line; and its address, if it is transposed from afar.
    within_lines: Sequence[AxisName]
    turned: Index | None
    # Its address, if the lanes run along its terms, and the tile's rows along its own.
    streamed: Index | None
    spans_lanes: bool
    # What it fetches over what it uses. The last panel is fetched whole, however few of its columns exist.
    padding: float
    is_row_panels: bool


def _run_length(address: Index, task: Mapping[AxisName, int], extents: Mapping[AxisName, int], lanes: int = 1) -> int:
    """How many of the cells that a task reads follow each other in memory. Rows may be padded to so many lanes."""
    by_stride = {address.stride(name): name for name in address.names() if extents.get(name, 1) > 1}
    length = stride = 1
    while (name := by_stride.get(stride)) and task[name] == extents[name]:
        length, stride = length * task[name], stride * task[name]
        stride = stride if stride in by_stride else aligned(stride, lanes)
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
        self._extents, self._bytes, self._storage = stage.extents, stage.type.bytes, storage
        # Unless it is prefetched or packed, a piece of memory also shares a line with the piece before it.
        self._is_product_or_pack = bool(stage.dot or layout.width)
        self._misses = 1 if self._is_product_or_pack else 2
        hides_fetches = stage.dot and orientation.inner_loop.loads.per_vector
        self._exposed = model.machine.exposed_fetch if hides_fetches else 1
        self._far_byte = self._exposed / model.machine.far_bytes_per_cycle
        self._sharing_cache = min(model.threads, _CORES_OF_A_CACHE)
        self._across = [name.number for name in orientation.across if name.is_result]
        # From the outermost in memory, without those of one cell.
        self._stored_axes = [axis for axis in layout.axes if stage.shape[axis] > 1]

    @kept
    def is_costly(self) -> bool:
        return any(map(is_costly, self.stage.body))

    @kept
    def _loads(self) -> list[_Load]:
        stage, layout, orientation, found = self.stage, self.layout, self.orientation, []
        is_far = not layout.width and stage.type.cells > 1 and stage.type.bytes > self.model.machine.l3_bytes / 4
        along = RESULT.axis(self._stored_axes[-1]) if is_far else None
        columns = prod([self._extents[name] for name in orientation.across])
        for number, load in enumerate(stage.loads):
            used, address = frozenset(names_in(load.index)), ZERO if stage.reduce else address_of(load, self._storage)
            within_lines = [name for name in address.names() if address.stride(name) == 1]
            spans_lanes = used.issuperset(orientation.across)
            is_streamed = orientation.horizontal and spans_lanes and not used.isdisjoint(orientation.down)
            is_in_panels = orientation.width and spans_lanes
            found.append(
                _Load(
                    used,
                    cells=prod(self._storage[load.tensor][1]),
                    cell_bytes=load.dtype.size,
                    repeats=stage.tensors.count(load.tensor) if stage.tensors.index(load.tensor) == number else 1,
                    is_looked_up=not used <= self._extents.keys(),
                    within_lines=within_lines,
                    turned=address if along and within_lines and abs(address.stride(along) or 0) > 1 else None,
                    streamed=address_of(load, self._storage) if is_streamed else None,
                    spans_lanes=spans_lanes,
                    padding=aligned(columns, orientation.width) / max(columns, 1) if is_in_panels else 1,
                    is_row_panels=bool(orientation.height) and used.isdisjoint(orientation.across),
                )
            )
        return found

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
        traits = orientation.horizontal, shares_vectors, any(load.turned for load in self._loads)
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
        reads = (self._read(load, self._extents, {}, misses_pages=False) for load in self._loads)
        fetched = [read.size * self._far_byte for read in reads]
        return fetched, self._bytes * self._far_byte

    @cached_method
    def leaves(self, bound: Bound, grids: Grids) -> int:
        return self.tiles.count_fitting(bound, grids)

    def _traffic(self, size: float, pieces: float = 1, sharing: float = 1.0) -> Traffic:
        machine, cpu = self.model.machine, self.model.machine.cpu
        if size * self._sharing_cache > machine.l3_bytes:
            near = size / machine.far_bytes_per_cycle
        else:
            share = machine.l1_fetch if size <= cpu.l1_bytes // 2 else machine.l2_fetch + size / cpu.l2_bytes
            near = size * min(share / machine.l2_bytes_per_cycle, 1 / machine.l3_bytes_per_cycle)
        far = (size + pieces * self._misses * machine.miss_cycles * machine.far_bytes_per_cycle) * self._far_byte
        return Traffic(size, near, far, sharing)

    def _read(
        self, load: _Load, task: Mapping[AxisName, int], cuts: Mapping[AxisName, float], *, misses_pages: bool = True
    ) -> Traffic:
        """`cuts` has the tasks along each axis of the grid. A floor `misses_pages` never, for smaller tasks may not."""
        used, cells, cell_bytes, across = load.used, load.cells, load.cell_bytes, self.orientation.across
        if load.is_looked_up:
            if self.stage.dot:
                # Its lookups stay within the part of the table that the task's other axes pick.
                cells //= prod(self._extents[name] // task[name] for name in used if name.is_result)
            return self._traffic(min(prod(task.values()), cells) * cell_bytes)
        # Windows overlap, so they read far fewer cells than they have points, though more than their share.
        share, sharing, pieces = self.model.machine.window_overlap, 1.0, 1.0
        for name, tasks in cuts.items():
            share, sharing = (share / tasks, 1.0) if name in used else (share, sharing * tasks)
        count = min(load.repeats * prod(map(task.__getitem__, used)), share * cells, cells)
        if load.turned:
            pieces = max(count / _run_length(load.turned, task, self._extents), 1)
            pages = _pages_in_turns(load.turned, task, cell_bytes) if misses_pages else 0
            count *= min(max(pages / self.model.machine.mapped_pages, 1), 2)
        elif load.streamed:
            pieces = max(count / _run_length(load.streamed, task, self._extents, self.orientation.lanes), 1)
        elif not self._is_product_or_pack and load.spans_lanes and across and across[0] in cuts:
            # A task that cuts the lanes' axis reads a piece of each row.
            pieces = max(count / prod(map(task.__getitem__, across)), 1)
        for name in load.within_lines:
            # Tasks that share out the cells of a line each fetch all of it.
            count *= max(min(CACHE_LINE_BYTES // cell_bytes, self._extents[name]) / (task[name] or 1), 1)
        read = self._traffic(count * load.padding * cell_bytes, pieces, sharing)
        # Nothing prefetches the rows' panels, so no part of fetching them is hidden.
        return Traffic(read.size, read.near, read.far / self._exposed, sharing) if load.is_row_panels else read

    def _shared_lines(self, bound: Bound, size: int, written: float) -> float:
        """The cycles that a task loses if threads, which share out the grid's first axis, meet within cache lines."""
        shape, threads, stored = self.stage.shape, self.model.threads, self._stored_axes
        if bound[0] not in stored[1:] or size >= shape[bound[0]]:
            return 0.0
        step = prod(shape[axis] for axis in stored[stored.index(bound[0]) + 1 :]) * self.stage.dtype.size
        if gcd(shape[bound[0]], size) * step % CACHE_LINE_BYTES == 0:
            return 0.0
        rows, at_border = written / (size * step), min(threads * size / shape[bound[0]], 1)
        return rows * at_border * self.model.machine.shared_line_cycles

    def _handed_over(self, bound: Bound, written: float) -> float:
        """The cycles for other cores to fetch a small result from this one.

        A core may keep the panels that it made whole. Most kernels share out a tensor's outermost axis, so a map or a
        reduction that shares out another leaves its result in the wrong caches.
        """
        if self._bytes > self.model.threads * self.model.target.l2_bytes:
            return 0.0
        cycles = written / self.model.machine.far_bytes_per_cycle
        if self.layout.width:
            return cycles if bound[0] in self.layout.down else cycles / 2
        return _WITH_OPERANDS * cycles if not self.stage.dot and bound[0] in self._stored_axes[1:] else 0.0

    def _accumulating(self, tile: Tile, bound: Bound, sizes: Shape, tally: Tally) -> TaskCost:
        """One tile of a grid whose last axis cuts the terms. It reads and writes all of its task's cells again."""
        whole = self.part_with(tile, bound[:-1], sizes[:-1], tally)
        share = sizes[-1] / self._extents[self.stage.axis(bound[-1])]
        reads = tuple(self._traffic(read.size * share) for read in whole.reads)
        return TaskCost(whole.cycles * share + whole.write.near, tile, reads, whole.write, tally)

    def _written(self, task: Mapping[AxisName, int], bound: Bound) -> Traffic:
        layout, cell_bytes = self.layout, self.stage.type.dtype.size
        cells = pieces = 1
        for axis in layout.axes:
            pieces = cells if axis in bound else pieces
            cells *= task[RESULT.axis(axis)]
        write = self._traffic(cells * cell_bytes, 1 if layout.width else pieces)
        # Memory delivers each line before it is written, and later takes it back.
        far = 2 * write.far if self._bytes > self.model.machine.l3_bytes else write.far
        if bound and self.model.threads > 1:
            far += self._handed_over(bound, write.size)
            far += 0 if layout.width else self._shared_lines(bound, task[RESULT.axis(bound[0])], write.size)
        return Traffic(write.size, write.near, far)

    def part_with(self, tile: Tile, bound: Bound, sizes: Shape, tally: Tally) -> TaskCost:
        return self._part(tile, self.tiles.box(bound, sizes), bound, sizes, tally)

    def _part(self, tile: Tile, box: TaskExtent, bound: Bound, sizes: Shape, tally: Tally) -> TaskCost:
        if bound and bound[-1] >= len(self.stage.shape):
            return self._accumulating(tile, bound, sizes, tally)
        task, cuts = self._extents.copy(), {}
        for name, size in zip(map(RESULT.axis, bound), sizes, strict=True):
            task[name], cuts[name] = size, task[name] / size
        reads = tuple([self._read(load, task, cuts) for load in self._loads])
        cycles = self.tiles.cycles(tile, box)
        if self.stage.scatters and 0 in bound:
            # It looks at every term to find those of its own rows, and cannot foresee which they are.
            terms = prod(size for name, size in task.items() if name not in (RESULT.axis(0), *self.orientation.across))
            cycles += terms * _MISPREDICTED_CYCLES
        return TaskCost(cycles, tile, reads, self._written(task, bound), tally)

    @cached_method
    def part(self, bound: Bound, sizes: Shape, strategy: Strategy) -> TaskCost:
        """A task's cost with the cheapest tile."""
        tile, tally = self.tiles.cheapest(box := self.tiles.box(bound, sizes), strategy)
        return self._part(tile, box, bound, sizes, tally)
