"""Times calls of programs."""

import time
from collections.abc import Callable, Sequence
from statistics import median

from ocannlc.formats.errors import CheckError
from ocannlc.formats.program import EVALUATION_SUFFIX
from ocannlc.formats.scheduled import Scheduled
from ocannlc.formats.weights import Array
from ocannlc.harness.checking import Tolerance, check_outputs
from ocannlc.harness.inputs import random_inputs
from ocannlc.runtime.program import Program

_SHORTEST_SAMPLE = 1e-3
_ROUNDS = 10
# Out of ten rounds, a coin wins nine in about one trial of a hundred.
_WINS_NEEDED = 9


def samples(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    """Seconds for each call. Quick calls are timed in batches, so that the clock's own cost is lost."""
    start = time.perf_counter()
    call()
    batch = max(int(_SHORTEST_SAMPLE / max(time.perf_counter() - start, 1e-6)), 1)
    found: list[float] = []
    while len(found) < fewest or time.perf_counter() < start + seconds:
        before = time.perf_counter()
        for _ in range(batch):
            call()
        found.append((time.perf_counter() - before) / batch)
    return found


class _Runner:
    """A schedule's own program and weights, with random inputs for each variant."""

    def __init__(self, schedule: Scheduled, program: Program) -> None:
        self.schedule, self.program = schedule, program
        entries = (entry for entry in program.entries if not entry.name.endswith(EVALUATION_SUFFIX))
        self.calls = [program.bind(random_inputs(entry, seed=0)) for entry in entries]
        self.first_results = self.run()

    def run(self) -> Sequence[dict[str, Array]]:
        return [self.program.run(*call) for call in self.calls]


class Referee:
    """Judges candidate schedules for measured search."""

    def __init__(self, build: Callable[[Scheduled], Program]) -> None:
        self.build = build
        self.champion: _Runner | None = None

    def challenge(self, best: Scheduled, candidate: Scheduled, seconds: float) -> bool:
        if self.champion is None or self.champion.schedule is not best:
            self.champion = _Runner(best, self.build(best))
        champion, rival = self.champion, _Runner(candidate, self.build(candidate))
        try:
            for got, expected in zip(rival.first_results, champion.first_results, strict=True):
                check_outputs(got, expected, Tolerance())
        except CheckError:
            return False
        losses = 0
        for _ in range(_ROUNDS):
            old, new = (median(samples(runner.run, seconds / _ROUNDS / 2, 1)) for runner in (champion, rival))
            losses += new >= old
            if losses > _ROUNDS - _WINS_NEEDED:
                return False
        self.champion = rival
        return True
