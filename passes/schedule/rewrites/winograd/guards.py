"""Adds the nests that find the tiles where Winograd's convolution is not accurate, and that sum those directly.

A tile's rounding error follows the largest of its points, and all of its cells share that error. They share a NaN or
an infinity too. So a tile is redone unless its points are finite, and not far above its smallest cell:

    top[tile]        = max over points and channels of abs(points * their weights in a cell)
    peaks[tile, c]   = max over channels of abs(tiles)
    uneven[tile]     = not top[tile] <= limit * (min over c of peaks[tile, c])
    window[tile, w]  = the signal under the tile                       only where uneven
    tiles[tile, c]   = dot(window[tile, c + k], kernel[k])             only where uneven, in place

The entry's kernels have been chosen by now. A guard's nest joins the kernel that computes what it checks, if it can
share that kernel's grid. Otherwise the kernel is cut in two there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import hypot, inf, prod, sqrt

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Dot, Load, Reduce, Stage
from ocannlc.formats.ir.body import BodyBuilder, Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Axis, axes
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.indexing.symbolic import is_free, is_plural, typical
from ocannlc.formats.ir.program import TensorType
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled, Storage, Tiling, followed_axes
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.common.stages import renamed
from ocannlc.passes.schedule.dataflow import Flow, copy_of
from ocannlc.passes.schedule.memory.arena import plan_memory
from ocannlc.passes.schedule.rewrites.inlining import Inliner
from ocannlc.passes.schedule.rewrites.winograd.cuts import Cut
from ocannlc.passes.schedule.rewrites.winograd.matrices import matrices
from ocannlc.passes.schedule.rewrites.winograd.transforms import At, Convolution, Extents, Tensor

# How much more uneven than white noise a tile may be, by its number of points. Larger transforms lose more digits.
_FEW_POINTS, _SMALL_LIMIT, _LARGE_LIMIT = 6**2, 8.0, 5.0
# A cell whose window is mostly padding is small for a harmless reason, so it counts as this much larger.
_BORDER_ALLOWANCE = 3.0
# Gathering points below this cannot overflow.
_LARGEST_POINT = 1e34
# A direct sum of more terms is taken in f64, where `lower` would have cut it into chunks.
_LONGEST_F32_SUM = 8192
_SPARE_REGISTERS = 7
_ROWS = 4
# So many accumulators hide the latency of a multiply-add.
_FEWEST_ROWS = 8
_TASKS_PER_THREAD = 4


@frozen
class _GuardStage:
    """A stage with its register tile. `tensor` says which of the convolution's axes the stage's axes stand for."""

    tensor: Tensor
    stage: Stage
    tiling: Tiling
    over: Ref | None = None


def _weights(cut: Cut) -> list[float]:
    """How far gathering magnifies each point. With white noise, the largest weighted point is the size of a cell."""
    signal, kernel, gathering = matrices(cut.cells, cut.taps, scale_taps=not cut.by_taps)
    gains = [float(max(map(abs, column))) for column in zip(*gathering, strict=True)]
    sizes = (gain * hypot(*first) * hypot(*second) for gain, first, second in zip(gains, signal, kernel, strict=True))
    scale = sqrt(cut.taps) / max(sizes)
    return [gain * scale for gain in gains]


def _even_rows(extent: int, most: int) -> int:
    """A tile that divides the rows needs no code for an edge."""
    return next((rows for rows in range(most, _FEWEST_ROWS - 1, -1) if extent % rows == 0), min(extent, most))


class _StageBuilder:
    """Builds one stage in terms of the convolution's axes, of which `at` gives the values."""

    def __init__(self, name: Ref, cells: Extents, terms: Extents) -> None:
        self.name, self.cells, self.terms, self.body = name, cells, terms, BodyBuilder()
        self.at: At = {}
        self._own: dict[AxisName, AxisName] = {}
        for kind, extents in ((RESULT, cells), (REDUCED, terms)):
            self.at.update(zip(extents, axes(kind, tuple(extents.values())), strict=True))
            self._own.update((name, kind.axis(number)) for number, name in enumerate(extents))

    def load(self, tensor: Tensor, at: At | None = None, dtype: DType = DType.F32) -> int:
        place = self.at | (at or {})
        return self.body.add(Load(dtype, tensor.name, tuple(place.get(name, ZERO) for name in tensor.axes)))

    def looked_up(self, table: Sequence[float], name: AxisName) -> int:
        """The table's entry at an axis's value."""
        value = self.body.const(DType.F32, table[-1])
        for end in range(len(table) - 1, 0, -1):
            if table[end - 1] != table[end]:
                value = self.body.guarded([(self.at[name], end)], self.body.const(DType.F32, table[end - 1]), value)
        return value

    def finished(
        self, result: int, across: Sequence[AxisName], down: Sequence[AxisName], tiling: Tiling
    ) -> _GuardStage:
        stage = Stage(self.name, tuple(self.cells.values()), self.body.finish(result))
        lanes, rows = (tuple(self._own[name] for name in names) for names in (across, down))
        return _GuardStage(Tensor(self.name, tuple(self.cells)), stage, replace(tiling, across=lanes, down=rows))


