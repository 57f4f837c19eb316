"""Measured search: schedules the program under other assumptions, and lets timings choose."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ocannlc.formats.affine import Affine
from ocannlc.formats.scheduled import Scheduled
from ocannlc.passes.schedule import schedule
from ocannlc.passes.schedule.model import Model, Tally

Challenge = Callable[[Scheduled, Scheduled, float], bool]
"""Whether the second schedule is right and beats the first beyond the noise, judged within so many seconds."""

# Each is tried on top of the best so far.
_ALTERNATIVES: tuple[dict[str, float], ...] = (
    {"straggle": 0.6},
    {"straggle": 0.0},
    {"most_vectors": 3},
    {"most_vectors": 2},
    {"far_bytes_per_cycle": 2.0},
    {"far_bytes_per_cycle": 20.0},
    {"most_nests": 4},
    {"launch_cycles": 20000.0},
    {"inline_bias": 2.0},
    {"inline_bias": 0.6},
)
_MOST_SECONDS_EACH = 2.0


def measured_schedule(program: Affine, model: Model, budget: float, challenge: Challenge) -> Scheduled:
    """Ctrl-C keeps the best so far."""
    start = time.monotonic()
    best = schedule(program, model)
    tried, longest = [(best.layouts, best.entries)], time.monotonic() - start
    with suppress(KeyboardInterrupt):
        for alternative in _ALTERNATIVES:
            began = time.monotonic()
            if (left := start + budget - began) < 2 * longest:
                break
            other = replace(model, tuning=replace(model.tuning, **alternative), tally=Tally())  # type: ignore[arg-type]
            candidate = schedule(program, other)
            if (candidate.layouts, candidate.entries) not in tried:
                seconds = min(_MOST_SECONDS_EACH, left / 8)
                if challenge(best, candidate, seconds):
                    best, model = candidate, other
                tried.append((candidate.layouts, candidate.entries))
                longest = max(longest, time.monotonic() - began)
    if len(tried) == 1:
        return best
    search = replace(best.search, chosen_by="search", timed=len(tried), seconds=time.monotonic() - start)
    return replace(best, search=search)
