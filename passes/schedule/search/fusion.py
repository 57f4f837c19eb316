"""The kernel level of the search: which consecutive nests are fused under one grid, and what that grid is.

It is dynamic programming. The cheapest way to run the first n nests is the cheapest kernel that ends at n, after the
cheapest way to reach that kernel's start. A target supplies the candidate kernels and their costs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from math import inf
from typing import Any, Generic, Protocol, TypeVar

from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.results.choices import KernelChoice
from ocannlc.passes.schedule.model import CpuModel, GpuModel
from ocannlc.passes.schedule.search.accesses import Bound
from ocannlc.passes.schedule.search.branch_and_bound import Best, Strategy, Tally
from ocannlc.passes.schedule.search.nests import Cost, Effects, FormedNest, KernelPlan, shared_axes

Model = TypeVar("Model", CpuModel, GpuModel)
Tallies = Mapping[Ref, Tally]


class Candidate(Protocol):
    """A kernel whose first nest and grid are decided. It may end before any of the nests numbered `ends`."""

    start: int
    ends: range

    def floor(self, end: int) -> float: ...

    def cycles(self, end: int, ceiling: float = inf) -> float:
        """The cost with each nest's cheapest tile. Past the ceiling it may give up, and return infinity."""

    def planned(self, end: int, cycles: float) -> KernelPlan: ...


class Outline(Protocol):
    """Candidates that are known to be legal. Most are only counted, and never priced."""

    def count_leaves(self) -> None:
        """Adds their nests' leaves to their tallies."""

    def priced(self) -> Iterable[Candidate]: ...


class FusionSearch(ABC, Generic[Model, Cost]):
    def __init__(
        self, nests: Sequence[FormedNest[Cost]], effects: Effects, model: Model, strategy: Strategy, tallies: Tallies
    ) -> None:
        self.nests, self.effects, self.strategy, self.tallies = nests, effects, strategy, tallies
        self.model: Model = model
        temporary = {nest.name for nest in nests} - effects.kept
        # For each stage that could live in scratch, the reader after which nothing needs it.
        self.last_reader = {name: n for n, nest in enumerate(nests) for name in nest.reads if name in temporary}

    @abstractmethod
    def candidates(self, start: int) -> Iterator[Outline]:
        """The legal kernels that begin with this nest."""

    @abstractmethod
    def floor(self, start: int = 0) -> float:
        """A lower bound for the nests from this one on."""

    @abstractmethod
    def as_chosen(self, choice: KernelChoice) -> KernelPlan:
        """All the nests as this one kernel, or else `Refuted`."""

    def is_scratch(self, nest: FormedNest[Cost], end: int) -> bool:
        """Whether a kernel that ends here holds all the readers of its nest."""
        return self.last_reader.get(nest.name, end) < end

    def sharing(self, start: int, axes: Bound) -> list[Bound]:
        """For as many nests from this one on as can share a grid along these axes of it, their own axes."""
        bounds, reason = shared_axes(self.nests[start : start + self.strategy.longest_kernel], axes, self.effects)
        self.tallies[self.nests[start].name].refuted += reason is not None
        return bounds

    def searched(self) -> list[KernelPlan]:
        return Kernels(self).plans()

    def as_one_kernel(self) -> list[KernelPlan]:
        """All the nests under each grid that they can share, the cheapest first."""
        end = len(self.nests)
        priced = (kernel for outline in self.candidates(0) for kernel in outline.priced())
        kernels = (kernel.planned(end, kernel.cycles(end)) for kernel in priced if end in kernel.ends)
        return sorted(kernels, key=lambda kernel: kernel.cycles)


class Kernels:
    """The legal kernels of a search. Their leaves join the tallies, whether or not any is ever scored.

    They refer to the search, so it does not hold them: that cycle would keep most of the search's garbage alive.
    """

    def __init__(self, search: FusionSearch[Any, Any]) -> None:
        self.search = search
        self._starting = [list(search.candidates(start)) for start in range(len(search.nests))]
        for outline in chain.from_iterable(self._starting):
            outline.count_leaves()

    def floor(self) -> float:
        return self.search.floor()

    def cheapest(self, ceiling: float = inf) -> float | None:
        """The cycles of the cheapest way to run all the nests, or None if no way beats the ceiling."""
        # For each count of nests that can be run within the ceiling: the cycles, and the last kernel with its own.
        reached, self._last_kernels = {0: 0.0}, dict[int, tuple[Candidate, float]]()
        search, growing = self.search, list[Candidate]()
        end: int

        def closed(kernel: Candidate, ceiling: float) -> Best[tuple[Candidate, float]]:
            # The slack keeps a tie, which sums in another order could lose.
            cycles = kernel.cycles(end, ceiling - reached[kernel.start] + 1)
            return None if cycles == inf else (reached[kernel.start] + cycles, (kernel, cycles))

        for end, nest in enumerate(search.nests, 1):
            for outline in self._starting[end - 1] if end - 1 in reached else ():
                growing += outline.priced()
            growing = [kernel for kernel in growing if end < kernel.ends.stop]
            branches = [(reached[kernel.start] + kernel.floor(end), kernel) for kernel in growing if end in kernel.ends]
            room = ceiling - search.floor(end)
            if found := search.strategy.cheapest(branches, closed, search.tallies[nest.name], room):
                reached[end], self._last_kernels[end] = found
        return reached.get(len(search.nests))

    def plans(self) -> list[KernelPlan]:
        self.cheapest()
        kernels, end = [], len(self.search.nests)
        while end:
            kernel, cycles = self._last_kernels[end]
            kernels.append(kernel.planned(end, cycles))
            end = kernel.start
        return kernels[::-1]
