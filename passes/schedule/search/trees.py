"""What the levels above kernels ask of the tree over consecutive nests, whatever the target."""

from collections.abc import Sequence
from math import inf
from typing import Protocol

from ocannlc.formats.results.choices import KernelChoice
from ocannlc.passes.schedule.cpu.grids import Bound
from ocannlc.passes.schedule.cpu.kernels import Planned
from ocannlc.passes.schedule.search.branch_and_bound import Found


class Tree(Protocol):
    def counted(self) -> "Tree":
        """Ready for `cheapest`, and with its leaves in the tallies."""

    def floor(self) -> float: ...

    def cheapest(self, ceiling: float = inf) -> Found[object] | None: ...

    def searched(self) -> list[Planned]: ...

    def as_one_kernel(self) -> list[Planned]: ...

    def as_chosen(self, choice: KernelChoice) -> Planned: ...

    def bounds_under(self, grid: Sequence[tuple[int, int]]) -> list[Bound]: ...
