"""What the search knows of a nest and of a kernel, on any target.

Fusion is legal while nests can share a grid, so that each task reads only what it has itself computed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any, Generic, TypeVar

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Tiling, followed_axes
from ocannlc.formats.ir.verifiers.legality import MAX_TASKS
from ocannlc.formats.results.choices import Form, KernelChoice, NestChoice
from ocannlc.passes.schedule.dataflow import Band
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.branch_and_bound import Refuted

Cost = TypeVar("Cost")
Grids = tuple[Shape, ...]
"""The sizes of a task along some axes, for each of several grids."""


class FormedNest(Generic[Cost]):
    """A nest whose form and layouts are decided. `reads` has the tensor of each load.

    `cost` is the target's own `NestCost`. Every target's has the nest's `layout`, `follows` and `granules`.
    """

    def __init__(self, stage: Stage, form: Form, cost: Cost, panelled: Ref | None = None) -> None:
        self.stage, self.form, self.cost = stage, form, cost
        self.name, self.reads = stage.name, stage.tensors
        # The operand that is read in panels as wide as a tile.
        self.panelled = panelled

    def is_constant(self, constants: Collection[Ref]) -> bool:
        """Whether it gives the same in every call, if these tensors do."""
        return not self.stage.symbols and all(tensor in constants for tensor in self.reads)


AnyNest = FormedNest[Any]


@frozen
class KernelPlan:
    """A kernel with everything decided. `floor` is its arithmetic alone, spread evenly over the threads."""

    choice: KernelChoice
    nests: tuple[AnyNest, ...]
    bounds: tuple[Bound, ...]
    scratch: frozenset[Ref]
    tasks: int
    cycles: float
    floor: float
    # Whether it holds a whole band, whose nests then take the turns that they were written for.
    takes_turns: bool = False


def tiling_of(chosen: NestChoice, prefetch: Ref | None = None) -> Tiling:
    form, loops = chosen.form, (chosen.rows_outside, chosen.unroll, chosen.rolled, prefetch)
    return Tiling(form.across, chosen.vectors, form.down, chosen.rows, *loops)


@frozen
class Effects:
    """What is seen from outside some stages: `kept` must be stored, and `targets` gives each update's weight."""

    kept: frozenset[Ref]
    results: frozenset[Ref]
    checks: frozenset[Ref]
    targets: Mapping[Ref, Ref]
    bands: Mapping[Ref, Band]


def _accumulating(nest: AnyNest, band: Band, members: dict[Ref, tuple[AnyNest, Bound]]) -> Bound | None:
    """The axes of a product that a band cuts along its terms, if those follow the grid's last axis."""
    loads = (load for load in nest.stage.loads if load.tensor in members)
    bound, *others = {followed_axes(load, members[load.tensor][1], nest.stage) for load in loads} or [None]
    return bound if bound and not others and bound[-1] == band.axis and len(set(bound)) == len(bound) else None


def _bound(nest: AnyNest, members: dict[Ref, tuple[AnyNest, Bound]], extents: Shape, effects: Effects) -> Bound | str:
    """The axes along which a nest can follow the grid of these members of a kernel, or why it has none."""
    wanted: dict[tuple[int | None, ...], str] = {}
    band = effects.bands.get(nest.name)
    if band and band.axis >= len(nest.stage.shape) and (with_terms := _accumulating(nest, band, members)):
        return with_terms
    for tensor, follows in zip(nest.reads, nest.cost.follows, strict=True):
        if tensor in members:
            if max(members[tensor][1], default=-1) >= len(follows):
                return f"reads {tensor} before all its terms are added"
            wanted[tuple([follows[axis] for axis in members[tensor][1]])] = f"reads {tensor} outside its task's tile"
    if (weight := effects.targets.get(nest.name)) is not None:
        if not effects.checks.isdisjoint(members):
            return "updates a weight, which must wait for a check to pass"
        for reader, theirs in members.values():
            for tensor, follows in zip(reader.reads, reader.cost.follows, strict=True):
                if tensor == weight:
                    dimensions = tuple(follows.index(axis) if axis in follows else None for axis in theirs)
                    wanted[dimensions] = f"overwrites cells of {weight} that {reader.name} reads in another task"
    shape = nest.stage.shape
    bound: list[int] = []
    if not wanted:
        preferred = [*([band.axis] if band and band.axis < len(shape) else []), *range(len(shape))]
        preferred = [n for n in preferred if not (band and band.turn == RESULT.axis(n))]
        for extent in extents:
            bound += [n for n in preferred if shape[n] == extent and n not in bound][:1]
        return tuple(bound) if len(bound) == len(extents) else "has no axes that match the grid"
    for axes, problem in wanted.items():
        found = [axis for axis in axes if axis is not None]
        fits = len(set(found)) == len(axes) and tuple([shape[axis] for axis in found]) == extents
        if not fits or (bound and found != bound):
            return problem
        bound = found
    return tuple(bound)


