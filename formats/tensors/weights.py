"""A weight's values as an array, and their arrangement in a layout."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ocannlc.formats.errors import InputError
from ocannlc.formats.files import reading
from ocannlc.formats.ir.data import STREAM_BITS, STREAM_ROUNDS, STREAM_STEP, Drawn, Filled, Inline, Stored
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.objects import Kept, Placement
from ocannlc.formats.ir.program import Shape, Weight
from ocannlc.formats.targets.host import require_memory

Array = NDArray[Any]

_BLOCK = 1 << 16
_SLAB_BYTES = 1 << 19


def fractions(key: int, counters: Array) -> Array:
    """These cells of a random stream, each in [0, 1)."""
    bits = np.atleast_1d(counters).astype(np.uint64) * np.uint64(STREAM_STEP) + np.uint64(key % (1 << 64))
    for shift, multiplier in STREAM_ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    return np.reshape((bits >> np.uint64(64 - STREAM_BITS)) * 2.0**-STREAM_BITS, np.shape(counters))


def _draw(drawn: Drawn, cells: Array) -> None:
    for start in range(0, len(cells), _BLOCK):
        counters = np.arange(start, min(start + _BLOCK, len(cells)))
        if drawn.distribution == "uniform":
            standard = 2 * fractions(drawn.key, counters) - 1
        else:
            radius = np.sqrt(-2 * np.log1p(-fractions(drawn.key, 2 * counters)))
            standard = radius * np.cos(2 * np.pi * fractions(drawn.key, 2 * counters + 1))
        cells[start : start + _BLOCK] = drawn.centre + drawn.scale * standard


def stored_rows(weight: Weight, count: int) -> Iterator[tuple[int, Array]]:
    """Reads a weight's file so many rows at a time, into one buffer. It gives the first one's number with them."""
    data = weight.data
    assert isinstance(data, Stored)
    what, (rows, *row) = f"the weight {weight.name or weight.tensor}", weight.values_shape or (1,)
    buffer, hashed = np.empty((min(count, rows), *row), (weight.given_as or weight.dtype).numpy), xxhash.xxh3_128()
    try:
        with reading(data.path) as file:
            file.seek(max(data.offset, 0))
            for first in range(0, rows or 1, count or 1):
                cells = buffer[: rows - first]
                filled = file.readinto(raw := cells.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
                hashed.update(raw[:filled])
                yield first, cells
    except InputError as error:
        raise InputError(f"{what} is not where `frontend` left it; run that again ({error})") from None
    if hashed.hexdigest() != data.digest:
        raise InputError(f"{what} has changed in {data.path} since `frontend` read it; run that again")


def values_of(weight: Weight) -> Array:
    """The weight's initial values, in the type that they are given in."""
    what, dtype = f"the weight {weight.name or weight.tensor}", weight.given_as or weight.dtype
    require_memory(prod(weight.values_shape) * dtype.size, what)
    cells = np.empty(prod(weight.values_shape), dtype.numpy)
    match weight.data:
        case Inline(stored):
            cells[:] = np.frombuffer(stored, cells.dtype)
        case Filled(value):
            cells[:] = dtype.convert(value)
        case Drawn():
            _draw(weight.data, cells)
        case Stored():
            ((_, cells),) = stored_rows(weight, max(weight.values_shape, default=1))
        case None:
            raise InputError(f"{what} has no values")
    return cells.reshape(weight.values_shape)


def _panels(layout: Layout, shape: Shape, physical: Array) -> tuple[Array, int]:
    """A view as (outer, down, panel, width), and the number of columns that are not padding."""
    outer, down = (prod(shape[axis] for axis in group) for group in (layout.order, layout.down))
    columns = prod(shape[axis] for axis in layout.across)
    return physical.reshape(outer, -(-columns // layout.width), down, layout.width).swapaxes(1, 2), columns


def _within_margins(layout: Layout, shape: Shape, physical: Array) -> Array:
    inner: list[Any] = [slice(before := layout.margin(axis)[0], before + shape[axis]) for axis in layout.order]
    return physical.reshape(layout.physical_shape(shape))[(*inner, ...)]


def cells_at(weight: Weight | Kept, place: Placement, block: memoryview) -> Array:
    """A view of the cells as they lie in memory."""
    return np.frombuffer(block, weight.dtype.numpy, place.layout.cells(weight.shape), place.offset)


def rows_at_a_time(weight: Weight, layout: Layout) -> int:
    """How many rows `store` can take on their own, so that they stay in the cache on their way."""
    if layout.width and not any(group[:1] == (0,) for group in (layout.order, layout.down, layout.across)):
        return weight.shape[0]
    unit = layout.width if 0 in layout.across else 1
    return unit * max(_SLAB_BYTES // max(unit * prod(weight.shape[1:]) * weight.dtype.size, 1), 1)


def store(weight: Weight, place: Placement, block: memoryview, values: Array, first: int = 0) -> None:
    """Write values in the logical layout to their place among an object's weights. They start at the row `first`."""
    layout, physical = place.layout, cells_at(weight, place, block)
    ordered = values.transpose(layout.axes)
    if not layout.width:
        rows: list[Any] = [slice(None) if axis else slice(first, first + len(values)) for axis in layout.axes]
        physical.reshape([weight.shape[axis] for axis in layout.axes])[(*rows, ...)] = ordered
        return
    groups = layout.order, layout.down, layout.across
    outer, down, columns = (prod(values.shape[axis] for axis in group) for group in groups)
    starts = [first * prod(weight.shape[axis] for axis in group[1:]) if 0 in group else 0 for group in groups]
    panels = _panels(layout, weight.shape, physical)[0][starts[0] :, starts[1] :, starts[2] // layout.width :]
    panels, matrix = panels[:outer, :down], ordered.reshape(outer, down, columns)
    whole, rest = divmod(columns, layout.width)
    panels[:, :, :whole] = matrix[:, :, : columns - rest].reshape(panels[:, :, :whole].shape)
    if rest:
        panels[:, :, whole, :rest] = matrix[:, :, columns - rest :]


def fetch(weight: Weight | Kept, place: Placement, block: memoryview) -> Array:
    """A copy of a weight or a stage in the logical layout."""
    layout, physical = place.layout, cells_at(weight, place, block)
    if layout.width:
        panels, columns = _panels(layout, weight.shape, physical)
        physical = panels.reshape(*panels.shape[:2], panels.shape[2] * layout.width)[:, :, :columns]
    else:
        physical = _within_margins(layout, weight.shape, physical)
    ordered = physical.reshape([weight.shape[axis] for axis in layout.axes])
    return ordered.transpose([layout.axes.index(axis) for axis in range(ordered.ndim)]).copy()
