"""Finds out whether a very short call is quicker on its caller's thread alone. Its results are the same either way.

Threads pass tasks and tensors through the cache, which takes several times as long between distant cores as between
neighbours. The system decides which they are, and moves them. No schedule can know that, so some calls are timed.
"""

# Longer calls always gain by threads.
SHORT_SECONDS = 100e-6
# In calls. A trial times twice the sample, since its first half has to wake workers and to move the tensors.
SAMPLE, FIRST_PAUSE, PAUSE = 16, 64, 2048
_MARGIN = 0.95


def _middle(times: list[float]) -> float:
    return sorted(times)[len(times) // 2]


class Pace:
    """A call counts `pause` down. Once that is zero, calls are timed and given to `record`."""

    __slots__ = ("_times", "_usual", "is_alone", "pause")

    def __init__(self) -> None:
        self.is_alone, self.pause = False, FIRST_PAUSE
        self._times: list[float] = []
        # During a trial of the other way, a call's seconds before it.
        self._usual: float | None = None

    def record(self, seconds: float) -> None:
        self._times.append(seconds)
        if self._usual is not None:
            is_hopeless = sum(self._times) > 4 * SAMPLE * self._usual
            if is_hopeless or len(self._times) == 2 * SAMPLE:
                self._settle(reverts=is_hopeless or _middle(self._times[SAMPLE:]) > _MARGIN * self._usual)
        elif len(self._times) == SAMPLE:
            if (usual := _middle(self._times)) > SHORT_SECONDS and not self.is_alone:
                self._settle(reverts=False)
            else:
                self._times, self._usual, self.is_alone = [], usual, not self.is_alone

    def _settle(self, *, reverts: bool) -> None:
        self._times, self._usual, self.is_alone, self.pause = [], None, self.is_alone ^ reverts, PAUSE