def shared_axes(nests: Sequence[AnyNest], axes: Bound, effects: Effects) -> tuple[list[Bound], str | None]:
    """The axes of each nest that follow these of the first, as far as there are any; and why the next has none."""
    extents, members = tuple([nests[0].stage.shape[axis] for axis in axes]), {nests[0].name: (nests[0], axes)}
    bounds = [axes]
    for nest in nests[1:]:
        if isinstance(bound := _bound(nest, members, extents, effects), str):
            return bounds, f"{nest.name} {bound}"
        members[nest.name] = nest, bound
        bounds.append(bound)
    return bounds, None


def uneven_cut(nest: AnyNest, bound: Bound, sizes: Shape) -> int | None:
    """An axis along which tasks of these sizes would cut through the nest's vectors or panels."""
    granules = nest.cost.granules
    for axis, size in zip(bound, sizes, strict=True):
        if axis < len(granules) and (not granules[axis] or size % granules[axis]):
            return axis
    return None


def count_tasks(shape: Shape, grid: Iterable[tuple[int, int]]) -> int:
    return prod([-(-shape[axis] // size) for axis, size in grid])


def grids_by_axes(shape: Shape, cuts: Iterable[Mapping[int, int]]) -> dict[Bound, Grids]:
    """For each choice of axes, the sizes of a task along them. A cut of no axes gives one task."""
    found: dict[Bound, list[Shape]] = {}
    for cut in cuts:
        if count_tasks(shape, cut.items()) <= MAX_TASKS:
            found.setdefault(tuple(cut), []).append(tuple(cut.values()))
    return {axes: tuple(grids) for axes, grids in found.items()}


def bounds_under(nests: Sequence[AnyNest], grid: Sequence[tuple[int, int]], effects: Effects) -> list[Bound]:
    """The axes of every nest that follow this grid, or else `Refuted`."""
    first, shape = nests[0].name, tuple(map(typical, nests[0].stage.shape))
    axes, sizes = tuple(axis for axis, _ in grid), tuple(size for _, size in grid)
    for axis, size in grid:
        if axis >= len(shape) or not 1 <= size < shape[axis]:
            raise Refuted(f"{first} has the shape {list(shape)}, so tasks cannot be {size} long on an axis i{axis}")
    if count_tasks(shape, grid) > MAX_TASKS:
        raise Refuted(f"a kernel has at most {MAX_TASKS} tasks")
    bounds, reason = shared_axes(nests, axes, effects)
    if reason:
        raise Refuted(reason)
    for nest, bound in zip(nests, bounds, strict=True):
        if (uneven := uneven_cut(nest, bound, sizes)) is None:
            continue
        if granule := nest.cost.granules[uneven]:
            need = f"needs tasks that are a multiple of {granule} along i{uneven}, to keep its vectors whole"
            raise Refuted(f"{nest.name} {need}")
        raise Refuted(f"{nest.name} cannot be cut along i{uneven}")
    return bounds
