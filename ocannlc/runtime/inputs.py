"""The arrays that a command gives a program: from files, or seeded and random."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from ocannlc.formats.errors import Error, InputError, suggestion
from ocannlc.formats.file_guard import updating
from ocannlc.formats.files import PathLike, is_stream
from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.ir.calls import example_sizes, shown_sizes, specialised
from ocannlc.formats.ir.control.bodies import Repeat
from ocannlc.formats.ir.control.statements import While, all_of
from ocannlc.formats.ir.data import Drawn, stream_key
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.program import TensorType, Weight
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.targets.host import require_memory
from ocannlc.formats.tensors.arrays import read_array, read_arrays
from ocannlc.formats.tensors.datasets import fit_to_inputs, input_shapes
from ocannlc.formats.tensors.narrowing import cells_for
from ocannlc.formats.tensors.saved import refuse_random_starts, weights_in
from ocannlc.formats.tensors.weights import Array, values_of
from ocannlc.runtime.program import AnyEntry, Program


def _index_limits(entry: AnyEntry) -> dict[Ref, int]:
    """For each tensor that becomes an index, the size of the smallest axis that it goes into."""
    limits: dict[Ref, int] = {}

    def limit(names: tuple[Ref, ...], extent: int | None) -> None:
        if extent and not is_free(extent):
            limits.update({name: min(limits.get(name, extent), extent) for name in names})

    if isinstance(entry, shaped.Entry):
        for node in reversed(entry.nodes):
            if isinstance(gather := node.operation, shaped.Gather):
                limit((gather.indices.tensor,), gather.extent)
            limit(shaped.operands(node.operation), limits.get(node.name))
    else:
        for stage in reversed(entry.stages):
            sources = tuple(load.tensor for load in stage.loads if load.dtype.is_integer)
            for step in stage.body:
                limit(sources, step.extent if isinstance(step, affine.Position) else limits.get(stage.name))
    return limits


def _counts(entry: AnyEntry) -> set[Ref]:
    """The integers that a size or a loop's count is computed from."""
    found: set[Ref] = set()
    if isinstance(entry, affine.Entry):
        loops = (each for each in all_of(entry.control) if isinstance(each, While))
        return {loop.count for loop in loops if isinstance(loop.count, Ref)}
    for node in reversed(entry.nodes):
        if isinstance(node.operation, Repeat):
            found.update(filter(None, [node.operation.count]))
        elif isinstance(node.operation, shaped.Measure) or (node.name in found and node.dtype.is_integer):
            found.update(shaped.operands(node.operation))
    return found


def random_inputs(entry: AnyEntry, seed: int, given: Mapping[str, Array] = MappingProxyType({})) -> dict[str, Array]:
    """Floats are standard normal. Integers cover the table that they index, or count from 2 to 4, or else are 0 or 1.

    A free size is that of the arrays that are `given`, or else near its typical value.
    """
    entry = specialised(entry, example_sizes(entry, shown_sizes(entry, {name: x.shape for name, x in given.items()})))
    limits, counts, arrays = _index_limits(entry), _counts(entry), {}
    for port in entry.inputs:
        require_memory(2 * TensorType(port.dtype, port.shape).bytes, f"the input {port.name}")
        generator = np.random.default_rng(stream_key(seed, f"input {port.name}"))
        if port.dtype.is_float:
            values = generator.standard_normal(port.shape, np.dtype(port.dtype.widened.numpy))
        elif port.tensor in counts and port.tensor not in limits and port.dtype.is_integer:
            # With 0 or 1, a loop would check next to nothing.
            values = generator.integers(2, 5, size=port.shape)
        else:
            values = generator.integers(min(limits.get(port.tensor, 2), int(port.dtype.highest) + 1), size=port.shape)
        arrays[port.name] = np.asarray(values).astype(port.dtype.numpy)
    return arrays


@dataclass(frozen=True)
class Supplied:
    """The arrays of `--inputs` and `--input`. They are read once, and before there need be a program."""

    file: PathLike | None
    in_file: dict[str, Array]
    singles: dict[str, Array]

    @staticmethod
    def read(file: PathLike | None, singles: Mapping[str, str]) -> "Supplied":
        in_file = {} if file is None else read_arrays(file)
        return Supplied(file, in_file, {name: read_array(path) for name, path in singles.items()})

    @property
    def arrays(self) -> dict[str, Array]:
        return self.in_file | self.singles

    def inputs_of(self, program: Program, seed: int | None) -> dict[str, Array]:
        """A file may hold other arrays too, but no weights. With a seed, whatever is not given is random."""
        if weights := [name for name in self.arrays if name in program.weights and name not in program.inputs]:
            raise InputError(
                f"these are weights and not inputs, so give them with --weights: {', '.join(weights[:10])}"
            )
        for name in self.singles:
            if name not in program.inputs:
                raise InputError(f"the program has no input {name!r}{suggestion(name, program.inputs)}")
        arrays = fit_to_inputs(self.arrays, input_shapes(program.entries))
        given = {name: array for name, array in arrays.items() if name in program.inputs}
        if seed is not None:
            for variant in program.variants:
                with suppress(InputError):
                    filled = random_inputs(program.entries[variant], seed, given) | given
                    program.fit([variant], [filled[name].shape for name in program.inputs])
                    return filled
            return random_inputs(program.entries[0], seed) | given
        if missing := [name for name in program.inputs if name not in given]:
            held = f"{self.file} holds {', '.join(arrays) or 'nothing'}"
            remedy = "give --inputs, --input or --random-inputs" if self.file is None else held
            raise InputError(f"the input {', '.join(missing)} is missing: {remedy}")
        return given


def load_weights(program: Program, path: PathLike, *, partial: bool) -> None:
    """`--weights` for a program that is already built. Unless it may be `partial`, it must leave none random."""
    arrays = weights_in(read_arrays(path), program.weights, path)
    by_tensor = {weight.tensor: weight for weight in program.declared_weights}

    def is_at_random_start(weight: Weight) -> bool:
        """An object may have been trained, or given other values, and then saved."""
        if not isinstance(weight.data, Drawn):
            return False
        _, start = cells_for(weight, values_of(weight), by_tensor)[0]
        # The last bits of a normal draw depend on the libm that made it.
        return bool(np.allclose(program.read_weight(weight).astype(float), start.astype(float), rtol=1e-6, atol=0))

    program.weights.assign(arrays)
    if not partial:
        lacking = (weight for weight in program.declared_weights if weight.name not in arrays)
        refuse_random_starts([weight.name for weight in lacking if weight.name and is_at_random_start(weight)], path)


def refuse_to_replace_weights(program: Program, path: PathLike) -> None:
    """An earlier command in the pipe may have read the weights from where the outputs are to go."""
    names: Collection[str] = ()
    with updating(), suppress(Error):
        names = () if is_stream(path) else read_arrays(path)
    if held := [name for name in names if name in program.weights and name not in program.outputs]:
        raise InputError(f"-o {path} would overwrite a file of the program's weights, such as {held[0]}")
