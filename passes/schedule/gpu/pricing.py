"""The bottom of the tree: what a nest costs a GPU under each blocking, and the cheapest.

A unit runs its blocks' arithmetic, their shared memory and their fetches side by side, so it is busy for the longest of
the three. A block also waits, for loads and at barriers, and only other resident blocks can hide that.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from math import inf, prod
from typing import NamedTuple

from ocannlc.formats.ir.affine import Stage, reachable
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.ir.verifiers import gpu_legality
from ocannlc.formats.results.choices import Form
from ocannlc.passes.common.staging import has_async_copies, takes_ballots
from ocannlc.passes.schedule.gpu.accesses import Use, fetched_bytes, is_copy, uses_of
from ocannlc.passes.schedule.gpu.blockings import (
    Family,
    Leaf,
    Passing,
    Staged,
    block_sizes,
    family_of,
    leaf_of,
    passing_of,
)
from ocannlc.passes.schedule.gpu.pipelines import StagedWork
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.search.accesses import Bound, Storage, follows_of
from ocannlc.passes.schedule.search.branch_and_bound import Found, Strategy, Tally, cached_method
from ocannlc.passes.schedule.search.nests import count_tasks

UNROLL = 4
# To split a cell into pieces.
SPLIT_OPERATIONS = 6
_SHORT_BODY = 8
# How many blocks may share out a scatter's rows.
_SCATTERING_BLOCKS = (1, 4, 16, 64)


class Assignment(NamedTuple):
    """What a kernel gives one of its nests. With no `threads` the nest is alone, and has a block for each tile."""

    bound: Bound = ()
    sizes: Shape = ()
    threads: int = 0
    scratch_bytes: int = 0
    # Whether all that it reads was made by its own block.
    near: bool = False


class TaskExtent(NamedTuple):
    """One task's part of a nest. `others` counts the cells along neither run, and `terms` those outside `across`."""

    tasks: int
    rows: int
    columns: int
    others: int
    terms: int
    # Of the innermost axis across.
    line: int


class TaskCost(NamedTuple):
    cycles: float
    leaf: Leaf
    tally: Tally


class Operand(NamedTuple):
    """For a cell of a staged operand: operations, and bytes from the last cache and through registers."""

    operations: float
    bytes: int
    passing: int


