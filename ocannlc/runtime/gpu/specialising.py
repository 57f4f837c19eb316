"""A program with free sizes on a GPU. Kernels there need every size, so a call at new sizes compiles an object."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.calls import decided_in, specialised
from ocannlc.formats.ir.program import Role, Weight
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Entry, Shaped
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.tensors.narrowing import initial_cells
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.gpu.dlpack import TakesDeviceArrays
from ocannlc.runtime.program import Program

_MOST_LOADED = 4


@dataclass
class _Loaded:
    program: Program
    # The weights that have changed since it was last given them.
    stale: set[Ref] = field(default_factory=set)


class SpecialisingProgram(TakesDeviceArrays):
    """The host keeps the weights. State stays on the device until it is read, or a call comes at other sizes."""

    def __init__(self, source: Shaped, build: Callable[[Entry, Program], Program]) -> None:
        """`build` compiles an entry of fixed sizes, with those weights of a program that it uses."""
        super().__init__(source.weights, source.entries)
        self._source, self._build = source, build
        self._values = {weight.tensor: cells for weight, cells in initial_cells(source.weights)}
        # By variant and sizes. The most recently used is last.
        self._loaded: dict[object, _Loaded] = {}
        # The one whose state is newer than the host's.
        self._ahead: _Loaded | None = None
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles for itself. It can share the arrays, which are replaced but never changed."""
        with self._lock:
            self._fetch_state()
            return {**vars(self), "_values": dict(self._values), "_loaded": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _change(self, values: dict[Ref, Array]) -> None:
        self._values |= values
        for loaded in self._loaded.values():
            loaded.stale.update(values)

    def _fetch_state(self) -> None:
        if ahead := self._ahead:
            program = ahead.program
            updated = {update.weight for update in program.entries[0].updates}
            self._change({w.tensor: program.read_weight(w) for w in program.declared_weights if w.tensor in updated})
            ahead.stale -= updated
            self._ahead = None

    def read_weight(self, weight: Weight) -> Array:
        with self._lock:
            self._fetch_state()
            return self._values[weight.tensor].copy()

    def write_weights(self, values: Sequence[tuple[Weight, Array]]) -> None:
        with self._lock:
            self._fetch_state()
            self._change({weight.tensor: array.copy() for weight, array in values})

    def save(self, path: PathLike) -> None:
        raise UnsupportedError("a GPU object has fixed sizes, so compile with `dims` to save one, or save the weights")

    def _loaded_for(self, variant: int, inputs: Sequence[Array]) -> _Loaded:
        sizes = self.fit([variant], [array.shape for array in inputs])[1]
        loaded = self._loaded.get(key := (variant, *sorted(sizes.items())))
        if loaded is not self._ahead:
            self._fetch_state()
        if loaded is None:
            if len(self._loaded) == _MOST_LOADED:
                del self._loaded[next(iter(self._loaded))]
            entry = specialised(self._source.entries[variant], sizes)
            entry = replace(entry, role=Role.CALL, requirements=tuple(filter(decided_in, entry.requirements)))
            loaded = _Loaded(self._build(entry, self))
        self._loaded.pop(key, None)
        self._loaded[key] = loaded
        return loaded

    @in_standard_mode
    def run(self, variant: int, inputs: Sequence[Array]) -> dict[str, Array]:
        with self._lock:
            loaded = self._loaded_for(variant, inputs)
            program = loaded.program
            if loaded.stale:
                stale = (weight for weight in program.declared_weights if weight.tensor in loaded.stale)
                program.write_weights([(weight, self._values[weight.tensor]) for weight in stale])
                loaded.stale.clear()
            self._ahead = loaded
            return program.run(0, inputs)
