"""`eval`: runs a program over a data set of any length, a batch at a time."""

from math import isfinite, prod

import numpy as np

from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import InputError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.program import Port
from ocannlc.formats.ir.shaped import Entry
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.train.batch_sums import example_axes
from ocannlc.train.held_out import HeldOut


def _of_each_example(scores: HeldOut) -> list[Port]:
    """The outputs whose first axis runs over the examples. A class's count does not, even if the sizes agree."""
    entry, examples = scores.entry, scores.examples
    ports = [port for port in entry.outputs if port.shape[:1] == (examples.batch,)]
    if examples.batch == 1 or not isinstance(entry, Entry):
        return ports
    axes = example_axes(entry, entry.nodes, [port.tensor for port in entry.inputs if port.name in examples.drawn])
    return [port for port in ports if 0 in axes.get(port.tensor, ())]


def _gathered(scores: HeldOut, ports: list[Port]) -> dict[str, Array]:
    """Copies of the last example fill the last batch."""
    batch, count = scores.examples.batch, scores.examples.count
    found = {port.name: np.empty((count, *port.shape[1:]), port.dtype.numpy) for port in ports}
    for start in range(0, count if ports else 0, batch):
        outputs = scores.forward(**scores.examples.at(np.minimum(np.arange(start, start + batch), count - 1)))
        for name, array in found.items():
            array[start : start + batch] = outputs[name][: count - start]
    return found


def evaluate(
    program: CompiledProgram, data: PathLike, settings: Settings, batch: int | None, *, keeps_examples: bool
) -> tuple[dict[str, float | None], dict[str, Array]]:
    """The mean of each output that is one number for a batch or for an example, and the examples' outputs.

    A mean that is not finite is None.
    """
    scores = HeldOut(program, data, settings, batch)
    if scores.entry.updates:
        raise InputError("this program changes its state at each call, so its examples are not independent")
    ports = _of_each_example(scores)
    numbers = [port for port in ports if prod(port.shape[1:]) == 1]
    if keeps_examples and not ports:
        raise InputError("-o has nothing to write: no output has the examples along its first axis")
    if not (keeps_examples or numbers or scores.names):
        raise InputError("no output is one number for a batch or an example; give -o to write each example's outputs")
    if keeps_examples and (ragged := [port.name for port in ports if is_free(*port.shape)]):
        raise InputError(f"-o cannot join the batches of {ragged[0]}, because the data decides its shape")
    examples = _gathered(scores, ports if keeps_examples else numbers)
    means = scores.evaluate() | {port.name: float(examples[port.name].astype(float).mean()) for port in numbers}
    return {name: mean if isfinite(mean) else None for name, mean in means.items()}, examples
