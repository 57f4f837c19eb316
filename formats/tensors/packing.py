"""Fills an object's block of weights with their first values."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ocannlc.formats.ir.data import Stored
from ocannlc.formats.ir.objects import Placement
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.targets.host import usable_cores
from ocannlc.formats.tensors.memory import allocate
from ocannlc.formats.tensors.narrowing import cells_for
from ocannlc.formats.tensors.weights import rows_at_a_time, store, stored_rows, values_of

# Each thread may hold a whole weight that it is converting.
_MOST_THREADS = 4
_BYTES_PER_THREAD = 8 << 20


def packed_weights(
    weights: Sequence[Weight], placements: Sequence[Placement], size: int, tick: Callable[[], None] = lambda: None
) -> memoryview:
    """A weight that its file holds in its own type is copied a few rows at a time, so that it is never held twice."""
    block = allocate(size, "the program's weights")
    by_tensor = {weight.tensor: weight for weight in weights}
    places = dict(zip(by_tensor, placements, strict=True))

    def pack(weight: Weight) -> None:
        place = places[weight.tensor]
        if isinstance(weight.data, Stored) and weight.shape and not (weight.given_as or weight.scale):
            for first, rows in stored_rows(weight, rows_at_a_time(weight, place.layout)):
                store(weight, place, block, rows, first)
        else:
            for holder, cells in cells_for(weight, values_of(weight), by_tensor):
                store(holder, places[holder.tensor], block, cells)

    # A scale is packed with its weight.
    scales = {weight.scale for weight in weights}
    threads = min(usable_cores(), _MOST_THREADS, size // _BYTES_PER_THREAD)
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        for _ in (pool.map if threads > 1 else map)(pack, (w for w in weights if w.tensor not in scales)):
            tick()
    return block
