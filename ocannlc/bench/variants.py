"""The inputs on which `bench` and `compare` time each variant of a program."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ocannlc.check.expected import read_expected
from ocannlc.formats.ir.calls import example_sizes, specialised
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.inputs import Supplied, random_inputs
from ocannlc.runtime.program import AnyEntry, Program


@dataclass(frozen=True)
class Fixture:
    """The reference evaluator decides the outputs that are not expected. A tolerance of None is the default one."""

    inputs: Mapping[str, Array]
    expected: Mapping[str, Array]
    rtol: float | None
    atol: float | None


@dataclass(frozen=True)
class Variants:
    """The options that say what to call a program with. `seed` is None unless inputs may be random."""

    supplied: Supplied
    seed: int | None
    expect: str | None
    rtol: float | None
    atol: float | None

    def of(self, program: Program) -> Iterator[tuple[AnyEntry, Fixture]]:
        """The user's arrays go to the variant that they fit, and are repeated or cut short for the others."""
        given = self.supplied.inputs_of(program, self.seed)
        fitting, _ = program.bind(given)
        expected = {} if self.expect is None else read_expected(self.expect, program)
        for number in program.variants:
            entry = program.entries[number]
            if number == fitting:
                inputs = given
            elif self.supplied.arrays:
                ports = specialised(entry.inputs, example_sizes(entry))
                inputs = {port.name: np.resize(given[port.name], port.shape) for port in ports}
            else:
                inputs = random_inputs(entry, self.seed or 0)
            entry = program.entry_for(*program.bind(inputs))
            yield entry, Fixture(inputs, expected if number == fitting else {}, self.rtol, self.atol)
