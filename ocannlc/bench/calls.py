"""A program with its inputs, and the check of its result that comes before any timing."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ocannlc import driver
from ocannlc.check.comparison import check_outputs, count_compared
from ocannlc.check.tolerances import loosest, output_tolerances
from ocannlc.check.updates import state_of, update_problem
from ocannlc.formats.codec import binary
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.program import STEP
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.tensors.memory import allocate
from ocannlc.formats.tensors.weights import Array
from ocannlc.passes.grad.selection import loss_of
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.reference.program import ReferenceProgram

# The reference's BLAS threads spin for a while after their last product.
WARM_UP_SECONDS = 0.2


def program_digest(unit: Unit[Object]) -> str:
    """A comment in the model moves its lines, and does not make it another program."""
    plans = (replace(p, kernels=tuple(replace(k, origins=()) for k in p.kernels)) for p in unit.program.plans)
    placeless = replace(unit, program=replace(unit.program, plans=tuple(plans)), origins={})
    return hashlib.sha256(binary.header(placeless)).hexdigest()


def loaded_anew(unit: Unit[Object], settings: Settings) -> CompiledProgram:
    """Loads an object at new addresses, with a copy of its weights, which a training step may then change."""
    weights = allocate(len(unit.weights), "the program's weights")
    weights[:] = unit.weights
    return driver.native(replace(unit, weights=weights), settings)


@dataclass(frozen=True)
class Fixture:
    """With nothing expected, the reference evaluator says what is right. A tolerance of None is the stated one."""

    inputs: Mapping[str, Array]
    expected: Mapping[str, Array] | None
    rtol: float | None
    atol: float | None


class Call:
    """A program with its inputs."""

    def __init__(self, program: CompiledProgram, fixture: Fixture) -> None:
        self.program, self.fixture = program, fixture
        self.variant, self.arrays = program.bind(fixture.inputs)
        self.entry = program.entries[self.variant]
        self.kernels = [kernel for kernel in program.unit.program.plans[self.variant].kernels if not kernel.setup]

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


class Verifier:
    """Checks a call's first result on being made."""

    def __init__(self, call: Call, settings: Settings) -> None:
        self.call, fixture = call, call.fixture
        own, by_reference = (fixture.rtol, fixture.atol), fixture.expected is None
        self.tolerances = output_tolerances(call.program, call.entry, settings, *own, by_reference=by_reference)
        if fixture.expected is not None and not call.entry.updates:
            self.wanted = fixture.expected
            self._check()
            return
        reference = ReferenceProgram(call.program.unit)
        before = state_of(reference, [call.entry])
        # A file holds only outputs, which come before the update.
        outputs = reference.run(call.variant, call.arrays)
        self.wanted = fixture.expected or outputs
        self._check()
        if STEP in call.program.weights:
            self._check_update(reference, settings)
        got, wanted = (state_of(side, [call.entry]) for side in (call.program, reference))
        if problem := update_problem(before, got, wanted, loosest(self.tolerances.values())):
            raise CheckError(problem)

    def _check(self) -> None:
        check_outputs(self.call.run(), self.wanted, self.tolerances)
        count_compared(self.wanted)

    def _check_update(self, reference: ReferenceProgram, settings: Settings) -> None:
        """A training step's outputs come before its update, so the next loss checks that."""
        call, loss = self.call, loss_of(self.call.program.entries, settings)
        for _ in range(settings.whole("train.accumulate")):
            got, later = call.run()[loss], reference.run(call.variant, call.arrays)[loss]
        name = f"{loss} after a step"
        check_outputs({name: got}, {name: later}, {name: self.tolerances[loss]})

    def check_again(self) -> None:
        """Only a program with no state gives the same result after it has been timed."""
        if not self.call.entry.updates:
            try:
                self._check()
            except CheckError as error:
                raise CheckError(f"the first result was right, and a later one is not:\n{error}") from None
