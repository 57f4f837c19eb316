"""What a stage computes and touches, seen along the runs of one form. Nothing here knows an operator."""

from math import prod
from typing import NamedTuple

from ocannlc.formats.ir.affine import Apply, Load, Reducing, Stage, Step, reachable
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.verifiers.gpu_legality import CHUNK
from ocannlc.formats.results.choices import Form
from ocannlc.passes.schedule.model import operations
from ocannlc.passes.schedule.search.accesses import Storage, address_of, written_address

# A GPU has the rest of these functions' work in hardware.
_MOST_OPERATIONS = 40


class Use(NamedTuple):
    """A step, by what it repeats for. One that touches memory has the bytes of a cell as its `size`."""

    operations: float
    by_row: bool
    by_column: bool
    by_term: bool
    size: int = 0
    # Cells from one column's to the next, or None if that varies.
    stride: int | None = 0
    # Whether a block reads whole lines even so, because the next row or term is the next cell.
    dense: bool = True
    # Whether those neighbours come in whole aligned vectors.
    aligned: bool = False


def _operations(step: Step) -> float:
    if isinstance(step, Apply) and step.function == "cast" and step.dtype.widened is step.dtype:
        return 0.5
    return min(operations(step), _MOST_OPERATIONS) * (2 if step.dtype.size == 8 else 1)


def _is_aligned(address: Index, name: AxisName, extent: int, cells: int) -> bool:
    start = address.substitute({name: ZERO})
    return all(count % cells == 0 for count in (extent, start.offset, *(scale for _, scale in start.terms)))


def uses_of(stage: Stage, form: Form, storage: Storage, layout: Layout) -> list[Use]:
    """A use for each step, and then one for the write."""
    extents = stage.extents
    reduced = [name for name in extents if name.is_reduced]
    # The innermost axis of each run, if it has one.
    column, row, term = ([name for name in run if extents[name] > 1][-1:] for run in (form.across, form.down, reduced))

    def touching(use: Use, address: Index, size: int) -> Use:
        looked_up = (stage.varies[name.number] for name in address.names() if name.is_lookup)
        stride = address.stride(column[0]) if column and not any(column[0] in each for each in looked_up) else None
        along = [name for name in column + row + term if address.stride(name) == 1]
        dense = bool(along) or not (use.by_row or use.by_column)
        aligned = any(_is_aligned(address, name, extents[name], CHUNK // size) for name in along)
        return use._replace(size=size, stride=stride if use.by_column else 0, dense=dense, aligned=aligned)

    found = []
    for step, varies in zip(stage.body, stage.varies, strict=True):
        by = not varies.isdisjoint(form.down), not varies.isdisjoint(form.across), not varies.isdisjoint(reduced)
        use = Use(_operations(step), *((True, True, True) if isinstance(step, Reducing) else by))
        if isinstance(step, Load):
            guards = sum(not x.is_within(size) for x, size in zip(step.index, storage[step.tensor][1], strict=True))
            use = touching(use._replace(operations=2 * guards), address_of(step, storage), step.dtype.size)
        found.append(use)
    write = Use(0, True, any(name.is_result for name in form.across), stage.scatters)
    return [*found, touching(write, written_address(stage, layout), stage.dtype.size)]


def is_copy(stage: Stage, operand: int) -> bool:
    """Whether an operand is only a load, perhaps guarded or widened, so that it needs no registers on its way."""
    steps = (step for number in reachable(stage.body, [operand]) if isinstance(step := stage.body[number], Apply))
    return all(x.function in ("where", "and") or (x.function == "cast" and not x.dtype.is_narrow) for x in steps)


def fetched_bytes(stage: Stage, storage: Storage) -> list[int]:
    """For each load: no more than the loops that move it have turns, nor than its tensor holds."""
    extents = stage.extents
    return [
        min(prod(extents[name] for name in varies), prod(storage[step.tensor][1])) * step.dtype.size
        for step, varies in zip(stage.body, stage.varies, strict=True)
        if isinstance(step, Load)
    ]
