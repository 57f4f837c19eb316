"""Finds how much must be recomputed for an entry's transient memory to fit `memory.budget`."""

from collections.abc import Callable, Iterable
from typing import Literal

from ocannlc.formats.frozen import frozen
from ocannlc.passes.schedule.memory.rematerialization import Rung

Budget = int | Literal["minimize"]


@frozen
class Fit:
    """A rung, scheduled. If it is `thrifty`, the search put memory before speed."""

    rung: Rung
    thrifty: bool
    bytes: int
    cycles: int


def within(limit: int, first: Rung, lower: Iterable[Rung], fit: Callable[[Rung, bool], Fit]) -> Fit:
    """A fit within the limit, or else the smallest. Only scheduling tells what a rung needs, so few are tried.

    No rung is tried for a limit below its estimate, and on failing it tries all whose estimate is below its result.
    That result is therefore the least that any limit can have.
    """
    rungs, fits = [first], [fit(first, False)]
    for rung in lower if fits[0].bytes > limit else ():
        rungs.append(rung)
        if rung.estimate + max(fits[-1].bytes - fits[-1].rung.estimate, 0) <= limit:
            fits.append(fit(rung, False))
            if fits[-1].bytes <= limit:
                break
    if fits[-1].bytes <= limit:
        return fits[-1]
    for rung in reversed(rungs):
        if rung.estimate < min(found.bytes for found in fits) and not any(found.rung is rung for found in fits):
            fits.append(fit(rung, False))
    fits.append(fit(min(fits, key=lambda found: (found.bytes, found.rung.recomputed)).rung, True))
    least = min(found.bytes for found in fits)
    return min((found for found in fits if found.bytes <= max(limit, least)), key=lambda f: (f.thrifty, f.cycles))
