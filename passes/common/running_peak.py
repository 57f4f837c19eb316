"""Joins a resident kernel's pass for a softmax's maximum to the pass that follows, which has the same scores.

    m = max(s[k])                  ->    for each turn:  m' = max(m, s[turn])
    y = sum(exp(s[k] - m) * v[k])                        y = y * exp(m - m') + sum(exp(s[turn] - m') * v[turn])

That holds for any total whose terms are in proportion to `exp(s - m)`. The cost model and the generator share it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from ocannlc.formats.ir.affine import Apply, Const, Dot, Load, Reduce, Stage, Step, Within, inputs
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axis
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Kernel, Nest
from ocannlc.formats.ir.verifiers.resident import axes_of
from ocannlc.passes.common.stages import renamed


class Pass(NamedTuple):
    """A loop of turns, or a nest alone. If it finds a `peak` as it goes, the `scaled` totals follow that."""

    nests: list[Nest]
    peak: Ref | None = None
    scaled: frozenset[Ref] = frozenset()


class _Role(Enum):
    """How a value depends on the peak."""

    FREE = "not at all"
    SCORE = "not at all, and the peak is the greatest of these"
    PEAK = "it is the peak"
    GAP = "it is a score less the peak"
    POWER = "it is in proportion to the power of a gap"
    OTHER = "in some other way"


def _without_guard(stage: Stage, step: Step) -> Step:
    """What a step is, but for the guard of a short last turn. A model's own mask may hide a whole turn, or row."""
    if not (isinstance(step, Apply) and step.function == "where"):
        return step
    guard, kept, _ = (stage.body[number] for number in step.operands)
    earlier = {RESULT.axis(0): axis(RESULT.axis(0), max(stage.shape[0] - 1, 1))}
    return kept if isinstance(guard, Within) and guard.index.substitute(earlier).is_within(guard.extent) else step


def _role(step: Step, stage: Stage, roles: Sequence[_Role], named: Mapping[Ref, _Role]) -> _Role:
    given = [roles[number] for number in inputs(step)]
    bound = [role for role in given if role not in (_Role.FREE, _Role.SCORE)]
    match step, given:
        case Load(), _ if not bound:
            return named.get(step.tensor, _Role.FREE)
        case _ if not bound:
            return _Role.FREE
        case Apply(DType.F32, "sub"), [_Role.SCORE, _Role.PEAK]:
            return _Role.GAP
        case Apply(_, "exp"), [_Role.GAP]:
            return _Role.POWER
        case Apply(_, "where", (_, _, fill)), [_, _Role.POWER, _] if stage.body[fill] == Const(step.dtype, 0):
            return _Role.OTHER if _without_guard(stage, step) is step else _Role.POWER
        case Apply(_, "mul" | "cast") | Dot() | Reduce(_, "sum"), _ if bound == [_Role.POWER] and step.dtype.is_float:
            return _Role.POWER
    return _Role.OTHER


def _role_of(stage: Stage, named: Mapping[Ref, _Role]) -> _Role:
    roles: list[_Role] = []
    for step in stage.body:
        roles.append(_role(step, stage, roles, named))
    return roles[-1]


def _joined(first: Sequence[Nest], second: Sequence[Nest]) -> Pass | None:
    if not (len(first) > 2 and first[-2].is_per_turn and second[0].turn):
        return None
    *squares, part, peak = first
    names = {one.stage.name: other.stage.name for one, other in zip(squares, second, strict=False)}
    if [renamed(nest.stage, names) for nest in squares] != [nest.stage for nest in second[: len(squares)]]:
        return None
    part, scores = replace(part, stage=renamed(part.stage, names)), second[len(squares) - 1].stage.name
    reduce = part.stage.body[-1]
    if not (isinstance(reduce, Reduce) and reduce.reduction == "max") or axes_of(part).columns:
        return None
    term = _without_guard(part.stage, part.stage.body[reduce.term])
    if not (isinstance(term, Load) and term.tensor == scores):
        return None
    roles, rest = {scores: _Role.SCORE, peak.stage.name: _Role.PEAK}, second[len(squares) :]
    for nest in rest:
        roles[nest.stage.name] = _role_of(nest.stage, roles)
    totals = {nest.stage.name: roles[nest.stage.name] for nest in rest if not nest.is_per_turn}
    if not {*totals.values()} <= {_Role.FREE, _Role.POWER}:
        return None
    scaled = frozenset(name for name, role in totals.items() if role is _Role.POWER)
    return Pass([*second[: len(squares)], part, *rest, peak], peak.stage.name, scaled)


def passes_of(kernel: Kernel) -> Iterator[Pass]:
    loops = kernel.loops()
    while loops:
        loop = loops.pop(0)
        if loops and (joined := _joined(loop, loops[0])):
            del loops[0]
            yield joined
        else:
            yield Pass(loop)
