"""Builds the bodies of affine stages, sharing equal steps and dropping guards that always hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Apply, Body, Const, Dot, Load, Position, Reduce, Scatter, Step, Within, inputs
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.functions import COMPARISONS
from ocannlc.formats.ir.indexing.axes import LOOKUP, AxisName
from ocannlc.formats.ir.indexing.index import Index, axis
from ocannlc.formats.ir.indexing.symbolic import Formula

Guard = tuple[Index, int]
Replacer = Callable[[int, Step], int | None]
"""Takes a step's old position and its copy, and gives the position of its replacement, or None to keep it."""


def _rewired(step: Step, moved: Mapping[int, int], axes: Mapping[AxisName, Index]) -> Step:
    match step:
        case Apply():
            return Apply(step.dtype, step.function, tuple(map(moved.__getitem__, step.operands)))
        case Load():
            return step.at(axes) if axes else step
        case Const():
            return step
        case affine.IndexValue() | Within():
            return replace(step, index=step.index.substitute(axes))
        case Position(operand, extent):
            return Position(moved[operand], extent)
        case Scatter():
            return replace(step, term=moved[step.term], into=moved[step.into], onto=moved[step.onto])
        case Reduce(limit=limit, span=span) | Dot(limit=limit, span=span):
            limit = limit and affine.Limit(limit.index.substitute(axes), moved[limit.bound])
            span = span and affine.Span(span.index.substitute(axes), moved[span.first], moved[span.end])
            if isinstance(step, Reduce):
                return replace(step, term=moved[step.term], limit=limit, span=span)
            left, right = step.operands
            groups = step.groups and affine.Groups(moved[step.groups.start], moved[step.groups.scale])
            return replace(step, operands=(moved[left], moved[right]), limit=limit, span=span, groups=groups)


class BodyBuilder:
    """A body under construction. A value is an `int`: the position in `steps` of the step that computes it."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._positions: dict[object, int] = {}

    def add(self, step: Step) -> int:
        # By its text, because 0.0 equals -0.0 and NaN does not equal itself.
        key = (step.dtype, repr(step.value)) if isinstance(step, Const) else step
        position = self._positions.setdefault(key, len(self.steps))
        if position == len(self.steps):
            self.steps.append(step)
        return position

    def const(self, dtype: DType, value: Number) -> int:
        if isinstance(value, Formula):
            return self.cast(self.add(affine.IndexValue(Index((), value))), dtype)
        return self.add(Const(dtype, dtype.convert(value)))

    def apply(self, function: str, *operands: int) -> int:
        dtype = DType.BOOL if function in COMPARISONS else self.steps[operands[-1]].dtype
        return self.add(Apply(dtype, function, operands))

    def cast(self, value: int, dtype: DType) -> int:
        return value if self.steps[value].dtype is dtype else self.add(Apply(dtype, "cast", (value,)))

    def position(self, value: int, extent: int) -> Index:
        return axis(LOOKUP.axis(self.add(Position(value, extent))), extent)

    def guarded(self, guards: Iterable[Guard], value: int, otherwise: int) -> int:
        """`value` where every index is within its extent."""
        condition = None
        for index, extent in dict.fromkeys(guards):
            if not index.is_within(extent):
                holds = self.add(Within(index, extent))
                condition = holds if condition is None else self.apply("and", condition, holds)
        return value if condition is None else self.apply("where", condition, value, otherwise)

    def redirect(self, position: int, value: int) -> None:
        """Make a step stand for another, even a later one. `finish` puts them in order."""
        self.steps[position] = Apply(self.steps[value].dtype, "cast", (value,))

    def copy(
        self,
        body: Sequence[Step],
        axes: Mapping[AxisName, Index],
        rewrite: Replacer = lambda position, step: None,
        root: int | None = None,
    ) -> int:
        """Add another body with its axes substituted. With a `root`, only what that step needs is added."""
        order = range(len(body)) if root is None else affine.reachable(body, [root])
        return self._copy(body, order, dict(axes), rewrite)

    def _copy(self, body: Sequence[Step], order: Sequence[int], axes: dict[AxisName, Index], rewrite: Replacer) -> int:
        moved: dict[int, int] = {}
        for position in order:
            step = _rewired(body[position], moved, axes)
            is_cast = isinstance(step, Apply) and step.function == "cast"
            is_alias = is_cast and self.steps[inputs(step)[0]].dtype is step.dtype
            replacement = inputs(step)[0] if is_alias else rewrite(position, step)
            moved[position] = self.add(step) if replacement is None else replacement
            if isinstance(step, Position):
                axes[LOOKUP.axis(position)] = axis(LOOKUP.axis(moved[position]), step.extent)
        return moved[order[-1]]

    def _visit(self, position: int, order: dict[int, None]) -> None:
        if position not in order:
            for operand in inputs(self.steps[position]):
                self._visit(operand, order)
            order[position] = None

    def finish(self, result: int) -> Body:
        """The steps that `result` needs, depth first, so that equal expressions have equal bodies."""
        order: dict[int, None] = {}
        self._visit(result, order)
        ordered = BodyBuilder()
        ordered._copy(self.steps, list(order), {}, lambda position, step: None)
        return tuple(ordered.steps)
