"""What a loaded object offers on every back end."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.files import PathLike, writing
from ocannlc.formats.ir.objects import Kept, Object
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.gpu.driver import Device
from ocannlc.runtime.program import Program


class CompiledProgram(Program):
    """Calls from several threads take turns. Results are new arrays, which later calls leave alone.

    A copy, like a pickle, loads the object anew with the weights and state of that moment, and shares nothing.
    """

    # None on the CPU back end.
    device: Device | None = None
    # What it was loaded with, besides the object.
    _options: Any

    def __init__(self, unit: Unit[Object], threads: int) -> None:
        program = unit.program
        super().__init__(program.source.weights, program.source.entries)
        self._unit = unit
        self.places = dict(zip((w.tensor for w in self.declared_weights), program.placements, strict=True))
        # The host's threads that a call uses.
        self.threads = threads

    @property
    def unit(self) -> Unit[Object]:
        """The object, with its weights as they are now."""
        return self._unit

    @abstractmethod
    def _between_calls(self) -> AbstractContextManager[object]:
        """In the block, no call runs and `_unit.weights` is up to date."""

    @abstractmethod
    def _reload(self, unit: Unit[Object], options: Any) -> None:
        """Initialises a copy, given the `_options` of its original."""

    def save(self, path: PathLike) -> None:
        with self._between_calls(), writing(path) as file:
            binary.write(self._unit, file)

    def __getstate__(self) -> tuple[bytes, Any]:
        with self._between_calls(), io.BytesIO() as file:
            binary.write(self._unit, file)
            return file.getvalue(), self._options

    @in_standard_mode
    def __setstate__(self, state: tuple[bytes, Any]) -> None:
        self._reload(read_unit(io.BytesIO(state[0]), "the pickled program"), state[1])

    @contextmanager
    def editing(self, weights: Sequence[Weight]) -> Iterator[None]:
        """In the block, these weights may be read and changed where they lie in `unit.weights`."""
        yield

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