class _GuardWriter:
    def __init__(self, convolution: Convolution, namer: Namer, cpu: Cpu) -> None:
        self.convolution, self.namer, self.cpu = convolution, namer, cpu
        self.found, self.cuts = convolution.found, convolution.cuts
        plain = self.found.plain
        self.lanes = plain.result[-1]
        self.tiled = [cut for cut in self.cuts if is_plural(cut.result_tiles)]
        # The axes that count tiles, the channels among them; and those within a tile.
        self.tile_axes = self._extents(plain.result) | {cut.cell: cut.result_tiles for cut in self.tiled}
        self.cell_axes = {cut.point: cut.cells for cut in self.cuts}
        # The last transform gives its name to the stage that repairs it.
        self.unchecked = replace(convolution.tiles, name=self._name("unchecked"))
        # In a kernel's gradient the operands play equal parts, so an outlier may lie in either one's channels.
        of_signal = [name for name in plain.result if name not in plain.kernel]
        self.is_gradient = any(cut.by_taps for cut in self.cuts)
        self.channel_sets = [plain.own, of_signal] if self.is_gradient and of_signal else [plain.own]

    def _name(self, suffix: str) -> Ref:
        return self.namer(f"{self.convolution.name}_{suffix}")

    def _extents(self, names: Sequence[AxisName]) -> dict[AxisName, int]:
        return {name: self.found.extents[name] for name in names}

    def _tiles_without(self, channels: Sequence[AxisName]) -> dict[AxisName, int]:
        return {name: extent for name, extent in self.tile_axes.items() if name not in channels}

    def _largest(self, new: _StageBuilder, value: int, down: Sequence[AxisName]) -> _GuardStage:
        largest = new.body.add(Reduce(DType.F32, "max", new.body.apply("abs", value), tuple(new.terms.values())))
        return new.finished(largest, [self.lanes], [name for name in down if name != self.lanes], Tiling(rows=_ROWS))

    def top(self, channels: Sequence[AxisName]) -> _GuardStage:
        tiles, points = self._tiles_without(channels), {cut.point: cut.points for cut in self.cuts}
        new = _StageBuilder(self._name("top"), tiles, points | self._extents(channels))
        weights = (new.looked_up(_weights(cut), cut.point) for cut in self.cuts)
        weight = reduce(partial(new.body.apply, "mul"), weights)
        return self._largest(new, new.body.apply("mul", new.load(self.convolution.points), weight), [*tiles][-1:])

    def _peaks(self, channels: Sequence[AxisName]) -> _GuardStage:
        """The last axis of tiles stays last, to run along the lanes of the next stage."""
        tiles = list(self._tiles_without(channels).items())
        cells = dict([*tiles[:-1], *self.cell_axes.items(), *tiles[-1:]])
        new = _StageBuilder(self._name("peaks"), cells, self._extents(channels))
        return self._largest(new, new.load(self.unchecked), [self.cuts[-1].point])

    def _centred(self, cut: Cut, at: At) -> list[Guard]:
        """Whether the middle of a cell's window lies in the signal, and not in its padding."""
        signal = self.found.signal.at({cut.cell: at[cut.cell], cut.tap: ZERO + cut.taps // 2})
        pairs = zip(self.found.signal.index, signal.index, self.convolution.types[signal.tensor].shape, strict=True)
        return [(moved, size) for index, moved, size in pairs if index.names() == {cut.cell, cut.tap}]

    def _uneven(self, channels: Sequence[AxisName], top: Tensor, peaks: Tensor) -> _GuardStage:
        # An outlier that is in every window of a tile shows only against cells beyond it, along any one axis.
        tiles, terms, before = self._tiles_without(channels), dict(self.cell_axes), dict.fromkeys(self.cuts, 0)
        for cut in self.tiled[-1:]:
            last_cells = 1 if is_free(cut.count) else self.found.extents[cut.cell] - (cut.count - 1) * cut.cells
            before[cut] = max(cut.taps + 1 - last_cells, 0)
            terms[cut.point] = before[cut] + max(cut.taps + 1, cut.cells)
        new = _StageBuilder(self._name("uneven"), tiles, terms)
        body, number = new.body, partial(new.body.const, DType.F32)
        cell = {c.cell: new.at.get(c.cell, ZERO) * c.cells + new.at[c.point] - before[c] for c in self.cuts}
        tile = {c.cell: cell[c.cell] // c.cells for c in self.cuts}
        size = new.load(peaks, tile | {c.point: cell[c.cell] % c.cells for c in self.cuts})
        for cut in (cut for cut in self.cuts if not cut.by_taps):
            size = body.guarded(self._centred(cut, cell), size, body.apply("mul", size, number(_BORDER_ALLOWANCE)))
        size = body.guarded([(index, self.found.extents[name]) for name, index in cell.items()], size, number(inf))
        least = body.add(Reduce(DType.F32, "min", size, tuple(terms.values())))
        limit = _SMALL_LIMIT if prod(cut.points for cut in self.cuts) <= _FEW_POINTS else _LARGE_LIMIT
        allowed = body.apply("mul", least, number(limit))
        is_even = body.apply("le", new.load(top), body.apply("min", allowed, number(_LARGEST_POINT)))
        return new.finished(body.apply("not", is_even), [*tiles][-1:], (), Tiling())

    def _window(self, uneven: Tensor) -> _GuardStage:
        """A copy of the signal in which, for each term, the values for all of a tile's cells lie side by side.

        The cells then run along the lanes of the direct sum, which can read the kernel as it lies, unpacked.
        """
        (*outer, channel), (first, *others) = self.found.plain.signal, self.cuts
        cells = self._extents(outer) | {cut.cell: cut.count for cut in self.cuts} | self._extents([channel])
        cells |= {cut.tap: cut.taps for cut in others} | {first.tap: first.points} | {c.point: c.cells for c in others}
        new = _StageBuilder(self._name("window"), cells, {})
        value, zero = new.body.add(self._signal(new.at)), new.body.const(DType.F32, 0)
        result = new.body.apply("where", new.load(uneven, dtype=DType.BOOL), value, zero)
        # It scatters its lanes. Transposing them would save little, and take four times as long to compile.
        return new.finished(result, [channel], (), Tiling(conditional=True))

    def _signal(self, at: At) -> Load:
        cells = {cut.cell: at.get(cut.cell, ZERO) * cut.cells + at.get(cut.point, ZERO) for cut in self.cuts}
        return self.found.signal.at(at | cells)

    def _direct(self, name: Ref, before: Tensor, uneven: Tensor, lanes: AxisName, window: Tensor | None) -> _GuardStage:
        """The tiles as they were `before`, but for the uneven ones. `lanes` are channels that share their verdict."""
        found, first, tiles = self.found, self.cuts[0], self.convolution.tiles
        # The kernel is not packed, so the terms follow its memory.
        in_kernel = (atom.name for index in found.kernel.index for atom in index.atoms() if isinstance(atom, Axis))
        terms = self._extents([name for name in (*in_kernel, *found.plain.reduced) if name.is_reduced])
        extents = self.tile_axes | self.cell_axes
        new = _StageBuilder(name, {axis: extents[axis] for axis in tiles.axes}, terms)
        body, at = new.body, new.at
        if window:
            signal = new.load(window, {first.tap: at[first.point] + at[first.tap]})
        else:
            signal = body.add(self._signal(at))
        dtype = DType.F32 if prod(terms.values()) <= _LONGEST_F32_SUM else DType.F64
        factors = body.cast(signal, dtype), body.cast(body.add(found.kernel.at(at)), dtype)
        total = body.cast(body.add(Dot(dtype, factors, tuple(terms.values()))), DType.F32)
        result = body.apply("where", new.load(uneven, dtype=DType.BOOL), total, new.load(before))
        across, down = ([*self.cell_axes], [lanes]) if window else ([lanes], [*self.cell_axes])
        rows = _even_rows(prod(extents[axis] for axis in down), self.cpu.registers - _SPARE_REGISTERS)
        tiling = Tiling(rows=rows, rolled=True, conditional=True)
        return replace(new.finished(result, across, down, tiling), over=before.name)

    def after_tiles(self, tops: Sequence[_GuardStage]) -> Iterator[_GuardStage]:
        flags, window = [], None
        for channels, top in zip(self.channel_sets, tops, strict=True):
            yield (peaks := self._peaks(channels))
            yield (uneven := self._uneven(channels, top.tensor, peaks.tensor))
            flags.append(uneven.tensor)
        if not self.is_gradient:
            yield (copy := self._window(flags[0]))
            window = copy.tensor
        before = self.unchecked
        for channels, flag in zip(self.channel_sets, flags, strict=True):
            name = self.convolution.tiles.name if flag is flags[-1] else self._name("repaired")
            yield (direct := self._direct(name, before, flag, channels[-1], window))
            before = direct.tensor


def _shares_grid(nest: Nest, kernel: Kernel) -> bool:
    """Whether it reads only its own task's tile of what the kernel computes."""
    bounds = {other.stage.name: other.bound for other in kernel.nests}
    loads = (load for load in nest.stage.loads if load.tensor in bounds)
    return all(followed_axes(load, bounds[load.tensor]) == nest.bound for load in loads)


def _with_scratch_shared(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """Scratch that another kernel now reads moves to the arena, or among the constants."""
    shared = set[Ref]()
    for kernel in kernels:
        own = {nest.stage.name for nest in kernel.nests}
        shared.update(load.tensor for nest in kernel.nests for load in nest.stage.loads if load.tensor not in own)
    nests = [nest for kernel in kernels for nest in kernel.nests]
    # Stages that take each other's place share their space, whichever of them needs the arena.
    for nest in (*nests, *reversed(nests)):
        if nest.storage.over and not shared.isdisjoint(pair := (nest.stage.name, nest.storage.over)):
            shared.update(pair)

    def stored(nest: Nest, kernel: Kernel) -> Nest:
        if nest.storage.space != "scratch" or nest.stage.name not in shared:
            return nest
        return replace(nest, storage=replace(nest.storage, space="constant" if kernel.setup else "arena"))

    return tuple(replace(kernel, nests=tuple(stored(nest, kernel) for nest in kernel.nests)) for kernel in kernels)


class _Placer:
    def __init__(self, program: Scheduled, entry: Entry, flow: Flow) -> None:
        self.program, self.kernels, self.flow = program, list(entry.kernels), flow
        self.updates = {update.weight: update.tensor for update in entry.updates}
        self.weights = {w.tensor: (w, layout) for w, layout in zip(program.weights, program.layouts, strict=True)}
        names = [*(port.tensor for port in entry.inputs), *(nest.stage.name for _, nest in entry.nests())]
        self.namer = Namer([*self.weights, *names, *(kernel.name for kernel in entry.kernels)])

    def _find(self, name: Ref) -> tuple[int, int]:
        """The number of a stage's kernel, and its place there."""
        places = ((k, n, nest) for k, kernel in enumerate(self.kernels) for n, nest in enumerate(kernel.nests))
        return next((k, n) for k, n, nest in places if nest.stage.name == name)

    def _grid_of(self, tensor: Tensor) -> list[AxisName]:
        """The convolution's axes along which a stage's kernel is cut into tasks."""
        number, place = self._find(tensor.name)
        return [tensor.axes[axis] for axis in self.kernels[number].nests[place].bound]

    def _kernel_of(self, name: str, nest: Nest) -> Kernel:
        """A new kernel, with tasks along an axis that is outside the nest's register tile."""
        shape, threads, tiled = nest.stage.shape, self.program.threads, nest.tiling.across + nest.tiling.down
        free = [number for number, size in enumerate(shape) if is_plural(size) and RESULT.axis(number) not in tiled]
        if not free:
            return Kernel(str(self.namer(name)), (), (replace(nest, bound=()),))
        axis = max(free, key=lambda number: min(typical(shape[number]), threads))
        most = max(typical(shape[axis]) // (_TASKS_PER_THREAD * threads), 1)
        size = max(size for size in range(1, most + 1) if is_free(shape[axis]) or shape[axis] % size == 0)
        return Kernel(str(self.namer(name)), ((shape[axis], size),), (replace(nest, bound=(axis,)),))

    def _insert(self, after: Tensor, additions: Sequence[_GuardStage]) -> None:
        """They are scratch, until another kernel needs them, or they take the place of the tiles that they repair."""
        number, place = self._find(after.name)
        kernel = self.kernels[number]
        parts = [replace(kernel, nests=kernel.nests[: place + 1])]
        grid = self._grid_of(after)
        for added in additions:
            names, storage = added.tensor.axes, Storage("scratch", row_major(len(added.stage.shape)))
            bound = tuple(names.index(name) for name in grid if name in names)
            storage = replace(kernel.nests[place].storage, over=added.over) if added.over else storage
            nest = Nest(added.stage, bound, added.tiling, storage)
            extents = [added.stage.shape[axis] for axis in bound]
            # A sum that may have to be redone in full is worth a kernel of its own, to have threads and whole vectors.
            cuts_lanes = any(RESULT.axis(axis) in added.tiling.across for axis in bound)
            is_slow = added.tiling.conditional and len(parts) > 1 and (not grid or cuts_lanes)
            if extents == [extent for extent, _ in parts[-1].grid] and _shares_grid(nest, parts[-1]) and not is_slow:
                parts[-1] = replace(parts[-1], nests=(*parts[-1].nests, nest))
            else:
                parts.append(self._kernel_of(kernel.name, nest))
                grid = [names[axis] for axis in parts[-1].nests[0].bound]
        rest = kernel.nests[place + 1 :]
        if len(parts) == 1:
            parts = [replace(kernel, nests=parts[0].nests + rest)]
        elif rest:
            parts.append(Kernel(str(self.namer(kernel.name)), kernel.grid, rest))
        self.kernels[number : number + 1] = [replace(part, setup=kernel.setup) for part in parts]

    def _old_value(self, name: Ref) -> Ref:
        """A copy of a weight, made just before its update."""
        weight, layout = self.weights[name]
        layout = Layout(layout.axes)
        copy = copy_of(name, TensorType(weight.dtype, weight.shape), self.namer(f"{name}_old"))
        inner = [axis for axis in layout.order if weight.shape[axis] > 1]
        tiling = Tiling(tuple(map(RESULT.axis, inner[1:] or inner)))
        number, _ = self._find(self.updates[name])
        nest = Nest(copy, (), tiling, Storage("arena", layout))
        self.kernels.insert(number, self._kernel_of(self.kernels[number].name, nest))
        return copy.name

    def _reading_stored(self, stage: Stage, convolution: Convolution) -> Stage:
        """The stage, reading only what memory holds once the convolution's tiles have been gathered."""
        number, place = self._find(convolution.tiles.name)
        earlier = [nest for kernel in self.kernels[:number] for nest in kernel.nests]
        stored = {nest.stage.name for nest in (*earlier, *self.kernels[number].nests[:place])}
        stored.update(old for old, new in self.flow.renamings if new in stored)
        inliner = Inliner(stage)
        while missing := [name for name in inliner.loads if name in convolution.stages and name not in stored]:
            inliner.take(convolution.stages[missing[0]])
        stage = inliner.finished()
        for reindexed in self.flow.reindexings:
            stage = reindexed(stage)
        read = dict.fromkeys(stage.tensors)
        stale = [name for name in read if name in self.updates and self._find(self.updates[name])[0] <= number]
        return renamed(stage, {name: self._old_value(name) for name in stale})

    def guard(self, convolution: Convolution) -> None:
        assert isinstance(self.program.target, Cpu)
        writer = _GuardWriter(convolution, self.namer, self.program.target)
        tops = [writer.top(channels) for channels in writer.channel_sets]
        additions = [replace(x, stage=self._reading_stored(x.stage, convolution)) for x in writer.after_tiles(tops)]
        if all(name in top.tensor.axes for top in tops for name in self._grid_of(convolution.tiles)):
            # Each task gathers whole tiles, so it can read their points again while those are in its cache.
            additions = tops + additions
        else:
            self._insert(convolution.points, tops)
        number, place = self._find(convolution.tiles.name)
        nests = list(self.kernels[number].nests)
        nests[place] = replace(nests[place], stage=replace(nests[place].stage, name=writer.unchecked.name))
        self.kernels[number] = replace(self.kernels[number], nests=tuple(nests))
        self._insert(writer.unchecked, additions)


def with_guards(entry: Entry, flow: Flow, program: Scheduled) -> Entry:
    if not flow.convolutions:
        return entry
    placer = _Placer(program, entry, flow)
    for convolution in flow.convolutions:
        placer.guard(convolution)
    return plan_memory(replace(entry, kernels=_with_scratch_shared(placer.kernels)))
