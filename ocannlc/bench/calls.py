"""A program with its inputs, and the check of its result that comes before any timing."""

import hashlib
from dataclasses import replace

from ocannlc import driver
from ocannlc.bench.variants import Fixture
from ocannlc.check import assertions
from ocannlc.check.comparison import count_compared
from ocannlc.formats.codec import binary
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.ir.calls import specialised, symbols_for
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.memory import allocate
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.compiled import CompiledProgram

# The reference's BLAS threads spin for a while after their last product.
WARM_UP_SECONDS = 0.2


def program_digest(unit: Unit[Object]) -> str:
    """Hashes an object without its origins, because a comment in the model moves those and changes nothing else."""
    plans = (replace(p, kernels=tuple(replace(k, origins=()) for k in p.kernels)) for p in unit.program.plans)
    placeless = replace(unit, program=replace(unit.program, plans=tuple(plans)), origins={})
    return hashlib.sha256(binary.header(placeless)).hexdigest()


def loaded_anew(unit: Unit[Object], settings: Settings) -> CompiledProgram:
    """Loads an object at new addresses, with a copy of its weights, which a training step may then change."""
    weights = allocate(len(unit.weights), "the program's weights")
    weights[:] = unit.weights
    return driver.native(replace(unit, weights=weights), settings)


class Call:
    """A program with its inputs."""

    def __init__(self, program: CompiledProgram, fixture: Fixture) -> None:
        self.program, self.fixture = program, fixture
        self.variant, self.arrays = program.bind(fixture.inputs)
        self.entry = program.entry_for(self.variant, self.arrays)
        sizes = program.fit([self.variant], [array.shape for array in self.arrays])[1]
        kernels = program.unit.program.plans[self.variant].kernels
        self.kernels = [specialised(kernel, sizes) for kernel in kernels if not kernel.setup]
        # A guess at their work would give rates and floors that no call has.
        self.kernels = [
            replace(k, flops=0, bytes=0, weight_bytes=0, cycles=0) if k.depends_on_data else k for k in self.kernels
        ]
        if any(sizes[symbol.name] != symbol.typical for symbol in symbols_for(program.entries[self.variant])):
            # The cost model has estimated only the typical sizes.
            self.kernels = [replace(kernel, cycles=0) for kernel in self.kernels]

    def run(self) -> dict[str, Array]:
        return self.program.run(self.variant, self.arrays)

    def time_kernels(self) -> list[float]:
        return self.program.time_kernels(self.variant, self.arrays)

    def inputs_digest(self) -> str:
        digest = hashlib.sha256()
        for port, array in sorted(zip(self.entry.inputs, self.arrays, strict=True), key=lambda item: item[0].name):
            digest.update(repr((port.name, array.dtype.name, array.shape)).encode())
            digest.update(array.tobytes())
        return digest.hexdigest()

    def check(self, settings: Settings) -> dict[str, Array]:
        """Checks the result and any update as `ocannlc check` does, and returns the outputs that were wanted."""
        unit, expected, tolerances = self.program.unit, self.fixture.expected, (self.fixture.rtol, self.fixture.atol)
        trial = assertions.Trial(unit, self.variant, self.arrays, expected, 1, *tolerances, settings)
        wanted = assertions.compare(trial, self.program, unit)
        count_compared(wanted)
        return wanted
