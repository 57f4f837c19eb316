"""Chooses the variants of a program that `bench` and `compare` time, and the inputs of each."""

import warnings
from dataclasses import dataclass

from ocannlc.bench.calls import Fixture
from ocannlc.check.expected import read_expected
from ocannlc.formats.config.settings import ConfigWarning
from ocannlc.formats.ir.program import Shape
from ocannlc.runtime.inputs import Supplied, random_inputs
from ocannlc.runtime.program import AnyEntry, Program, signature


def shapes_of(entry: AnyEntry) -> frozenset[tuple[str, Shape]]:
    return frozenset((port.name, port.shape) for port in entry.inputs)


@dataclass(frozen=True)
class Variants:
    """The options that say what to call a program with. `seed` is None unless inputs may be random."""

    supplied: Supplied
    seed: int | None
    expect: str | None
    rtol: float | None
    atol: float | None

    def of(self, program: Program) -> list[tuple[AnyEntry, Fixture]]:
        """The user's inputs and expected values go to the variant that they fit. The others get random inputs."""
        given = self.supplied.inputs_of(program, self.seed)
        fitting, _ = program.bind(given)
        expected = None if self.expect is None else read_expected(self.expect, program)
        found = []
        for number in program.variants:
            entry = program.entries[number]
            if number == fitting:
                found.append((entry, Fixture(given, expected, self.rtol, self.atol)))
            elif self.seed is None:
                problem = f"the variant for {signature(entry)} is not timed, because the inputs do not fit it"
                warnings.warn(f"{problem}; --random-inputs times it too", ConfigWarning, stacklevel=1)
            else:
                inputs = random_inputs(entry, self.seed)
                for name, array in self.supplied.arrays.items():
                    if name in inputs and array.shape == inputs[name].shape:
                        inputs[name] = array
                found.append((entry, Fixture(inputs, None, self.rtol, self.atol)))
        return found
