"""Finds the kernels that account for a change in a program's time."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ocannlc.formats.results.bench_rows import KernelRow

Group = tuple[list[KernelRow], list[KernelRow]]
"""Old kernels, and the new ones that do their work."""


@dataclass(frozen=True)
class KernelChange:
    """A time is None on the side that lacks the kernel. Both are at the speed that the machine had for the old side."""

    name: str
    old_ms: float | None
    new_ms: float | None
    origins: tuple[str, ...]
    weights: tuple[str, ...]

    @property
    def added_ms(self) -> float:
        return (self.new_ms or 0) - (self.old_ms or 0)


def _overlap(first: Collection[str], second: Collection[str]) -> float:
    return len({*first} & {*second}) / max(len({*first, *second}), 1)


def _likeness(old: KernelRow, new: KernelRow) -> float:
    """Weights and names count most, because an edit of a model shifts its lines."""
    # A kernel that has no origins may be known only by its work, and by a name that starts with its number.
    same_name = re.sub(r"^k\d+_", "", old.name) == re.sub(r"^k\d+_", "", new.name)
    same_work = not (old.origins and new.origins) and old.flops > 0 and math.isclose(old.flops, new.flops, rel_tol=1e-4)
    return 2 * _overlap(old.weights, new.weights) + 1.5 * same_name + _overlap(old.origins, new.origins) + same_work / 2


def matched(old: Sequence[KernelRow], new: Sequence[KernelRow]) -> list[Group]:
    """Pairs the most alike first, and of equals those nearest in the call.

    A kernel that is left over was fused or split, so it joins the pair that it is most like, if there is any.
    """
    links = sorted(
        (-likeness, abs(i / len(old) - j / len(new)), i, j)
        for i, before in enumerate(old)
        for j, after in enumerate(new)
        if (likeness := _likeness(before, after))
    )
    of_old: dict[int, Group] = {}
    of_new: dict[int, Group] = {}
    for _, _, i, j in links:
        if i not in of_old and j not in of_new:
            of_old[i] = of_new[j] = [old[i]], [new[j]]
    groups = list(of_old.values())
    for _, _, i, j in links:
        if i not in of_old:
            of_old[i] = of_new[j]
            of_old[i][0].append(old[i])
        elif j not in of_new:
            of_new[j] = of_old[i]
            of_new[j][1].append(new[j])
    groups += [([kernel], []) for i, kernel in enumerate(old) if i not in of_old]
    return groups + [([], [kernel]) for j, kernel in enumerate(new) if j not in of_new]


def changed_kernels(
    old: Sequence[KernelRow], new: Sequence[KernelRow], ratio: float, threshold: float
) -> tuple[KernelChange, ...]:
    """Shares out the call's change by each kernel's share of its side's time, which drift leaves alone."""
    old_total, new_total = (sum(kernel.ms for kernel in side) for side in (old, new))
    if not (old_total and new_total):
        return ()
    scale, changes = ratio * old_total / new_total, []
    for before, after in matched(old, new):
        named = after or before
        changes.append(
            KernelChange(
                " + ".join(kernel.name for kernel in named),
                sum(kernel.ms for kernel in before) if before else None,
                scale * sum(kernel.ms for kernel in after) if after else None,
                tuple(dict.fromkeys(origin for kernel in named for origin in kernel.origins)),
                tuple(dict.fromkeys(weight for kernel in named for weight in kernel.weights)),
            )
        )
    # A tiny kernel may double without mattering, unless all are tiny.
    least = threshold * old_total / max(len(changes), 10)
    large = [change for change in changes if abs(change.added_ms) > max(threshold * (change.old_ms or 0), least)]
    return tuple(sorted(large, key=lambda change: change.added_ms, reverse=ratio > 1))
