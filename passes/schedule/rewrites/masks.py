"""Gives products the spans that a softmax's mask leaves them, as in causal, windowed or padded attention.

The mask is whatever remains of the scores without their product, so it may be a constant, a weight or an input. Where
it hides a score, the exponential is zero, and so is whatever that multiplies. New stages find the ends of each row.
It needs numerics.reorder, because a NaN in a hidden key or value may then be skipped.

    y = dot(p[i0, k0], v[k0, i1])    ->    y = dot(p[i0, k0], v[k0, i1], span=[k0, first[i0], end[i0]])
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from ocannlc.formats.ir.affine import MAX_STEPS, Apply, Const, Dot, IndexValue, Load, Reduce, Span, Stage, Step, inputs
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, axis, named, names_in
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import Stages, with_replaced
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.attention import readers_of_scores
from ocannlc.passes.schedule.rewrites.softmax import score_below_peak

# Minus infinity, or the least float in its place.
_HIDDEN = -1e30
# Shorter rows have too few register tiles to skip any.
_SHORTEST_ROW = 32
# A CPU's plain sum or maximum gains only on longer ones. A GPU skips a turn only if all its reductions can.
_SHORTEST_PLAIN_ROW = 512
_ADDED_STEPS = 12
# Functions, each with an operand that it is affine in.
_AFFINE = {("cast", 0), ("neg", 0), ("div", 0), ("where", 1), ("where", 2), *product(("add", "sub", "mul"), (0, 1))}

Shown = Load
"""A boolean that is false only where a value is zero."""


def _at(load: Load, index: tuple[Index, ...]) -> Load:
    """A load in a stage, as seen by whatever reads that stage at this index."""
    return load.at(named(RESULT, index))


def _is_product(stage: Stage | None) -> bool:
    return bool(stage and stage.dot and not stage.limit)


def _is_affine_in(stage: Stage, source: int) -> bool:
    touched = {source}
    for number, step in enumerate(stage.body):
        if used := [n for n, operand in enumerate(inputs(step)) if operand in touched]:
            function = step.function if isinstance(step, Apply) else "add" if step is stage.reduce else ""
            if len(used) > 1 or (function, used[0]) not in _AFFINE:
                return False
            touched.add(number)
    return True


class _Masks:
    def __init__(self, flow: Flow) -> None:
        self.named = {stage.name: stage for stage in flow.stages}
        self.constants, self.readers = flow.constants(), flow.readers()
        self.stages = Stages(flow.types(), flow.namer)
        # Layers with one mask share these.
        self._added: dict[object, Ref] = {}
        # For each boolean, the axis that its softmax runs along.
        self.keys: dict[Ref, int] = {}
        self.zeros: dict[Ref, Shown] = {}
        self.scores: dict[Ref, Shown] = {}
        # For each product whose cells are not all needed, those that are.
        self.needed: dict[Ref, Shown] = {}
        self.crosswise: dict[Ref, tuple[Ref, Ref]] = {}

    def _add(self, name: str, shape: Shape, body: BodyBuilder, result: int) -> Ref:
        if (key := (shape, repr(body.finish(result)))) not in self._added:
            self._added[key] = self.stages.add(self.stages.fresh(name), shape, body, result)
        return self._added[key]

    def _along(self, shown: Ref, dimension: int, suffix: str, reduction: Reduction) -> Ref:
        """The first true cell of each row, or the one after the last."""
        shape, body = self.stages.types[shown].shape, BodyBuilder()
        rows, term = (*shape[:dimension], 1, *shape[dimension + 1 :]), axis(REDUCED.axis(0), shape[dimension])
        holds = self.stages.load(body, shown, [term if n == dimension else i for n, i in enumerate(axes(RESULT, rows))])
        index, otherwise = (term, shape[dimension]) if reduction == "min" else (term + 1, 0)
        place = body.cast(body.add(IndexValue(index)), DType.I32)
        value = body.apply("where", holds, place, body.const(DType.I32, otherwise))
        extreme = body.add(Reduce(DType.I32, reduction, value, (shape[dimension],)))
        return self._add(f"{shown}_{suffix}", rows, body, extreme)

    def _mask_of(self, scores: Stage, key: int) -> Shown | None:
        sources = [
            (number, step)
            for number, step in enumerate(scores.body)
            if isinstance(step, Load) and _is_product(self.named.get(step.tensor))
            if self.named[step.tensor].type.cells == scores.type.cells
        ]
        if scores.reduce or len(sources) != 1 or len(scores.body) > MAX_STEPS - _ADDED_STEPS:
            return None
        ((source, load),), body = sources, BodyBuilder()
        mask = body.copy(scores.body, {}, lambda n, step: body.const(step.dtype, 0) if n == source else None)
        hidden = body.apply("le", body.cast(mask, scores.dtype.widened), body.const(scores.dtype.widened, _HIDDEN))
        result = body.apply("not", hidden)
        unmasked = replace(scores, body=body.finish(result))
        shape = tuple(size if RESULT.axis(n) in unmasked.varies[-1] else 1 for n, size in enumerate(scores.shape))
        is_cheap = typical(prod(shape) - scores.type.cells) < 0 or all(
            x.tensor in self.constants for x in unmasked.loads
        )
        if typical(shape[key]) < _SHORTEST_ROW or not is_cheap or not _is_affine_in(scores, source):
            return None
        given, body = self._add(f"{scores.name}_unmasked", shape, body, result), BodyBuilder()
        # A row that is hidden whole has a softmax of its own kind, which is left to the ordinary arithmetic.
        cell = axes(RESULT, shape)
        end = self.stages.load(body, self._along(given, key, "end", "max"), (*cell[:key], ZERO, *cell[key + 1 :]))
        either = body.apply("or", self.stages.load(body, given, cell), body.apply("eq", end, body.const(DType.I32, 0)))
        shown = Load(DType.BOOL, self._add(f"{scores.name}_shown", shape, body, either), cell)
        self.keys[shown.tensor] = key
        moved = _seen_from(load, shown, self.named[load.tensor].shape)
        if moved and self.readers[load.tensor] == [scores.name]:
            self.needed[load.tensor] = moved
        return shown

    def _softmax(self, stage: Stage, difference: int) -> Shown | None:
        """Where `exp` of this step may be more than zero, if it is a score less the greatest of its row."""
        if not (found := score_below_peak(stage, difference, self.named)):
            return None
        score, key = found
        shown = self._mask_of(self.named[score.tensor], key)
        self.scores |= {score.tensor: shown} if shown else {}
        return shown and _at(shown, score.index)

    def of_peak(self, stage: Stage) -> Shown | None:
        """The terms that can be the greatest, if the stage is the maximum of some scores."""
        match stage.reduce:
            case Reduce(reduction="max", term=term) if isinstance(load := stage.body[term], Load):
                return _at(self.scores[load.tensor], load.index) if load.tensor in self.scores else None
        return None

    def steps(self, stage: Stage) -> list[Shown | None]:
        """For each step, where it may be other than zero, if that is known."""
        found: list[Shown | None] = []
        for step in stage.body:
            shown, known = None, [found[operand] for operand in inputs(step)]
            match step:
                case Load(tensor=tensor, index=index) if tensor in self.zeros:
                    shown = _at(self.zeros[tensor], index)
                case Apply(_, "exp", (operand,)):
                    shown = self._softmax(stage, operand)
                case Apply(_, "mul"):
                    shown = known[0] or known[1]
                case Apply(_, "div" | "neg" | "cast"):
                    shown = known[0]
                case Apply(_, "where", (test, _, x)) if stage.body[test] == Apply(DType.BOOL, "ne", (x, x)):
                    shown = known[2]
                case Apply(_, "add" | "sub" | "where", operands):
                    parts = {found[n] for n in operands[-2:] if stage.body[n] != Const(step.dtype, 0)}
                    shown = parts.pop() if len(parts) == 1 else None
            found.append(None if shown and any(name.is_lookup for name in names_in(shown.index)) else shown)
        return found

    def _ends(self, shown: Ref, dimension: int) -> tuple[Ref, Ref]:
        return self._along(shown, dimension, "first", "min"), self._along(shown, dimension, "end", "max")

    def spanned(self, stage: Stage, shown: Shown, dimension: int) -> Stage:
        ends = self._ends(shown.tensor, dimension)
        if dimension != (keys := self.keys[shown.tensor]):
            self.crosswise[ends[0]] = self._ends(shown.tensor, keys)
        row = (*shown.index[:dimension], ZERO, *shown.index[dimension + 1 :])

        def with_span(body: BodyBuilder, dot: Step) -> int:
            assert isinstance(dot, Dot | Reduce)
            first, end = (body.cast(self.stages.load(body, tensor, row), DType.I64) for tensor in ends)
            return body.add(replace(dot, span=Span(shown.index[dimension], first, end)))

        return with_replaced(stage, Dot if stage.dot else Reduce, with_span)


def _seen_from(load: Load, shown: Shown, shape: Shape) -> Shown | None:
    """`shown`, restated in the axes of the tensor that `load` reads."""
    sole = ((index.sole_axis(), own) for index, own in zip(load.index, axes(RESULT, shape), strict=True))
    values = {found.name: own for found, own in sole if found}
    return shown.at(values) if names_in(shown.index) <= values.keys() else None


def _needed_by(readers: Iterable[tuple[Stage, Shown | None]], source: Stage) -> Shown | None:
    """The cells of a product that matter, if each of its readers multiplies the others by zero."""
    found = {
        _seen_from(step, shown, source.shape) if shown and _is_affine_in(reader, number) else None
        for reader, shown in readers
        for number, step in enumerate(reader.body)
        if isinstance(step, Load) and step.tensor == source.name
    }
    return found.pop() if len(found) == 1 else None


def _in_order(stages: Sequence[Stage], added: Iterable[Stage]) -> Iterator[Stage]:
    """The stages in their order, with each added one just before its first reader."""
    waiting, stack = {stage.name: stage for stage in (*stages, *added)}, list(reversed(stages))
    while stack:
        if missing := [waiting[x.tensor] for x in stack[-1].loads if x.tensor in waiting]:
            stack += missing
        elif waiting.pop((stage := stack.pop()).name, None):
            yield stage


def with_spans(flow: Flow) -> Flow:
    on_cpu = isinstance(flow.model, CpuModel)
    if not (flow.model.reorder and (on_cpu or readers_of_scores(flow))):
        return flow
    shortest = _SHORTEST_PLAIN_ROW if on_cpu else _SHORTEST_ROW
    masks, results, terms = _Masks(flow), flow.results(), dict[Ref, Shown | None]()
    for stage in flow.stages:
        found, last = masks.steps(stage), stage.body[-1]
        if isinstance(last, Reduce | Dot) and last.reduction == "sum":
            terms[stage.name] = next(filter(None, (found[operand] for operand in last.operands)), None)
        elif found[-1] and not stage.reduce:
            terms[stage.name] = masks.zeros[stage.name] = found[-1]

    # A softmax that no product reads is a classifier's, and its "mask" a bias.
    mixed = {shown.tensor for name, shown in terms.items() if shown and _is_product(masks.named[name])}

    def narrowed(stage: Stage) -> Stage:
        if not stage.reduce or stage.limit or len(stage.body) > MAX_STEPS - _ADDED_STEPS:
            return stage
        shown = terms.get(stage.name) or masks.of_peak(stage)
        if not stage.dot:
            key = shown.index[masks.keys[shown.tensor]] if shown and shown.tensor in mixed else ZERO
            is_long = key.stride(REDUCED.axis(0)) == 1 and typical(key.bounds()[1]) >= shortest
            if not is_long or len(stage.reduce.extents) > 1:
                return stage
        if shown:
            summed = [n for n, index in enumerate(shown.index) if any(name.is_reduced for name in index.names())]
            return masks.spanned(stage, shown, summed[0]) if len(summed) == 1 else stage
        readers = ((masks.named[name], terms.get(name)) for name in masks.readers[stage.name])
        shown = None if stage.name in results else masks.needed.get(stage.name) or _needed_by(readers, stage)
        return masks.spanned(stage, shown, masks.keys[shown.tensor]) if shown and shown.tensor in mixed else stage

    if not mixed:
        return flow
    stages = _in_order(list(map(narrowed, flow.stages)), masks.stages.made)
    return replace(flow.with_stages(stages), crosswise=masks.crosswise)
