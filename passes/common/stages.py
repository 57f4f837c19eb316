"""Builds affine stages: a list of new ones, or an edited copy of one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ocannlc.formats.ir.affine import Apply, Dot, Load, Reduce, Stage, Step
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, axes
from ocannlc.formats.ir.program import Shape, Types
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.shaped import Access

Kind = TypeVar("Kind", bound=Step)


class Stages:
    def __init__(self, types: Types, fresh: Namer) -> None:
        self.types, self.fresh = types, fresh
        self.made: list[Stage] = []
        # Narrow weights, widened. These are no stages, so no schedule can store them: each reader widens what it loads.
        self.widenings: dict[Ref, Ref] = {}

    def add(self, name: Ref, shape: Shape, body: BodyBuilder, result: int) -> Ref:
        self.made.append(Stage(name, shape, body.finish(result)))
        self.types[name] = self.made[-1].type
        return name

    def load(self, body: BodyBuilder, tensor: Ref, index: Sequence[Index]) -> int:
        kind = self.types[tensor]
        if tensor in self.widenings:
            return body.cast(self.load(body, self.widenings[tensor], index), kind.dtype)
        return body.add(Load(kind.dtype, tensor, tuple(index))) if kind.cells else body.const(kind.dtype, 0)

    def read(self, body: BodyBuilder, access: Access, at: Mapping[AxisName, Index]) -> int:
        """An access, with these values for its loops."""
        return self.load(body, access.tensor, [index.substitute(at) for index in access.index])


def with_replaced(stage: Stage, kind: type[Kind], replacement: Callable[[BodyBuilder, Kind], int | None]) -> Stage:
    """The stage with each step of this kind replaced by the one that `replacement` adds, or kept if it gives None."""
    builder = BodyBuilder()
    last = builder.copy(stage.body, {}, lambda _, step: replacement(builder, step) if isinstance(step, kind) else None)
    return replace(stage, body=builder.finish(last))


def after_total(stage: Stage, total: Ref) -> Stage:
    """The stage with its reduction loaded from a tensor of its own shape."""
    cell = axes(RESULT, stage.shape)
    return with_replaced(
        stage, Dot if stage.dot else Reduce, lambda body, step: body.add(Load(step.dtype, total, cell))
    )


def renamed(stage: Stage, names: Mapping[Ref, Ref]) -> Stage:
    """The stage with these names for itself and its operands. Names that are not given stay."""
    if stage.name not in names and not any(load.tensor in names for load in stage.loads):
        return stage
    body = (Load(s.dtype, names.get(s.tensor, s.tensor), s.index) if isinstance(s, Load) else s for s in stage.body)
    return Stage(names.get(stage.name, stage.name), stage.shape, tuple(body))


def side_by_side(stage: Stage, parts: Sequence[int], address: Callable[[int], Index | None]) -> Ref | None:
    """The tensor of which these steps load consecutive cells, if they do. A load that needs a guard has no address."""
    loads = [step for part in parts if isinstance(step := stage.body[part], Load)]
    if len(loads) < len(parts) or len({load.tensor for load in loads}) > 1 or (first := address(parts[0])) is None:
        return None
    return loads[0].tensor if all(address(part) == first + n for n, part in enumerate(parts)) else None


def is_costly(step: Step) -> bool:
    """Whether it is a long chain of arithmetic."""
    return isinstance(step, Apply) and step.function in ("exp", "log", "tanh", "erf", "sigmoid")
