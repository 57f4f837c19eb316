"""What the search knows of a nest and of a kernel, on any target."""

from typing import Any, Generic, TypeVar

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.results.choices import Form, KernelChoice
from ocannlc.passes.schedule.search.accesses import Bound

Cost = TypeVar("Cost")


@frozen
class FormedNest(Generic[Cost]):
    """A nest whose form and layouts are decided. `reads` has the tensor of each load.

    `cost` is the target's own `NestCost`. Every target's has the nest's `layout`, `follows` and `granules`.
    """

    stage: Stage
    form: Form
    cost: Cost
    reads: tuple[Ref, ...]
    # The operand that is read in panels as wide as a tile.
    panelled: Ref | None = None

    @property
    def name(self) -> Ref:
        return self.stage.name


@frozen
class KernelPlan:
    """A kernel with everything decided. `floor` is its arithmetic alone, spread evenly over the threads."""

    choice: KernelChoice
    nests: tuple[FormedNest[Any], ...]
    bounds: tuple[Bound, ...]
    scratch: frozenset[Ref]
    tasks: int
    cycles: float
    floor: float
