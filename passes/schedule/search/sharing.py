"""Legality of fusion: nests can share a grid while each task reads only what it has itself computed."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.legality import MAX_TASKS
from ocannlc.formats.ir.program import Shape
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.branch_and_bound import Refuted
from ocannlc.passes.schedule.search.nests import FormedNest


@frozen
class Effects:
    """What is seen from outside a subgraph. `targets` gives each update's weight."""

    kept: frozenset[Ref]
    results: frozenset[Ref]
    checks: frozenset[Ref]
    targets: Mapping[Ref, Ref]


def _bound(
    nest: FormedNest[Any], members: dict[Ref, tuple[FormedNest[Any], Bound]], extents: Shape, effects: Effects
) -> Bound | str:
    wanted: dict[tuple[int | None, ...], str] = {}
    for tensor, follows in zip(nest.reads, nest.cost.follows, strict=True):
        if tensor in members:
            wanted[tuple([follows[axis] for axis in members[tensor][1]])] = f"reads {tensor} outside its task's tile"
    if (weight := effects.targets.get(nest.name)) is not None:
        if not effects.checks.isdisjoint(members):
            return "updates a weight, which must wait for a check to pass"
        for reader, theirs in members.values():
            for tensor, follows in zip(reader.reads, reader.cost.follows, strict=True):
                if tensor == weight:
                    dimensions = tuple(follows.index(axis) if axis in follows else None for axis in theirs)
                    wanted[dimensions] = f"overwrites cells of {weight} that {reader.name} reads in another task"
    shape, bound = nest.stage.shape, list[int]()
    if not wanted:
        for extent in extents:
            bound += [n for n, size in enumerate(shape) if size == extent and n not in bound][:1]
        return tuple(bound) if len(bound) == len(extents) else "has no axes that match the grid"
    for axes, problem in wanted.items():
        found = [axis for axis in axes if axis is not None]
        if (
            len(set(found)) < len(axes)
            or tuple([shape[axis] for axis in found]) != extents
            or (bound and found != bound)
        ):
            return problem
        bound = found
    return tuple(bound)


def shared_axes(nests: Sequence[FormedNest[Any]], axes: Bound, effects: Effects) -> tuple[list[Bound], str | None]:
    """The axes of each nest that follow these of the first, as far as there are any; and why the next has none."""
    extents, members = tuple([nests[0].stage.shape[axis] for axis in axes]), {nests[0].name: (nests[0], axes)}
    bounds = [axes]
    for nest in nests[1:]:
        if isinstance(bound := _bound(nest, members, extents, effects), str):
            return bounds, f"{nest.name} {bound}"
        members[nest.name] = nest, bound
        bounds.append(bound)
    return bounds, None


def uneven_cut(nest: FormedNest[Any], bound: Bound, sizes: Shape) -> int | None:
    """An axis along which tasks of these sizes would cut through the nest's vectors or panels."""
    granules = nest.cost.granules
    for axis, size in zip(bound, sizes, strict=True):
        if not granules[axis] or size % granules[axis]:
            return axis
    return None


def _cut_refusal(nest: FormedNest[Any], bound: Bound, sizes: Shape) -> str | None:
    if (axis := uneven_cut(nest, bound, sizes)) is None:
        return None
    if granule := nest.cost.granules[axis]:
        return f"{nest.name} needs tasks that are a multiple of {granule} along i{axis}, to keep its vectors whole"
    return f"{nest.name} cannot be cut along i{axis}"


def bounds_under(nests: Sequence[FormedNest[Any]], grid: Sequence[tuple[int, int]], effects: Effects) -> list[Bound]:
    """Of every nest, or else `Refuted`."""
    first, shape = nests[0].name, nests[0].stage.shape
    axes, sizes = tuple(axis for axis, _ in grid), tuple(size for _, size in grid)
    for axis, size in grid:
        if axis >= len(shape) or not 1 <= size < shape[axis]:
            raise Refuted(f"{first} has the shape {list(shape)}, so tasks cannot be {size} long on an axis i{axis}")
    if prod(-(-shape[axis] // size) for axis, size in grid) > MAX_TASKS:
        raise Refuted(f"a kernel has at most {MAX_TASKS} tasks")
    bounds, reason = shared_axes(nests, axes, effects)
    for nest, bound in zip(nests, bounds, strict=False):
        reason = reason or _cut_refusal(nest, bound, sizes)
    if reason:
        raise Refuted(reason)
    return bounds
