"""Takes a GPU's long attention a few keys at a time, since shared memory cannot hold a whole row of scores.

    s[i0, i1] = ...                  ->    s_turn[i0, i1, i2] = ...    at the key 64*i0 + i2
    y[i0] = max(s[i0, k0])                 y_part[i0, i1] = max(s_turn[i0, i1, k0], over=[64])
                                           y[i0] = max(y_part[k0, i0])

A block takes the values of `i0` in turns, and holds only one turn's scores. What needs a whole row's result, as `exp`
needs the maximum, goes in a later loop of the same kernel, which computes the scores again. It needs numerics.reorder.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from ocannlc.formats.ir.affine import MAX_STEPS, Dot, Load, Reduce, Span, Stage, Step
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import neutral
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, axes, axis, named
from ocannlc.formats.ir.program import MAX_RANK
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import after_total
from ocannlc.passes.schedule.dataflow import Band, Flow
from ocannlc.passes.schedule.model import GpuModel
from ocannlc.passes.schedule.rewrites.attention import squares_of

_KEYS_IN_A_TURN = 64
_ADDED_STEPS = 12
_TURN, _OF_TURNS = RESULT.axis(0), REDUCED.axis(0)

Member = tuple[Stage, int, AxisName | None]
"""A stage, its axis that tasks cut, and its axis that a block takes in turns."""


class _Unfit(Exception):
    """A band reads its scores in some other way than key by key."""


class _Loop:
    """The stages of one pass over the keys. `along` has each square's axis of keys."""

    def __init__(self, flow: Flow, along: Mapping[Ref, int], length: int) -> None:
        self.flow, self.along, self.length, self.count = flow, along, length, -(-length // _KEYS_IN_A_TURN)
        self.names: dict[Ref, Ref] = {}

    def _copied(self, body: BodyBuilder, steps: Sequence[Step], at: dict[AxisName, Index], within: Index) -> int:
        """Adds steps whose key is the one at `within` in the turn."""
        turn = axis(_TURN, self.count)

        def rewritten(_: int, step: Step) -> int | None:
            if isinstance(step, Dot) and step.span:
                return body.add(replace(step, span=None))
            if not (isinstance(step, Load) and step.tensor in self.along):
                return None
            if step.index[keys := self.along[step.tensor]] != turn * _KEYS_IN_A_TURN + within:
                raise _Unfit
            index = (turn, *step.index[:keys], within, *step.index[keys + 1 :])
            return body.add(Load(step.dtype, self.names[step.tensor], index))

        return body.copy(steps, at, rewritten, root=len(steps) - 1)

    def square(self, stage: Stage) -> Stage:
        keys, body = self.along[stage.name], BodyBuilder()
        shape = (self.count, *stage.shape[:keys], _KEYS_IN_A_TURN, *stage.shape[keys + 1 :])
        turn, *cell = axes(RESULT, shape)
        within, cell[keys] = cell[keys], turn * _KEYS_IN_A_TURN + cell[keys]
        self.names[stage.name] = self.flow.name_for_copy(stage.name, f"{stage.name}_turn")
        return Stage(
            self.names[stage.name], shape, body.finish(self._copied(body, stage.body, named(RESULT, cell), within))
        )

    def part(self, sink: Stage) -> tuple[Stage, Index]:
        """One turn's share of a sink's reduction; and the sink's own index of the keys."""
        reduce, load = sink.reduce, next(load for load in sink.loads if load.tensor in self.along)
        key = load.index[self.along[load.tensor]].sole_axis()
        if not isinstance(reduce, Reduce | Dot) or reduce.limit or not key or key.extent != self.length:
            raise _Unfit
        shape, body, within = (self.count, *sink.shape), BodyBuilder(), axis(key.name, _KEYS_IN_A_TURN)
        turn, *cell = axes(RESULT, shape)
        at = named(RESULT, cell) | {key.name: turn * _KEYS_IN_A_TURN + within}
        idle = body.const(reduce.dtype, neutral(reduce.reduction, reduce.dtype))
        terms = (self._copied(body, sink.body[: operand + 1], at, within) for operand in reduce.operands)
        first, *others = (body.guarded([(at[key.name], self.length)], term, idle) for term in terms)
        extents = tuple(_KEYS_IN_A_TURN if n == key.name.number else size for n, size in enumerate(reduce.extents))
        if isinstance(reduce, Dot):
            total = body.add(Dot(reduce.dtype, (first, others[0]), extents))
        else:
            total = body.add(Reduce(reduce.dtype, reduce.reduction, first, extents))
        return Stage(self.flow.namer(f"{sink.name}_part"), shape, body.finish(total)), axis(key.name, self.length)

    def total(self, sink: Stage, part: Stage, key: Index, name: Ref) -> Stage:
        """Its span, if the sink has one, is in turns."""
        assert sink.reduce
        body, turn, span = BodyBuilder(), axis(_OF_TURNS, self.count), None
        if sink.span and sink.span.index == key:
            first, end = (body.copy(sink.body, {}, root=step) for step in (sink.span.first, sink.span.end))
            size, end = (
                body.const(DType.I64, _KEYS_IN_A_TURN),
                body.apply("add", end, body.const(DType.I64, _KEYS_IN_A_TURN - 1)),
            )
            span = Span(turn, body.apply("div", first, size), body.apply("div", end, size))
        term = body.add(Load(part.dtype, part.name, (turn, *axes(RESULT, sink.shape))))
        return Stage(
            name,
            sink.shape,
            body.finish(body.add(Reduce(part.dtype, sink.reduce.reduction, term, (self.count,), span=span))),
        )


def _in_loops(flow: Flow, members: Sequence[Stage], along: Mapping[Ref, int]) -> Iterator[Member]:
    """Each sink joins the first loop that can have its operands. All else runs as soon as it can, between the loops."""
    rows, results = {stage.name: flow.bands[stage.name].axis for stage in members}, flow.results()
    (length, *others) = {stage.shape[along[stage.name]] for stage in members if stage.name in along}
    if others or any(len(s.extents) >= MAX_RANK or len(s.body) > MAX_STEPS - _ADDED_STEPS for s in members):
        raise _Unfit
    waiting, missing = list(members), set(rows)

    def is_ready(stage: Stage, steps: Sequence[int] | frozenset[int]) -> bool:
        return missing.isdisjoint(step.tensor for n in steps if isinstance(step := stage.body[n], Load))

    while waiting:
        sinks = []
        for stage in list(waiting):
            is_sink = stage.name not in along and any(load.tensor in along for load in stage.loads)
            if is_ready(stage, stage.term_steps if is_sink else range(len(stage.body))):
                waiting.remove(stage)
                if is_sink:
                    sinks.append(stage)
                    continue
                missing.remove(stage.name)
                yield from [] if stage.name in along else [(stage, rows[stage.name], None)]
        needed, loop = {load.tensor for sink in sinks for load in sink.loads}, _Loop(flow, along, length)
        for stage in reversed(members):
            needed.update(load.tensor for load in stage.loads if stage.name in needed and stage.name in along)
        squares = (stage for stage in members if stage.name in needed and stage.name in along)
        yield from ((loop.square(stage), rows[stage.name] + 1, _TURN) for stage in squares)
        parts = [loop.part(sink) for sink in sinks]
        yield from ((part, rows[sink.name] + 1, _TURN) for sink, (part, _) in zip(sinks, parts, strict=True))
        for sink, (part, key) in zip(sinks, parts, strict=True):
            is_final = sink.body[-1] is sink.reduce and sink.name not in results
            total = loop.total(sink, part, key, sink.name if is_final else flow.namer(f"{sink.name}_total"))
            yield total, rows[sink.name], _OF_TURNS
            missing -= {total.name}
            waiting += [] if is_final else [after_total(sink, total.name)]
        waiting.sort(key=lambda stage: list(rows).index(stage.name))


def with_keys_in_turns(flow: Flow) -> Flow:
    if not (isinstance(flow.model, GpuModel) and flow.bands):
        return flow
    squares, stages, bands = squares_of(flow), list[Stage](), dict[Ref, Band]()
    for first, run in groupby(flow.stages, lambda stage: stage.name in flow.bands and flow.bands[stage.name].first):
        members = list(run)
        others = {
            s.name: {*squares[s.name]} - {flow.bands[s.name].axis} for s in members if first and s.name in squares
        }
        try:
            if not others or not all(others.values()):
                raise _Unfit
            made = list(_in_loops(flow, members, {name: axis for name, (axis,) in others.items()}))
        except _Unfit:
            stages += members
            continue
        stages += (stage for stage, _, _ in made)
        bands |= {stage.name: Band(made[0][0].name, rows, turn) for stage, rows, turn in made}
    return replace(flow.with_stages(stages), bands=bands)
