"""Adds the guards of Winograd's convolutions to an entry whose kernels have been chosen.

They come after the search, so they change neither its choices nor the keys of a lock file. A guard's nest joins the
kernel that computes what it checks, if it can share that kernel's grid. Otherwise the kernel is cut in two there.
"""

from collections.abc import Sequence
from dataclasses import replace

from ocannlc.formats.codec.records import Namer, Ref
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.axes import RESULT, AxisName
from ocannlc.formats.ir.layout import Layout, row_major
from ocannlc.formats.ir.program import TensorType
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled, Storage, Tiling, followed_axes
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.schedule.dataflow import Flow, copy_of, renamed
from ocannlc.passes.schedule.memory.arena import plan_memory
from ocannlc.passes.schedule.rewrites.inlining import Inliner
from ocannlc.passes.schedule.rewrites.splitting import reading_split
from ocannlc.passes.schedule.rewrites.winograd.guards import GuardStage, GuardWriter
from ocannlc.passes.schedule.rewrites.winograd.transforms import Convolution, Tensor

_TASKS_PER_THREAD = 4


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
    for nest in (nest for kernel in kernels for nest in kernel.nests):
        if nest.storage.over and not shared.isdisjoint(pair := (nest.stage.name, nest.storage.over)):
            shared.update(pair)

    def stored(nest: Nest, kernel: Kernel) -> Nest:
        if nest.storage.space != "scratch" or nest.stage.name not in shared:
            return nest
        return replace(nest, storage=replace(nest.storage, space="constant" if kernel.setup else "arena"))

    return tuple(replace(kernel, nests=tuple(stored(nest, kernel) for nest in kernel.nests)) for kernel in kernels)


class _Placer:
    def __init__(self, program: Scheduled, entry: Entry) -> None:
        self.program, self.kernels = program, list(entry.kernels)
        self.updates = {update.weight: update.tensor for update in entry.updates}
        self.weights = {w.tensor: (w, layout) for w, layout in zip(program.weights, program.layouts, strict=True)}
        names = [*(port.tensor for port in entry.inputs), *(nest.stage.name for _, nest in entry.nests())]
        self.namer = Namer([*self.weights, *names, *(kernel.name for kernel in entry.kernels)])

    def _find(self, name: Ref) -> tuple[int, int]:
        """The number of a stage's kernel, and its place there."""
        places = ((k, n, nest) for k, kernel in enumerate(self.kernels) for n, nest in enumerate(kernel.nests))
        return next((k, n) for k, n, nest in places if nest.stage.name == name)

    def _kernel_of(self, name: str, nest: Nest) -> Kernel:
        """A new kernel, with tasks along an axis that is outside the nest's register tile."""
        shape, threads, tiled = nest.stage.shape, self.program.threads, nest.tiling.across + nest.tiling.down
        free = [number for number, size in enumerate(shape) if size > 1 and RESULT.axis(number) not in tiled]
        if not free:
            return Kernel(str(self.namer(name)), (), (replace(nest, bound=()),))
        axis = max(free, key=lambda number: min(shape[number], threads))
        most = max(shape[axis] // (_TASKS_PER_THREAD * threads), 1)
        size = max(size for size in range(1, most + 1) if shape[axis] % size == 0)
        return Kernel(str(self.namer(name)), ((shape[axis], size),), (replace(nest, bound=(axis,)),))

    def _insert(self, after: Tensor, additions: Sequence[GuardStage], last: Storage | None = None) -> None:
        """`last` is the storage of the last one. The others are scratch, until another kernel needs them."""
        number, place = self._find(after.name)
        kernel = self.kernels[number]
        parts = [replace(kernel, nests=kernel.nests[: place + 1])]
        grid: list[AxisName] = [after.axes[axis] for axis in kernel.nests[place].bound]
        for added in additions:
            names, storage = added.tensor.axes, Storage("scratch", row_major(len(added.stage.shape)))
            bound = tuple(names.index(name) for name in grid if name in names)
            nest = Nest(added.stage, bound, added.tiling, last if last and added is additions[-1] else storage)
            extents = [added.stage.shape[axis] for axis in bound]
            # A sum that may have to be redone in full is worth a kernel of its own, to have threads.
            is_serial = len(parts) > 1 and not grid and added.tiling.conditional
            if extents == [extent for extent, _ in parts[-1].grid] and _shares_grid(nest, parts[-1]) and not is_serial:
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
        stored = {nest.stage.name: nest.stage for nest in (*earlier, *self.kernels[number].nests[:place])}
        inliner = Inliner(stage)
        while missing := [name for name in inliner.loads if name in convolution.stages and name not in stored]:
            inliner.take(convolution.stages[missing[0]])
        stage = inliner.finished()
        read = dict.fromkeys(load.tensor for load in stage.loads)
        shapes = {x: (convolution.types[x].shape, stored[x].shape) for x in read if x in convolution.stages}
        stale = [name for name in read if name in self.updates and self._find(self.updates[name])[0] <= number]
        return renamed(reading_split(stage, shapes), {name: self._old_value(name) for name in stale})

    def guard(self, convolution: Convolution) -> None:
        assert isinstance(self.program.target, Cpu)
        writer = GuardWriter(convolution, self.namer, self.program.target)
        self._insert(convolution.points, tops := writer.after_points())
        additions = [replace(x, stage=self._reading_stored(x.stage, convolution)) for x in writer.after_tiles(tops)]
        number, place = self._find(convolution.tiles.name)
        nests = list(self.kernels[number].nests)
        nests[place] = replace(nests[place], stage=replace(nests[place].stage, name=writer.unchecked.name))
        self.kernels[number] = replace(self.kernels[number], nests=tuple(nests))
        self._insert(writer.unchecked, additions, replace(nests[place].storage, over=writer.unchecked.name))


def with_guards(entry: Entry, flow: Flow, program: Scheduled) -> Entry:
    if not flow.convolutions:
        return entry
    placer = _Placer(program, entry)
    for convolution in flow.convolutions:
        placer.guard(convolution)
    return plan_memory(replace(entry, kernels=_with_scratch_shared(placer.kernels)))
