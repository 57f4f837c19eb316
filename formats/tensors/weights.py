"""A weight's values as an array, and their arrangement in a layout."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ocannlc.formats.errors import InputError
from ocannlc.formats.files import reading
from ocannlc.formats.ir.data import STREAM_BITS, STREAM_ROUNDS, STREAM_STEP, Drawn, Filled, Inline, Stored, digest
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.objects import Kept, Placement
from ocannlc.formats.ir.program import Shape, Weight
from ocannlc.formats.targets.host import require_memory

Array = NDArray[Any]

_BLOCK = 1 << 16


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
        case Stored(path, offset, expected):
            try:
                with reading(path) as file:
                    file.seek(max(offset, 0))
                    file.readinto(raw := cells.view(np.uint8).data)  # type: ignore[attr-defined]
            except InputError as error:
                raise InputError(f"{what} is not where `frontend` left it; run that again ({error})") from None
            if digest(raw) != expected:
                raise InputError(f"{what} has changed in {path} since `frontend` read it; run that again")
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


def store(weight: Weight, place: Placement, block: memoryview, values: Array) -> None:
    """Write values in the logical layout to their place among an object's weights."""
    layout, physical = place.layout, cells_at(weight, place, block)
    ordered = values.transpose(layout.axes)
    if not layout.width:
        physical.reshape(ordered.shape)[...] = ordered
        return
    panels, columns = _panels(layout, weight.shape, physical)
    matrix = ordered.reshape(*panels.shape[:2], columns)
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
