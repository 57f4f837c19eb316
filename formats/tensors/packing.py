"""Fills an object's block of weights with their first values."""

from collections.abc import Callable, Sequence

from ocannlc.formats.ir.data import Stored
from ocannlc.formats.ir.objects import Placement
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.tensors.memory import allocate
from ocannlc.formats.tensors.narrowing import initial_cells
from ocannlc.formats.tensors.weights import rows_at_a_time, store, stored_rows


def packed_weights(
    weights: Sequence[Weight], placements: Sequence[Placement], size: int, tick: Callable[[], None] = lambda: None
) -> memoryview:
    """A weight that its file holds in its own type is copied a few rows at a time, so that it is never held twice."""
    block, converted = allocate(size, "the program's weights"), []
    places = {weight.tensor: place for weight, place in zip(weights, placements, strict=True)}
    scales = {weight.scale for weight in weights}
    for weight, place in zip(weights, placements, strict=True):
        is_converted = weight.given_as or weight.scale or weight.tensor in scales
        if is_converted or not (isinstance(weight.data, Stored) and weight.shape):
            converted.append(weight)
            continue
        for first, rows in stored_rows(weight, rows_at_a_time(weight, place.layout)):
            store(weight, place, block, rows, first)
        tick()
    for weight, cells in initial_cells(converted):
        store(weight, places[weight.tensor], block, cells)
        tick()
    return block