def _ceiling(count: int, size: int) -> int:
    return -(-count // size)


class NestCost:
    """`staged` gives the families that this form can stage with. With `dealt`, so many threads must share each sum."""

    def __init__(
        self,
        stage: Stage,
        form: Form,
        layout: Layout,
        storage: Storage,
        model: GpuModel,
        staged: Callable[[Passing], Staged],
        dealt: int,
    ) -> None:
        self.stage, self.form, self.layout, self.machine = stage, form, layout, model.machine
        self.dealt, self._extents = dealt, stage.extents
        self.shares_sums = any(name.is_reduced for name in form.across)
        self.fetched, self.follows = fetched_bytes(stage, storage), follows_of(stage)
        self.granules = tuple(int(axis > 0 or not stage.scatters) for axis in range(len(stage.shape)))
        self._storage, self._uses = storage, uses_of(stage, form, storage, layout)
        self.passing = tuple(operand.passing for operand in self._operands) or (0, 0)
        self.staged = staged(self.passing)
        self._staged_works: dict[tuple[object, ...], StagedWork] = {}
        self._works: dict[tuple[object, ...], tuple[float, float, float]] = {}

    @cached_method
    def box(self, assigned: Assignment) -> TaskExtent:
        stage, form, cuts = self.stage, self.form, list(zip(assigned.bound, assigned.sizes, strict=True))
        left = self._extents | {RESULT.axis(axis): size for axis, size in cuts}
        if stage.scatters:
            left[RESULT.axis(0)] = 1
        line = [left[name] for name in form.across if left[name] > 1][-1:]
        rows, columns = (prod([left.pop(name) for name in run]) for run in (form.down, form.across))
        others, terms = (prod(size for name, size in left.items() if name.kind is kind) for kind in (RESULT, REDUCED))
        return TaskExtent(count_tasks(stage.shape, cuts), rows, columns, others, terms, prod(line))

    def _plain_blockings(self, box: TaskExtent, threads: int) -> Iterator[tuple[int, Blocking]]:
        """The blockings that stage nothing, each with a thread's rows."""
        if self.dealt:
            yield from [(1, Blocking(self.dealt, threads // self.dealt))] if threads >= self.dealt else []
            return
        size = max((use.size for use in self._uses if use.stride == 1), default=gpu_legality.CHUNK)
        widest = max(w for w in (1, 2, 4, 8) if w * size <= gpu_legality.CHUNK and box.line % w == 0)
        shared = any(use.size and use.by_column and not use.by_row for use in self._uses)
        turns = any(use.stride not in (0, 1) and use.dense and not use.by_term for use in self._uses)
        # Several rows pay only if a thread reuses some value or sector for them.
        heights: tuple[int, ...] = (1, 4) if (shared or turns) and box.rows > 1 else (1,)
        if self.stage.scatters:
            heights = tuple(count for count in _SCATTERING_BLOCKS if count == 1 or count < self.stage.shape[0])
        # Rows narrower than a warp pay if their threads must fold a sum, or if more rows share a scatter or a sector.
        narrow = (8,) if self.shares_sums or self.stage.scatters or turns else ()
        for width in dict.fromkeys((widest, 1)):
            covering = min(threads, 1 << (max(_ceiling(box.columns, width), 1) - 1).bit_length())
            for across in dict.fromkeys(min(covering, most) for most in (threads, self.machine.gpu.warp, *narrow)):
                yield from ((rows, Blocking(across, threads // across, width)) for rows in heights)

    @cached_method
    def _families(self, box: TaskExtent, threads: int) -> list[Family]:
        form, gpu, found = self.form, self.machine.gpu, []
        has_rows = form.down or self.stage.scatters or self.dealt
        for count in [threads] if threads else block_sizes(gpu, (gpu.warp, 128, 256)):
            for rows, blocking in self._plain_blockings(box, count):
                if has_rows or blocking.down == 1 or blocking.across >= box.columns // blocking.width:
                    found.append(family_of(leaf_of(self.stage, Tiling(form.across, 1, form.down, rows), blocking)))
        # A staged family is left out if half of its tile would cover the task.
        # So is the narrowest tile of a group of warps, unless it covers the task: it only fetches the rows more often.
        staged = (family for family in self.staged.families if threads in (0, family.threads))
        staged = (x for x in staged if x.span > 16 or box.columns <= 16 or not x.leaves[0].blocking.reads_shared)
        return found + [x for x in staged if x.height < 2 * max(box.rows, 16) and x.span < 2 * max(box.columns, 16)]

    def families(self, assigned: Assignment) -> list[Family]:
        return self._families(self.box(assigned), assigned.threads)

    def fitting(self, family: Family, assigned: Assignment) -> list[Leaf]:
        room = self.machine.gpu.shared_bytes - assigned.scratch_bytes
        return [leaf for leaf in family.leaves if leaf.shared_bytes <= room]

    @cached_method
    def leaves(self, assigned: Assignment) -> int:
        return sum(len(self.fitting(family, assigned)) for family in self.families(assigned))

    def _moved(self, use: Use) -> int:
        """The bytes that the last cache gives for one cell."""
        return use.size if use.dense else max(use.size, self.machine.sector_bytes)

    def _folds(self, blocking: Blocking) -> int:
        """How often a row of threads folds its partial sums in half."""
        return blocking.across.bit_length() - 1 if self.shares_sums else 0

    def _takes_ballots(self, blocking: Blocking) -> bool:
        return takes_ballots(self.stage, Tiling(self.form.across), blocking, self.machine.gpu)

    def _plain_work(self, family: Family, turns: int) -> tuple[float, float, float]:
        machine, (rows, vectors, blocking, *_) = self.machine, family.leaves[0]
        warp, width = machine.gpu.warp, blocking.width
        if self.stage.scatters:
            rows, turns = 1, _ceiling(turns, rows)
        beside = min(blocking.across, warp)
        operations = machine.index_operations + 2.0 * rows * self._folds(blocking)
        lines = fetched = 0.0
        for use in self._uses:
            by_column = use.by_column and (use.by_term or not self.shares_sums)
            count = (rows if use.by_row else 1) * (vectors if by_column else 1) * (turns if use.by_term else 1)
            cells = width if by_column else 1
            operations += count * cells * use.operations
            if use.size:
                accesses = cells if use.stride != 1 else 1
                step = min(inf if use.stride is None else abs(use.stride) * use.size, machine.shared_rate)
                touched = max(beside * cells * step, machine.sector_bytes) * (warp // beside if use.by_row else 1)
                operations += count * accesses
                lines += count * max(accesses, touched / machine.shared_rate)
                readers = (blocking.down if use.by_row else 1) * (blocking.across if by_column else 1)
                # The rest of a sector that the columns skip is used only by this tile's other rows, or by later terms.
                near = 2 * use.size if use.by_term else machine.sector_bytes / family.height
                fetched += count * cells * readers * max(self._moved(use), 0 if use.stride in (0, 1) else near)
        warps = _ceiling(family.threads, warp)
        return operations * warps * warp / machine.lanes, lines * warps, fetched / machine.cache_rate

    @cached_property
    def _operands(self) -> list[Operand]:
        """The rows' operand, and then the columns'."""
        stage, machine, found = self.stage, self.machine, []
        for side in gpu_legality.sides(stage, Tiling(self.form.across, 1, self.form.down)) or ():
            uses = [self._uses[number] for number in reachable(stage.body, [side])]
            loads = [use for use in uses if use.by_term and use.size]
            is_whole = all(use.aligned for use in loads) and is_copy(stage, side)
            fetches = sum(use.size / gpu_legality.CHUNK if use.aligned else 1 for use in loads)
            operations = fetches * machine.fetch_operations + (
                0 if is_whole else sum(x.operations for x in uses if x.by_term)
            )
            passing = 0 if is_whole and has_async_copies(machine.gpu) else sum(use.size for use in loads)
            found.append(Operand(operations, sum(map(self._moved, loads)), passing))
        return found

    def _epilogue(self, uses: Iterable[Use]) -> tuple[float, float]:
        """A unit's cycles for a cell of a product's result: of its operations, and of its bytes."""
        machine, uses = self.machine, [use for use in uses if not use.by_term and use.by_row and use.by_column]
        apart = sum(use.size if use.stride == 1 else machine.sector_bytes for use in uses if use.size)
        operations = sum(use.operations + bool(use.size) for use in uses)
        return operations / machine.lanes, apart / machine.store_rate

    @cached_property
    def _own_epilogue(self) -> tuple[float, float]:
        return self._epilogue(self._uses)

    @cached_method
    def riding(self, form: Form, held: tuple[bool, ...]) -> float:
        """A unit's cycles for a cell, in the epilogue of a product of this form. The `held` loads are free."""
        stage = self.stage
        free = {stage.body.index(load) for load, is_held in zip(stage.loads, held, strict=True) if is_held}
        uses = enumerate(uses_of(stage, form, self._storage, self.layout))
        return sum(self._epilogue(use for number, use in uses if number not in free))

    def _staged_work(self, family: Family) -> StagedWork:
        machine, (rows, vectors, blocking, *_) = self.machine, family.leaves[0]
        unit, cells, (row, column) = blocking.unit, family.height * family.span, self._operands
        size, warps = self._staged_size(blocking), _ceiling(family.threads, machine.gpu.warp)
        copies, staged_bytes = family.height * row.operations + family.span * column.operations, size
        if unit and unit.reads_shared:
            products = len(unit.pairs) * cells / machine.group_rate
            lines = len(unit.pairs) * blocking.down * rows * (unit.rows + family.span) * 2 / machine.shared_rate
            if unit.pieces > 1:
                # A cell comes through the first cache, and then its pieces are stored.
                staged_bytes = size + 2 * unit.pieces
                copies += (family.height + family.span) * SPLIT_OPERATIONS
        elif unit:
            products = cells * size / (2 * machine.matrix_rate)
            lines = warps * (rows * unit.rows + vectors * unit.columns) * size / machine.shared_rate
        else:
            reads = warps * (_ceiling(rows * size, gpu_legality.CHUNK) + vectors)
            # A warp's read takes one line or two.
            products, lines = (cells * size / 4 + reads * machine.gpu.warp) / machine.lanes, 1.5 * reads
        return StagedWork(
            products,
            copies / machine.lanes,
            lines + (family.height + family.span) * staged_bytes / machine.shared_rate,
            (family.height * row.bytes + family.span * column.bytes) / machine.cache_rate,
            *(cells * cycles for cycles in self._own_epilogue),
        )

    def _staged_size(self, blocking: Blocking) -> int:
        unit = blocking.unit
        return unit.types[0].size if unit else max((self.stage.reduce or self.stage).dtype.size, 4)

    def _work_of(self, family: Family) -> StagedWork:
        if (key := family.leaves[0][:3]) not in self._staged_works:
            self._staged_works[key] = self._staged_work(family)
        return self._staged_works[key]

    def _plain_busy(self, family: Family, turns: int, near: bool) -> tuple[float, float]:
        """A unit's cycles for one tile, and those of its arithmetic alone."""
        if (key := (family.leaves[0][:3], turns)) not in self._works:
            self._works[key] = self._plain_work(family, turns)
        arithmetic, lines, fetched = self._works[key]
        return self.machine.overlapped(arithmetic, lines, 0 if near else fetched), arithmetic

    def _shares(self, family: Family, assigned: Assignment) -> tuple[int, int, int]:
        """The blocks of the busiest unit, the tiles of a block, and the turns of a tile's loop."""
        box = self.box(assigned)
        steps = _ceiling(box.columns, family.span)
        down = family.leaves[0].rows if self.stage.scatters else _ceiling(box.rows, family.height)
        tiles = box.others * down * (1 if self.shares_sums else steps)
        blocks, tiles = (box.tasks, tiles) if assigned.threads else (tiles, 1)
        return _ceiling(blocks, self.machine.units), tiles, box.terms * (steps if self.shares_sums else 1)

    def floor_of(self, family: Family, assigned: Assignment) -> float:
        """The cycles if a block waited only for its first load, and no depth left terms over."""
        machine, (blocks, tiles, turns) = self.machine, self._shares(family, assigned)
        if (blocking := family.leaves[0].blocking).depth:
            work = self._work_of(family)
            busy = work.busy(turns, assigned.near, blocking, machine)
            alone = turns * work.for_a_term_alone(blocking, machine)
        else:
            busy, alone = self._plain_busy(family, turns, assigned.near)[0], 0
        return tiles * machine.overlapped(blocks * busy, self._load_cycles(assigned) + alone)

    def _load_cycles(self, assigned: Assignment) -> int:
        return self.machine.barrier_cycles if assigned.near else self.machine.load_cycles

    def floor(self, assigned: Assignment) -> float:
        return min(self.floor_of(family, assigned) for family in self.families(assigned))

    @cached_property
    def arithmetic(self) -> float:
        """One unit's cycles for the operations that every term or cell has to itself. No blocking takes fewer."""
        box, machine = self.box(Assignment()), self.machine
        points = box.rows * box.columns * box.others * box.terms
        if not self.stage.reduce:
            return points * sum(u.operations for u in self._uses if u.by_row and u.by_column) / machine.lanes
        blockings = (family.leaves[0].blocking for family in self.staged.families)
        units = {blocking.instruction: blocking.unit for blocking in blockings}.values()
        # In products of 16 bits.
        costs = [len(unit.pairs) if unit.pieces > 1 else unit.types[0].size / 2 for unit in units if unit]
        return points / max([machine.lanes, *(max(machine.matrix_rate, machine.group_rate) / cost for cost in costs)])

    def _plain_waiting(self, leaf: Leaf, turns: int, load: int) -> float:
        machine, blocking = self.machine, leaf.blocking
        if not self.stage.scatters:
            # The device's compiler unrolls a short body further.
            is_short = sum(use.operations for use in self._uses if use.by_term) <= _SHORT_BODY
            together = machine.turns_in_flight if is_short else UNROLL
            return load * (1 + turns // together) + machine.barrier_cycles * self._folds(blocking)
        # Every row of threads looks at each term, and a warp waits for the cells of those that fall to its rows.
        own = min(max(machine.gpu.warp / blocking.across, 1) / blocking.down, 1) / leaf.rows
        starting = self.stage.shape[0] / (blocking.down * leaf.rows) * machine.issue_cycles
        together = machine.gpu.warp * machine.turns_in_flight if self._takes_ballots(blocking) else UNROLL
        return load + turns * load * (1 / together + 2 * own) + starting

    def cycles(self, family: Family, leaf: Leaf, assigned: Assignment) -> float:
        machine, blocking, (blocks, tiles, turns) = self.machine, leaf.blocking, self._shares(family, assigned)
        load = self._load_cycles(assigned)
        if blocking.depth:
            work, turns = self._work_of(family), _ceiling(turns, blocking.depth) * blocking.depth
            busy = work.busy(turns, assigned.near, blocking, machine)
            waiting = work.alone(turns, load, any(passing_of(self.passing, blocking)), blocking, machine)
            if blocking.instruction and blocking.depth * self._staged_size(blocking) < machine.shared_rate <= turns:
                busy, waiting = busy * machine.short_line_cost, waiting * machine.short_line_cost
        else:
            busy, arithmetic = self._plain_busy(family, turns, assigned.near)
            waiting = self._plain_waiting(leaf, turns, load) + arithmetic * machine.slowness(family.threads)
        together = machine.blocks_on_a_unit(family.threads, leaf.registers, assigned.scratch_bytes + leaf.shared_bytes)
        return tiles * machine.overlapped(blocks * busy, _ceiling(blocks, together) * waiting)

    @cached_method
    def part(self, assigned: Assignment, strategy: Strategy) -> TaskCost:
        """The nest's cost with its cheapest blocking."""

        def solve(family: Family, ceiling: float) -> Found[Leaf]:
            tally.scored += len(leaves := self.fitting(family, assigned))
            return min(((self.cycles(family, leaf, assigned), leaf) for leaf in leaves), key=lambda found: found[0])

        families = [family for family in self.families(assigned) if self.fitting(family, assigned)]
        tally = Tally(refuted=len(self.families(assigned)) - len(families))
        found = strategy.cheapest([(self.floor_of(family, assigned), family) for family in families], solve, tally)
        assert found is not None
        return TaskCost(*found, tally)
