"""Finds how much must be recomputed for an entry's transient memory to fit `memory.budget`."""

from collections.abc import Callable, Iterable
from typing import Literal

from ocannlc.formats.frozen import frozen
from ocannlc.passes.schedule.memory.rematerialization import Rematerialized

Budget = int | Literal["minimize"]


@frozen
class Fit:
    """A level of rematerialization, scheduled. If it is `memory_first`, the search put memory before speed."""

    level: Rematerialized
    memory_first: bool
    bytes: int
    cycles: int


def within(
    limit: int, first: Rematerialized, lower: Iterable[Rematerialized], fit: Callable[[Rematerialized, bool], Fit]
) -> Fit:
    """A fit within the limit, or else the smallest. Only scheduling tells what a level needs, so few are tried.

    No level is tried for a limit below its estimate, and on failing it tries all whose estimate is below its result.
    That result is therefore the least that any limit can have.
    """
    levels, fits = [first], [fit(first, False)]
    for level in lower if fits[0].bytes > limit else ():
        levels.append(level)
        if level.estimate + max(fits[-1].bytes - fits[-1].level.estimate, 0) <= limit:
            fits.append(fit(level, False))
            if fits[-1].bytes <= limit:
                break
    if fits[-1].bytes <= limit:
        return fits[-1]
    for level in reversed(levels):
        if level.estimate < min(found.bytes for found in fits) and not any(found.level is level for found in fits):
            fits.append(fit(level, False))
    fits.append(fit(min(fits, key=lambda found: (found.bytes, found.level.recomputed)).level, True))
    least = min(found.bytes for found in fits)
    return min((found for found in fits if found.bytes <= max(limit, least)), key=lambda f: (f.memory_first, f.cycles))
