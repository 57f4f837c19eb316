"""A program of any stage after `shapes`, run on the reference evaluator."""

import threading
from collections.abc import Sequence
from typing import Any

from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.calls import specialised
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.ir.scheduled import Scheduled, without_schedule
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.tensors.narrowing import initial_cells
from ocannlc.formats.tensors.weights import Array, fetch
from ocannlc.runtime.program import Program
from ocannlc.runtime.reference import evaluate


class ReferenceProgram(Program):
    """For an object, it runs the shaped IR that the object holds, on the object's weights as they are now."""

    def __init__(self, unit: Unit[Any]) -> None:
        source: Shaped | Affine | Scheduled | Object = unit.program
        if isinstance(source, Object):
            places = zip(source.source.weights, source.placements, strict=True)
            self._values = {weight.tensor: fetch(weight, place, unit.weights) for weight, place in places}
            source = source.source
        else:
            self._values = {weight.tensor: cells for weight, cells in initial_cells(source.weights)}
        source = without_schedule(source) if isinstance(source, Scheduled) else source
        super().__init__(source.weights, source.entries)
        self._blocks = source.entries[len(self.entries) :] if isinstance(source, Affine) else ()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets its own table of weights. It can share the arrays, which are replaced but never changed."""
        with self._lock:
            return {**vars(self), "_values": dict(self._values), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def read_weight(self, weight: Weight) -> Array:
        return self._values[weight.tensor].copy()

    def write_weights(self, values: Sequence[tuple[Weight, Array]]) -> None:
        with self._lock:
            self._values.update((weight.tensor, array.copy()) for weight, array in values)

    @in_standard_mode
    def run(self, variant: int, inputs: Sequence[Array]) -> dict[str, Array]:
        with self._lock:
            sizes = self.fit([variant], [array.shape for array in inputs])[1] if self.has_free_sizes else {}
            entry, blocks = specialised((self.entries[variant], self._blocks), sizes)
            return evaluate(entry, self._values, inputs, blocks)
