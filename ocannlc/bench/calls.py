"""A program with its inputs, and the check of its result that comes before any timing."""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

from ocannlc.bench.timing import repeat, seconds_of
from ocannlc.check.comparison import check_outputs, count_compared
from ocannlc.check.tolerances import loosest, output_tolerances
from ocannlc.check.updates import state_of, update_problem
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError
from ocannlc.formats.ir.program import STEP
from ocannlc.formats.tensors.weights import Array
from ocannlc.passes.grad.selection import loss_of
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.reference.program import ReferenceProgram

Clock = Callable[[], float]

_SAMPLE_SECONDS = 1e-3
# The reference's BLAS threads spin for a while after their last product.
WARM_UP_SECONDS = 0.2


@dataclass(frozen=True)
class Fixture:
    """With nothing expected, the reference evaluator says what is right. A tolerance of None is the stated one."""

    inputs: Mapping[str, Array]
    expected: Mapping[str, Array] | None
    rtol: float | None
    atol: float | None


class Call:
    """A program with its inputs."""

    def __init__(self, program: CompiledProgram, fixture: Fixture, clock: Clock = time.perf_counter) -> None:
        self.program, self.fixture, self.clock = program, fixture, clock
        self.variant, self.arrays = program.bind(fixture.inputs)
        self.entry = program.entries[self.variant]
        self.kernels = [kernel for kernel in program.unit.program.plans[self.variant].kernels if not kernel.setup]
        self.is_parallel = not program.device and program.threads > 1 and any(k.tasks > 1 for k in self.kernels)

    def run(self) -> dict[str, Array]:
        return self.program.run(self.variant, self.arrays)

    def warm_up(self, seconds: float) -> tuple[int, float]:
        """How many calls make a sample that is long enough to lose the clock's own cost, and its seconds."""
        taken = median(repeat(lambda: seconds_of(self.run), seconds))
        return (batch := max(int(_SAMPLE_SECONDS / taken), 1)), batch * taken

    def sample(self, batch: int) -> float:
        start = self.clock()
        for _ in range(batch):
            self.program.run(self.variant, self.arrays)
        return (self.clock() - start) / batch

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
        if fixture.expected is not None:
            self.wanted = fixture.expected
            self._check()
            return
        reference = ReferenceProgram(call.program.unit)
        before = state_of(reference, [call.entry])
        self.wanted = reference.run(call.variant, call.arrays)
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
