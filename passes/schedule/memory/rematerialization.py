"""Rematerialization: lets a tensor die before the peak of memory, and computes it again for its later readers.

`rematerializations` gives an entry at ever lower peaks, and `within` picks the level that fits `memory.budget`.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import renamed
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import operations
from ocannlc.passes.schedule.rewrites.ordering import in_running_order

# A tensor that lives for fewer stages may well stay in a task's scratch.
_BRIEF = 8
# The share of the peak that one round tries to free.
_STEP = 0.05
_LONGEST_CHAIN = 24
_FRUITLESS_ROUNDS = 6
# The work and the stages of a call grow at most so many times.
_MOST_GROWTH = 3
# What moving a byte costs, in operations on one cell.
_BYTE = 2


@frozen
class Rematerialized:
    """An entry with so many stages recomputed. `estimate` is the peak of its long-lived tensors."""

    flow: Flow
    recomputed: int
    estimate: int


@frozen
class _Eviction:
    """`chain` ends in the tensor. It runs again from `sources`, just before the stage numbered `before`."""

    chain: tuple[int, ...]
    sources: frozenset[int]
    before: int
    freed: int
    work: float


def _work(stage: Stage) -> float:
    stage = stage.typical
    each = max(sum(map(operations, stage.body)), 1)
    if stage.dot:
        return prod(stage.extents.values()) + stage.type.cells * each + _BYTE * stage.type.bytes
    return prod(stage.extents.values()) * each + _BYTE * stage.type.bytes * (1 + len(stage.loads))


class _Liveness:
    """Stages go by their numbers. Results and constants are always at hand, and take no transient memory."""

    def __init__(self, flow: Flow) -> None:
        self.flow, stages, lasting = flow, flow.stages, flow.results() | flow.constants()
        numbers = {stage.name: n for n, stage in enumerate(stages) if stage.name not in lasting}
        self.sizes = {n: stages[n].typical.type.bytes for n in numbers.values()}
        self.operands = [{numbers[x.tensor] for x in stage.loads if x.tensor in numbers} for stage in stages]
        self.uses = {n: [n] for n in self.sizes}
        for reader, operands in enumerate(self.operands):
            for operand in operands:
                self.uses[operand].append(reader)
        # The guards of Winograd's convolutions will look for these by name.
        self.guarded = flow.laid_out | {convolution.name for convolution in flow.convolutions}
        changes = [0] * (len(stages) + 1)
        for number, uses in self.uses.items():
            if uses[-1] - number >= _BRIEF:
                changes[number] += self.sizes[number]
                changes[uses[-1] + 1] -= self.sizes[number]
        live = list(accumulate(changes))
        self.peak = max(live)
        self.at = live.index(self.peak)

    def _eviction(self, tensor: int, before: int, *, deep: bool) -> _Eviction | None:
        """An operand that is dead at the peak is either kept alive or, if `deep` and it is not tiny, recomputed too."""
        chain, sources, pending, freed = {tensor}, set[int](), [tensor], self.sizes[tensor]
        while pending and len(chain) <= _LONGEST_CHAIN:
            for operand in self.operands[pending.pop()] - chain - sources:
                dead = self.uses[operand][-1] < self.at
                if dead and deep and 16 * self.sizes[operand] > self.sizes[tensor]:
                    chain.add(operand)
                    pending.append(operand)
                else:
                    sources.add(operand)
                    freed -= self.sizes[operand] if dead else 0
        if pending or freed <= 0 or any(self.flow.stages[number].name in self.guarded for number in chain):
            return None
        # A tensor that nothing has read yet is only computed later.
        repeated = chain if self.uses[tensor][1] < before else chain - {tensor}
        work = sum(_work(self.flow.stages[number]) for number in repeated)
        return _Eviction(tuple(sorted(chain)), frozenset(sources), before, freed, work)

    def cheapest_evictions(self) -> list[_Eviction]:
        """Enough for one round, by the work for each byte freed, and independent of each other."""
        found: list[_Eviction] = []
        for tensor, uses in self.uses.items():
            if tensor < self.at < uses[-1] and uses[-1] - tensor >= _BRIEF:
                after = bisect_right(uses, self.at)
                if uses[after - 1] < self.at:
                    found += filter(None, (self._eviction(tensor, uses[after], deep=deep) for deep in (False, True)))
        found.sort(key=lambda eviction: (eviction.work / eviction.freed, -eviction.before))
        chosen, moved, relied_on, freed = list[_Eviction](), set[int](), set[int](), 0
        for eviction in found:
            if freed >= _STEP * self.peak:
                break
            if moved.isdisjoint((*eviction.chain, *eviction.sources)) and relied_on.isdisjoint(eviction.chain):
                chosen.append(eviction)
                moved.update(eviction.chain)
                relied_on.update(eviction.sources)
                freed += eviction.freed
        return chosen


def _evicted(flow: Flow, evictions: list[_Eviction]) -> Flow:
    due, stages, moved = defaultdict[int, list[_Eviction]](list), list[Stage](), dict[Ref, Ref]()
    for eviction in evictions:
        due[eviction.before].append(eviction)
    for number, stage in enumerate(flow.stages):
        for eviction in due[number]:
            chain = [flow.stages[link] for link in eviction.chain]
            names = {x.name: flow.name_for_copy(x.name, f"{x.name.partition('_again')[0]}_again") for x in chain}
            stages += (renamed(link, names) for link in chain)
            moved[chain[-1].name] = names[chain[-1].name]
        stages.append(renamed(stage, moved))
    # An update waits for the new readers of its weight.
    return in_running_order(flow.with_stages(stages))


def rematerializations(flow: Flow) -> Iterator[Rematerialized]:
    """The entry as it is, and then with ever lower peaks. These levels do not depend on any budget."""
    yield (level := Rematerialized(flow, 0, (liveness := _Liveness(flow)).peak))
    # Each level has its own namer, so that later ones do not change the names of its packs.
    flow, count, fruitless = replace(flow, namer=flow.namer.copy()), 0, 0
    most_stages, spare_work = _MOST_GROWTH * len(flow.stages), (_MOST_GROWTH - 1) * sum(map(_work, flow.stages))
    while fruitless < _FRUITLESS_ROUNDS and (evictions := liveness.cheapest_evictions()):
        spare_work -= sum(eviction.work for eviction in evictions)
        count += sum(len(eviction.chain) for eviction in evictions)
        flow = _evicted(flow, evictions)
        if spare_work < 0 or len(flow.stages) > most_stages:
            return
        liveness = _Liveness(flow)
        fruitless += 1
        if liveness.peak <= (1 - _STEP / 2) * level.estimate:
            fruitless = 0
            yield (level := Rematerialized(replace(flow, namer=flow.namer.copy()), count, liveness.peak))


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
