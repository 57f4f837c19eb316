"""A nest as the generator sees it: with no names in it, so that equal nests compile once."""

from collections.abc import Mapping
from dataclasses import replace

from ocannlc.formats.codec.records import Ref, rename_refs
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.layout import Layout, row_major
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled, Tiling


@frozen
class Slot:
    """A tensor that a nest is given. Scratch holds one tile, and `tiled` are its dimensions on the grid."""

    shape: Shape
    stored_shape: Shape
    layout: Layout
    tiled: tuple[int, ...] = ()


@frozen
class Job:
    """The last slot is the result. `ragged` says, for each grid axis, whether this is its short last tile."""

    stage: Stage
    tiling: Tiling
    slots: tuple[tuple[Ref, Slot], ...]
    grid: tuple[tuple[int, int], ...]
    bound: tuple[int, ...]
    ragged: tuple[bool, ...]
    # Whether the result overwrites an operand.
    in_place: bool
    # Whether it is a scatter onto the very cells that it overwrites, so that it leaves the others alone.
    sparse: bool


def slot_of(kernel: Kernel, nest: Nest) -> Slot:
    tiled = nest.bound if nest.storage.space == "scratch" else ()
    return Slot(nest.stage.shape, kernel.stored_shape(nest), nest.storage.layout, tiled)


def slots_of(program: Scheduled, entry: Entry) -> dict[Ref, Slot]:
    """Of every tensor that the entry's nests may read or write."""
    slots = {w.tensor: Slot(w.shape, w.shape, x) for w, x in zip(program.weights, program.layouts, strict=True)}
    slots.update((port.tensor, Slot(port.shape, port.shape, row_major(len(port.shape)))) for port in entry.inputs)
    return slots | {nest.stage.name: slot_of(kernel, nest) for kernel, nest in entry.nests()}


def job_of(
    kernel: Kernel, nest: Nest, slots: Mapping[Ref, Slot], ragged: tuple[bool, ...], overwritten: Ref | None
) -> tuple[Job, list[Ref]]:
    """The job, and the tensors to pass for its slots."""
    tensors = [*dict.fromkeys(load.tensor for load in nest.stage.loads), nest.stage.name]
    names = {tensor: Ref(f"t{number}") for number, tensor in enumerate(tensors)}
    tiling = replace(nest.tiling, prefetch=nest.tiling.prefetch and names[nest.tiling.prefetch])
    job = Job(
        rename_refs(nest.stage, names.__getitem__),
        tiling,
        tuple((names[tensor], slots[tensor]) for tensor in tensors),
        kernel.grid,
        nest.bound,
        ragged,
        overwritten is not None or nest.storage.over is not None,
        overwritten is not None and nest.stage.scatter_base == overwritten,
    )
    return job, tensors
