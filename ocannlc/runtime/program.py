"""What a native program and the reference evaluator have in common: ports, variants and weights."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ocannlc.formats.errors import InputError, suggestion
from ocannlc.formats.files import PathLike
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.ir.calls import Sizes, refusal, sizes_from, specialised, symbols_for
from ocannlc.formats.ir.indexing.symbolic import shown
from ocannlc.formats.ir.program import (
    TRAINING_PREFIX,
    Port,
    Role,
    Shape,
    Weight,
    is_replica,
    is_training_state,
    signature,
    without_blocks,
)
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.tensors.arrays import conform
from ocannlc.formats.tensors.containers import CELLS, PRESENT, packed, unpacked
from ocannlc.formats.tensors.grouping import decoded
from ocannlc.formats.tensors.narrowing import cells_for
from ocannlc.formats.tensors.weights import Array

AnyEntry = shaped.Entry | affine.Entry
E = TypeVar("E", bound=AnyEntry)
_MOST_LISTED = 30
_MOST_REMEMBERED = 1024
_converted = in_standard_mode(conform)


@frozen
class ArrayType:
    # A free size is given as text: its name, or an expression.
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]
    rows: str


def _types(ports: Sequence[Port]) -> dict[str, ArrayType]:
    shapes = (tuple(shown(size) for size in port.shape) for port in ports)
    return {p.name: ArrayType(shape, np.dtype(p.dtype.numpy), p.rows) for p, shape in zip(ports, shapes, strict=True)}


def for_inputs(entry: E, inputs: Sequence[Array]) -> E:
    """The entry at the sizes of one call."""
    if not symbols_for(entry):
        return entry
    return specialised(
        entry, sizes_from(entry, {port.name: x.shape for port, x in zip(entry.inputs, inputs, strict=True)})
    )


class Weights(MutableMapping[str, Array]):
    """Weights by name, in their logical layout. Reading gives a read-only copy, with any scale applied."""

    def __init__(self, program: "Program") -> None:
        self._program = program
        self._named = {weight.name: weight for weight in program.declared_weights if weight.name}
        self._by_tensor = {weight.tensor: weight for weight in program.declared_weights}

    @in_standard_mode
    def __getitem__(self, name: str) -> Array:
        values = self._program.read_weight(weight := self._named[name])
        if weight.scale and weight.grouping:
            values = decoded(values, self._program.read_weight(self._by_tensor[weight.scale]), weight.grouping)
        elif weight.scale:
            values = values.astype(np.float32)
            values *= self._program.read_weight(self._by_tensor[weight.scale])
        values.flags.writeable = False
        return values

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        self.assign({name: values}, exactly=[name] if name.startswith(TRAINING_PREFIX) else None)

    def __delitem__(self, name: str) -> NoReturn:
        raise TypeError("a compiled program cannot lose a weight")

    def __contains__(self, name: object) -> bool:
        return name in self._named

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)

    @in_standard_mode
    def assign(self, arrays: Mapping[str, ArrayLike], *, exactly: Collection[str] | None = None) -> None:
        """Assigns all or, if any does not fit, none. Training state that the program lacks is passed over.

        With `exactly`, those names must all be given, and no others.
        """
        checked, problems = [], [f"{name} is missing" for name in exactly or () if name not in arrays]
        for name, values in arrays.items():
            if weight := self._named.get(name):
                try:
                    checked += cells_for(weight, values, self._by_tensor)
                except InputError as error:
                    problems.append(str(error))
            elif exactly is not None or not is_training_state(name):
                hint = "" if problems or exactly else suggestion(name, self._named)
                problems.append(f"the program has no weight {name!r}{hint}")
        if problems:
            more = [f"and {len(problems) - _MOST_LISTED} more"] if len(problems) > _MOST_LISTED else []
            raise InputError("\n  ".join([*problems[:_MOST_LISTED], *more]))
        self._program.write_weights(checked)


class Program(ABC):
    """Call it with NumPy arrays by name. `inputs` and `outputs` describe its first variant."""

    def __init__(self, weights: Sequence[Weight], entries: Sequence[AnyEntry]) -> None:
        self.declared_weights, self.entries = weights, (entries := without_blocks(entries))
        self._evaluations = [number for number, entry in enumerate(entries) if entry.role is Role.EVALUATION]
        self._is_replica = is_replica(entries)
        # The numbers of the entries that a call chooses among.
        self.variants = [n for n, entry in enumerate(entries) if entry.role is Role.CALL]
        self.has_free_sizes = any(map(symbols_for, entries))
        # For the shapes of recent calls, the entry that takes them and its sizes.
        self._fitting: dict[tuple[object, ...], tuple[int, Sizes]] = {}
        self.inputs, self.outputs = _types(entries[0].inputs), _types(entries[0].outputs)
        self._has_containers = any(name.endswith((CELLS, PRESENT)) for name in (*self.inputs, *self.outputs))

    @property
    def weights(self) -> Weights:
        return Weights(self)

    @property
    def trainable_params(self) -> list[str]:
        """The weights that `grad` trains, or has chosen to. The rest are frozen, or are state."""
        return [weight.name for weight in self.declared_weights if weight.trainable and weight.name]

    @abstractmethod
    def read_weight(self, weight: Weight) -> Array: ...

    @abstractmethod
    def write_weights(self, values: Sequence[tuple[Weight, Array]]) -> None: ...

    @abstractmethod
    def run(self, variant: int, inputs: Sequence[Array]) -> dict[str, Array]:
        """One call, on arrays that `bind` has checked."""

    def save(self, path: PathLike) -> None:
        """Write the object, with its weights as they are now."""
        raise InputError("only a compiled program can be saved, and this one runs on the reference evaluator")

    def _require_names(self, inputs: Mapping[str, ArrayLike]) -> None:
        if inputs.keys() != self.inputs.keys():
            expected = signature(self.entries[0])
            if missing := [name for name in self.inputs if name not in inputs]:
                given = f"; it was given {', '.join(inputs)}" if inputs else ""
                raise InputError(f"the input {', '.join(missing)} is missing: the program takes {expected}{given}")
            unknown = next(name for name in inputs if name not in self.inputs)
            raise InputError(f"the program has no input {unknown!r}: it takes {expected}")

    def fit(self, choices: Sequence[int], shapes: Sequence[Shape]) -> tuple[int, Sizes]:
        """The first of these entries that takes inputs of these shapes, and the values of its free sizes."""
        if (found := self._fitting.get(key := (*choices, *shapes))) is not None:
            return found
        if len(self._fitting) > _MOST_REMEMBERED:
            self._fitting.clear()
        named = dict(zip(self.inputs, shapes, strict=True))
        for number in choices:
            with suppress(InputError):
                found = self._fitting[key] = number, sizes_from(self.entries[number], named)
                return found
        raise refusal([self.entries[number] for number in choices], named)

    def entry_for(self, variant: int, inputs: Sequence[Array]) -> AnyEntry:
        return for_inputs(self.entries[variant], inputs)

    def converted(self, value: ArrayLike, port: Port, shape: Shape | None) -> Array:
        return _converted(value, port.dtype, shape, f"the input {port.name}")

    def bind(
        self, inputs: Mapping[str, ArrayLike], *, evaluating: bool = False, as_replica: bool = False
    ) -> tuple[int, list[Array]]:
        """The variant that these inputs fit, and them in its order, types and layout."""
        if self._is_replica and not (evaluating or as_replica):
            raise InputError(
                "this step was built with train.replicas above 1, so only `ocannlc train` under mpiexec can take it; "
                "build it without that key to call or time it alone"
            )
        choices = self._evaluations if evaluating else self.variants
        if not choices:
            raise InputError("only a training step, as `grad --optimizer` makes it, can both evaluate and be called")
        self._require_names(inputs)
        variant, arrays = choices[0], []
        is_one_shape = len(choices) == 1 and not self.has_free_sizes
        for port in self.entries[variant].inputs:
            value, shape = inputs[port.name], port.shape if is_one_shape else None
            if not (
                type(value) is np.ndarray
                and (shape is None or value.shape == shape)
                and value.dtype == self.inputs[port.name].dtype
                and (flags := value.flags).c_contiguous
                and flags.aligned
            ):
                value = self.converted(value, port, shape)
            arrays.append(value)
        return variant if is_one_shape else self.fit(choices, [array.shape for array in arrays])[0], arrays

    def _call(self, inputs: Mapping[str, Any], *, evaluating: bool) -> dict[str, Any]:
        ports = {port.name: (port.dtype, port.shape) for port in self.entries[0].inputs}
        return unpacked(self.run(*self.bind(packed(inputs, ports), evaluating=evaluating)))

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        """A sequence is a list of arrays, and an absent optional is None. Everything else is an array."""
        return self._call(inputs, evaluating=False) if self._has_containers else self.run(*self.bind(inputs))

    def evaluate(self, /, **inputs: Any) -> dict[str, Any]:
        """A training step's forward part alone. It changes nothing, drops nothing, and uses running statistics."""
        return self._call(inputs, evaluating=True)
