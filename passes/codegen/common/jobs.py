"""A job is a nest as the generator sees it. It has no names of tensors in it, so equal nests compile once."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd
from typing import Any

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.calls import symbols_for, symbols_in
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.indexing.symbolic import Count, Symbol, formula, is_free
from ocannlc.formats.ir.objects import Placement
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref, rename_refs
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled, Tiling

Ragged = tuple[bool, ...]
"""For each axis of a kernel's grid, whether a task has the short last tile."""


@frozen
class Slot:
    """A tensor that a nest is given. Scratch holds one tile, and `tiled` are its dimensions on the grid."""

    dtype: DType
    shape: Shape
    stored_shape: Shape
    layout: Layout
    tiled: tuple[int, ...] = ()

    @property
    def cells(self) -> Count:
        return self.layout.cells(self.stored_shape)


@frozen
class Job:
    stage: Stage
    tiling: Tiling
    # The operands, and then the result.
    slots: tuple[tuple[Ref, Slot], ...]
    grid: tuple[tuple[Count, int], ...]
    bound: tuple[int, ...]
    ragged: Ragged
    # Whether the result overwrites an operand.
    in_place: bool
    # Whether it is a scatter onto the very cells that it overwrites, so that it leaves the others alone.
    sparse: bool
    # The free sizes that it is given; and for each axis of the grid, what a task's start is a multiple of.
    symbols: tuple[Symbol, ...]
    granules: tuple[int, ...]

    @property
    def result(self) -> Slot:
        return self.slots[-1][1]

    @property
    def accumulates(self) -> bool:
        return any(axis >= len(self.stage.shape) for axis in self.bound)

    def task_extents(self) -> dict[AxisName, int]:
        """The stage's axes, each with the extent that one task covers."""
        extents = self.stage.extents
        for number, (bound, (extent, tile)) in enumerate(zip(self.bound, self.grid, strict=True)):
            if is_free(extent):
                extents[self.stage.axis(bound)] = formula(Symbol(task_length(number), 1, tile, tile))
            else:
                extents[self.stage.axis(bound)] = extent % tile if self.ragged[number] else tile
        return extents


def task_length(axis: int) -> str:
    """The name of the free size that a task covers along a free axis of the grid."""
    return f"%length{axis}"


def granules_of(kernel: Kernel) -> tuple[int, ...]:
    """Along a free axis, a task may be shorter than the tile, as long as it keeps vectors and register tiles whole."""
    found = []
    for number, (extent, tile) in enumerate(kernel.grid):
        axes = [(nest, nest.bound[number]) for nest in kernel.nests if is_free(extent)]
        in_vectors = any(RESULT.axis(n) in x.tiling.across or n in x.storage.layout.across for x, n in axes)
        rows = max((x.tiling.rows for x, n in axes if RESULT.axis(n) in x.tiling.down), default=1)
        found.append(gcd(tile, rows) if is_free(extent) and not in_vectors else tile)
    return tuple(found)


def task_shapes(kernel: Kernel) -> Iterator[Ragged]:
    """The kinds of task that a kernel has. Each has code of its own."""
    return product(
        *((False, True) if not is_free(extent) and extent % tile else (False,) for extent, tile in kernel.grid)
    )


class EntryTensors:
    """Every tensor that an entry's nests read or write."""

    def __init__(self, program: Scheduled, placements: Sequence[Placement], entry: Entry) -> None:
        self.has_free_sizes = bool(symbols_for(entry))
        # The weight that each update overwrites.
        self.updated = {update.tensor: update.weight for update in entry.updates}
        self.slots = {p.tensor: Slot(p.dtype, p.shape, p.shape, row_major(len(p.shape))) for p in entry.inputs}
        # The name of a space, and an offset in bytes or, for a port, its number.
        self.places: dict[Ref, tuple[Any, int]] = {}
        for weight, place in zip(program.weights, placements, strict=True):
            self.slots[weight.tensor] = Slot(weight.dtype, weight.shape, weight.shape, place.layout)
            self.places[weight.tensor] = "weight", place.offset
        for kernel, nest in entry.nests():
            stage, storage = nest.stage, nest.storage
            tiled = kernel.in_one_turn(nest)[1].bound if storage.space == "scratch" else ()
            self.slots[stage.name] = Slot(stage.dtype, stage.shape, kernel.stored_shape(nest), storage.layout, tiled)
            self.places[stage.name] = storage.space, storage.offset
        self.places.update((port.tensor, ("port", n)) for n, port in enumerate(entry.inputs + entry.outputs))
        self.places.update((name, self.places[output]) for name, output in entry.output_homes().items())
        self.places.update((update, self.places[weight]) for update, weight in self.updated.items())

    def job(self, kernel: Kernel, nest: Nest, ragged: Ragged) -> tuple[Job, list[Ref]]:
        """The job, and the tensors to pass for its slots."""
        ends = (needed.first, needed.end) if (needed := nest.tiling.needed) else ()
        tensors = [*dict.fromkeys([*(load.tensor for load in nest.stage.loads), *ends]), nest.stage.name]
        names = {tensor: Ref(f"t{number}") for number, tensor in enumerate(tensors)}
        overwritten = self.updated.get(nest.stage.name)
        slots = tuple((names[tensor], self.slots[tensor]) for tensor in tensors)
        job = Job(
            rename_refs(nest.stage, names.__getitem__),
            rename_refs(nest.tiling, names.__getitem__),
            slots,
            kernel.grid,
            nest.bound,
            ragged,
            in_place=overwritten is not None or nest.storage.over is not None,
            sparse=overwritten is not None and nest.stage.scatter_base == overwritten,
            symbols=tuple(symbols_in((nest.stage, slots))) if self.has_free_sizes else (),
            granules=granules_of(kernel),
        )
        return job, tensors
