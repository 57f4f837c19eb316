"""What a loaded object offers on every back end."""

import io
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.files import PathLike, writing
from ocannlc.formats.ir.objects import Kept, Object
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.tensors.weights import Array, fetch, store
from ocannlc.runtime.gpu.driver import Device
from ocannlc.runtime.program import Program


@in_standard_mode
def _unpickled(kind: Callable[..., Program], saved: bytes, *options: object) -> Program:
    return kind(read_unit(io.BytesIO(saved), "the pickled program"), *options)


class CompiledProgram(Program):
    """Calls from several threads take turns. Results are new arrays, which later calls leave alone.

    A copy, like a pickle, loads the object anew with the weights and state of that moment, and shares nothing.
    """

    # None on the CPU back end.
    device: Device | None = None

    def __init__(self, unit: Unit[Object], threads: int, options: tuple[object, ...]) -> None:
        """`threads` are the host's that a call uses. `options` follow the unit when a copy is loaded."""
        program = unit.program
        super().__init__(program.source.weights, program.source.entries)
        self._unit, self.threads, self._options = unit, threads, options
        self.places = dict(zip((w.tensor for w in self.declared_weights), program.placements, strict=True))
        self._lock = threading.Lock()
        # The variants whose setup kernels have run since a weight was last assigned.
        self._prepared: set[int] = set()

    @abstractmethod
    def on_host(self, read: Sequence[Weight], written: Sequence[Weight] = ()) -> AbstractContextManager[object]:
        """In the block no call runs, and these weights may be read or written where they lie in `unit.weights`."""

    @property
    def unit(self) -> Unit[Object]:
        """The object, with its weights as they are now."""
        with self.on_host(self.declared_weights):
            return self._unit

    def read_weight(self, weight: Weight) -> Array:
        with self.on_host([weight]):
            return fetch(weight, self.places[weight.tensor], self._unit.weights)

    def write_weights(self, values: Sequence[tuple[Weight, Array]]) -> None:
        with self.on_host([], [weight for weight, _ in values]):
            for weight, array in values:
                store(weight, self.places[weight.tensor], self._unit.weights, array)
            self._prepared.clear()

    def save(self, path: PathLike) -> None:
        with self.on_host(self.declared_weights), writing(path) as file:
            binary.write(self._unit, file)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.on_host(self.declared_weights), io.BytesIO() as file:
            binary.write(self._unit, file)
            return _unpickled, (type(self), file.getvalue(), *self._options)

    def run_in_parts(
        self, variant: int, inputs: Sequence[Array], stops: Sequence[int], reached: Callable[[int], None]
    ) -> dict[str, Array]:
        """One call, which tells `reached` once so many kernels have run. A device runs on, and tells nothing."""
        return self.run(variant, inputs)

    @abstractmethod
    def time_kernels(self, variant: int, inputs: Sequence[Array]) -> list[float]:
        """Seconds for each kernel of one call, so that each finds the caches as a real call leaves them."""

    @abstractmethod
    def watch(self, variant: int, inputs: Sequence[Array], see: Callable[[Kept, Array], None]) -> dict[str, Array]:
        """One call made a kernel at a time. `see` is given each stage's values before their memory is used again."""
