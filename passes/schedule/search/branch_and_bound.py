"""Branch and bound over one node of a refinement tree. Every level of the scheduler is a call of `cheapest`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import TypeVar, cast

Branch = TypeVar("Branch")
Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., object])
Found = tuple[float, Result]
Best = Found[Result] | None
Branches = Sequence[tuple[float, Branch]]
"""Each branch with its floor, which no completion of it may beat."""
Solve = Callable[[Branch, float], Best[Result]]
"""The cheapest completion of a branch. It may give None instead of one that costs more than the ceiling."""

# A floor and its cost are summed in different orders.
_ROUNDING = 1 - 1e-9


def cached_method(method: Method) -> Method:
    """Keeps a method's results in its object, by its arguments. Many branches ask for the same costs."""
    name = f"_results_of_{method.__name__}"

    def cached(self: object, *arguments: object) -> object:
        if (results := getattr(self, name, None)) is None:
            setattr(self, name, results := {})
        if (result := results.get(arguments)) is None:
            result = results[arguments] = method(self, *arguments)
        return result

    return cast(Method, cached)


class Refuted(Exception):
    """A choice is not legal, whatever is chosen after it. The message says why."""


@dataclass(slots=True)
class Tally:
    """A leaf is a nest with everything decided. `expanded`, `fathomed` and `refuted` count subtrees."""

    leaves: int = 0
    scored: int = 0
    expanded: int = 0
    fathomed: int = 0
    refuted: int = 0

    def add(self, other: "Tally") -> None:
        self.leaves += other.leaves
        self.scored += other.scored
        self.expanded += other.expanded
        self.fathomed += other.fathomed
        self.refuted += other.refuted


class Strategy:
    """Visits branches from the lowest floor up, and stops when none can beat the best. Ties go to the first listed."""

    longest_kernel = 16
    revisits_sites = True

    def cheapest(
        self, branches: Branches[Branch], solve: Solve[Branch, Result], tally: Tally, ceiling: float = inf
    ) -> Best[Result]:
        best, rank = None, (ceiling, len(branches))
        tally.expanded += 1
        floors = [floor for floor, _ in branches]
        for visited, number in enumerate(sorted(range(len(floors)), key=floors.__getitem__)):
            if floors[number] * _ROUNDING > rank[0]:
                tally.fathomed += len(branches) - visited
                break
            if (found := solve(branches[number][1], rank[0])) and (found[0], number) < rank:
                best, rank = found, (found[0], number)
        return best


class Exhaustive(Strategy):
    """Prunes nothing, and checks every floor against the cheapest completion below it."""

    def cheapest(
        self, branches: Branches[Branch], solve: Solve[Branch, Result], tally: Tally, ceiling: float = inf
    ) -> Best[Result]:
        best: Best[Result] = None
        tally.expanded += 1
        for floor, branch in branches:
            if (found := solve(branch, inf)) is None or found[0] < floor * _ROUNDING:
                raise AssertionError(f"a floor of {floor} cycles lies above a completion of {found and found[0]}")
            best = found if best is None or found[0] < best[0] else best
        return best


class Rule(Strategy):
    """Takes the branch with the lowest floor and never goes back. Each nest is a kernel."""

    longest_kernel = 1
    revisits_sites = False

    def cheapest(
        self, branches: Branches[Branch], solve: Solve[Branch, Result], tally: Tally, ceiling: float = inf
    ) -> Best[Result]:
        return solve(min(branches, key=lambda pair: pair[0])[1], inf)
