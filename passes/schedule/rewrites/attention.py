"""Computes long attention a block of rows at a time, so that its memory is linear in the length.

A *square* has a cell for each pair of positions: the scores, which are a short product of two long activations, and
whatever maps compute from them row by row. A *sink* reduces a square along one of those axes and keeps the other.
Sinks that keep the same axis form a *band* with the squares that they need. The search makes each band one kernel, cut
along that axis, so a square exists only as a few rows in a task's scratch.

A sink that cannot join a band starts another, which computes its squares again. So a backward pass has a band of
queries for the gradient of Q, and a band of keys for those of K and V, unless they can accumulate in the first. Masks
are computed where they are read.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import MAX_STEPS, Apply, Load, Stage, reachable
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.symbolic import Count, surely, typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import followed_axes
from ocannlc.formats.ir.verifiers.resident import MOST_COLUMNS, suits
from ocannlc.formats.targets.matrix import Instruction, usable
from ocannlc.passes.common.stages import renamed
from ocannlc.passes.schedule.dataflow import BAND_ROWS, SHORT_ATTENTION, Band, Flow
from ocannlc.passes.schedule.model import CpuModel, GpuModel, product_cycles
from ocannlc.passes.schedule.rewrites.accumulating import as_accumulating, band_estimates, sums_over_queries
from ocannlc.passes.schedule.rewrites.inlining import Inliner

Squares = Mapping[Ref, tuple[int, ...]]
"""For each square, the long axes that it can be cut along: two, or one if its rows were joined or sliced."""


def _is_long(extent: Count, short: int) -> bool:
    return typical(extent) > BAND_ROWS and not surely(extent, short)


def _long_axes(shape: Shape, short: int) -> list[int]:
    return [n for n, extent in enumerate(shape) if _is_long(extent, short)]


def _made_of_weights(flow: Flow) -> set[Ref]:
    """The weights, and what follows from them alone, such as a training step's narrow copies."""
    found = {*flow.weights, *flow.constants()}
    for stage in flow.stages:
        found.update([stage.name] if found.issuperset(load.tensor for load in stage.loads) else ())
    return found


def _has_room(scores: Stage, unit: Instruction) -> bool:
    """Whether even a backward pass could be resident on this instruction."""
    most = MOST_COLUMNS if unit.pieces == 1 else MOST_COLUMNS // 2
    return suits(unit) and scores.dot is not None and prod(scores.dot.extents) <= most


def _fit_for_registers(flow: Flow) -> set[Ref]:
    """The products that a GPU could keep in registers, where even short attention gains by a band.

    So that a product of no attention is not taken for one, some power must have as many cells.
    """
    if not (isinstance(model := flow.model, GpuModel) and model.reorder):
        return set()
    powers = {s.type.cells for s in flow.stages if any(isinstance(x, Apply) and x.function == "exp" for x in s.body)}
    products = (s for s in flow.stages if s.dot and s.type.cells in powers)
    ways = ((stage, unit) for stage in products for unit in usable(stage, model.target, native=model.native))
    return {stage.name for stage, unit in ways if _has_room(stage, unit)}


def _score_axes(stage: Stage, weights: Collection[Ref], short: int, fit: Collection[Ref]) -> tuple[int, ...] | None:
    """If it is a short product of two activations: the long axis that each of them alone has."""
    if not stage.dot or stage.limit or _long_axes(stage.dot.extents, short):
        return None
    for operand in stage.dot.operands:
        steps = (stage.body[n] for n in reachable(stage.body, [operand]))
        if all(step.tensor in weights for step in steps if isinstance(step, Load)):
            return None
    left, right = (stage.varies[operand] for operand in stage.dot.operands)
    long = _long_axes(stage.shape, BAND_ROWS if stage.name in fit else short)
    sides = [[n for n in long if RESULT.axis(n) in own] for own in (left - right, right - left)]
    return tuple(sorted(side[-1] for side in sides)) if all(sides) else None


def readers_of_scores(flow: Flow) -> set[Ref]:
    """The reductions over long attention's scores and what maps make of them, however little has been fused yet."""
    weights, scores, found = _made_of_weights(flow), set[Ref](), set[Ref]()
    short = BAND_ROWS if (fit := _fit_for_registers(flow)) else SHORT_ATTENTION
    for stage in flow.stages:
        if not any(load.tensor in scores for load in stage.loads):
            if _score_axes(stage, weights, SHORT_ATTENTION, fit):
                scores.add(stage.name)
        elif stage.reduce:
            found.add(stage.name)
        elif len(_long_axes(stage.shape, short)) > 1:
            scores.add(stage.name)
    return found


def _follows(stage: Stage, axes: Mapping[Ref, int], *, by_terms: bool = False) -> set[tuple[int, ...] | None]:
    """For each load of one of these tensors, the stage's axis that runs along the tensor's."""
    loads = (load for load in stage.loads if load.tensor in axes)
    return {followed_axes(load, (axes[load.tensor],), stage if by_terms else None) for load in loads}


def _kept_axes(stage: Stage, squares: Squares, named: Mapping[Ref, Stage]) -> tuple[int, ...]:
    """The axes of a stage that run along all of a long axis of each square that it reads."""
    found = [
        {
            own[0]
            for axis in squares[load.tensor]
            if (own := followed_axes(load, (axis,))) and stage.shape[own[0]] == named[load.tensor].shape[axis]
        }
        for load in stage.loads
        if load.tensor in squares
    ]
    return tuple(sorted(set.intersection(*found)))


def squares_of(flow: Flow, short: int = SHORT_ATTENTION) -> Squares:
    """Those that need not be stored. One that is a result must be, and so must one that is read in any other way."""
    named, results, weights = {s.name: s for s in flow.stages}, flow.results(), _made_of_weights(flow)
    stored, fit = set[Ref](), _fit_for_registers(flow)
    while True:
        squares, known = dict[Ref, tuple[int, ...]](), len(stored)
        for stage in flow.stages:
            sources = {load.tensor for load in stage.loads if load.tensor in squares}
            axes = _kept_axes(stage, squares, named) if sources else _score_axes(stage, weights, short, fit) or ()
            is_joined = len(axes) == 1 and not stage.reduce and len(_long_axes(stage.shape, short)) > 1
            is_square = len(axes) == 2 or is_joined
            if is_square and stage.name not in results and stage.name not in stored:
                squares[stage.name] = axes
            elif is_square or len(axes) != 1 or stage.scatters:
                stored |= sources
        if len(stored) == known:
            return squares


def _with_masks_inlined(flow: Flow, squares: Squares) -> Flow:
    """A mask is a map with the two long axes of some square, of which each operand has only one."""
    pairs = {tuple(s.shape[n] for n in axes) for s in flow.stages if len(axes := squares.get(s.name, ())) == 2}
    masks, stages, results = dict[Ref, Stage](), list[Stage](), flow.results()
    for stage in flow.stages:
        inliner = Inliner(stage)
        for name in [name for name in inliner.loads if name in masks]:
            if inliner.can_take(masks[name], MAX_STEPS):
                inliner.take(masks[name])
        stages.append(stage := inliner.recorded_in(flow))
        if stage.reduce or stage.name in results or stage.name in squares:
            continue
        operands = [used for step, used in zip(stage.body, stage.varies, strict=True) if isinstance(step, Load)]
        extents = [Counter(stage.extents[name] for name in used) for used in operands]
        if any(need <= Counter(stage.shape) and not any(need <= x for x in extents) for need in map(Counter, pairs)):
            masks[stage.name] = stage
    return flow.with_stages(stages)


class _Bands:
    """Puts stages in order. Squares are left out until a sink needs them."""

    def __init__(self, flow: Flow, squares: Squares, accumulating: Collection[Ref] = ()) -> None:
        self.flow, self.squares, self.accumulating = flow, squares, accumulating
        self.named = {stage.name: stage for stage in flow.stages}
        self.done: list[Stage] = []
        self.bands: dict[Ref, Band] = {}
        # The open band, each member with the axis that it is cut along; and the stages that have come since.
        self.axes: dict[Ref, int] = {}
        self.waiting: dict[Ref, Stage] = {}

    def _needs(self, stage: Stage, axis: int) -> Iterator[tuple[Ref, int]]:
        """The squares that some rows of a stage need, each with its axis along those rows, and producers first."""
        wanted, order = [(stage, axis)], dict[tuple[Ref, int], None]()
        while wanted:
            reader, along = wanted.pop()
            for load in (load for load in reader.loads if load.tensor in self.squares):
                own = next(n for n in self.squares[load.tensor] if followed_axes(load, (n,), reader) == (along,))
                if (load.tensor, own) not in order:
                    order[load.tensor, own] = None
                    wanted.append((self.named[load.tensor], own))
        return ((name, n) for name in self.named for n in self.squares.get(name, ()) if (name, n) in order)

    def _join(self, members: list[tuple[Ref, int]]) -> bool:
        """Adds these to the open band, with the waiting stages that they need, if each reads only its own rows."""
        needed = {load.tensor for name, _ in members for load in self.named[name].loads}
        for name in reversed(self.waiting):
            needed.update(load.tensor for load in self.waiting[name].loads if name in needed)
        axes, before = dict(self.axes), list[Stage]()
        for stage in (stage for name, stage in self.waiting.items() if name in needed):
            if not (follows := _follows(stage, axes)):
                before.append(stage)
            elif len(follows) == 1 and (own := follows.pop()) and not stage.dot and not stage.scatters:
                axes[stage.name] = own[0]
            else:
                return False
        for name, axis in members:
            follows = _follows(self.named[name], axes, by_terms=name in self.accumulating)
            if axes.setdefault(name, axis) != axis or not follows <= {(axis,)}:
                return False
        if len({self.named[name].extents[self.named[name].axis(axis)] for name, axis in axes.items()}) > 1:
            return False
        self.done += before
        self.axes = axes
        self.waiting = {n: stage for n, stage in self.waiting.items() if n not in needed}
        return True

    def close(self) -> None:
        copies = {
            n: self.flow.name_for_copy(n, f"{n}_again") for n in self.axes if n in self.squares and n in self.bands
        }
        # Each is a new stage, so the search leaves it in one piece.
        members = [replace(renamed(self.named[name], copies)) for name in self.axes]
        for stage, axis in zip(members, self.axes.values(), strict=True):
            self.bands[stage.name] = Band(members[0].name, axis)
        self.done += [*members, *self.waiting.values()]
        self.axes, self.waiting = {}, {}

    def _sums_chunks(self, stage: Stage) -> bool:
        """Whether it only finishes the reductions of sinks that `lower` has cut into chunks."""
        members = [load for load in stage.loads if load.tensor in self.axes]
        is_chunked = (name.is_reduced for load in members for index in load.index[:1] for name in index.names())
        return not stage.dot and not stage.scatters and any(is_chunked)

    def members_for(self, stage: Stage) -> list[tuple[Ref, int]]:
        """A sink's squares and then itself, each with the axis to cut. It is empty for any other stage."""
        if stage.name in self.squares or not any(load.tensor in self.squares for load in stage.loads):
            return []
        (axis,) = (
            (len(stage.shape),) if stage.name in self.accumulating else _kept_axes(stage, self.squares, self.named)
        )
        return [*self._needs(stage, axis), (stage.name, axis)]

    def with_sinks_together(self) -> list[Stage]:
        """A sink waits for the next one that could share its band, unless that needs it. So do the sink's readers."""
        order = list(self.flow.stages)
        sinks = [(stage.name, set(band)) for stage in order if (band := self.members_for(stage))]
        for number, (name, members) in enumerate(sinks):
            partner = next((other for other, theirs in sinks[number + 1 :] if members & theirs), name)
            names = [stage.name for stage in order]
            between, waiting = slice(names.index(name), names.index(partner) + 1), {name}
            for stage in order[between]:
                waiting.update([stage.name] if any(load.tensor in waiting for load in stage.loads) else ())
            if partner not in waiting:
                order[between] = sorted(order[between], key=lambda stage: stage.name in waiting)
        return order

    def add(self, stage: Stage) -> None:
        if members := self.members_for(stage):
            if self.axes.keys().isdisjoint(name for name, _ in members) or not self._join(members):
                self.close()
                self.axes = dict(members)
            return
        own = next(iter(_follows(stage, self.axes)), None) if self._sums_chunks(stage) else None
        if not (own and self._join([(stage.name, own[0])])):
            self.waiting[stage.name] = stage


def _short_squares(flow: Flow) -> Squares:
    """Those of a CPU's shorter attention, if bands are chosen for it. They are seldom quicker there."""
    if not isinstance(flow.model, CpuModel) or not (squares := squares_of(flow, BAND_ROWS)):
        return {}
    scores = [stage for stage in flow.stages if stage.name in squares and stage.dot]
    # The product with the values takes as long again.
    cycles = dict.fromkeys(("stored", "bands"), 2 * sum(product_cycles(stage, flow.model) for stage in scores))
    problem = sorted({tuple(stage.typical.extents.values()) for stage in scores}), bool(flow.updates)
    return squares if flow.algorithms.choose(scores[0].name, problem, cycles, "stored") == "bands" else {}


def _banded(flow: Flow, squares: Squares, accumulating: Collection[Ref] = ()) -> Flow:
    bands = _Bands(flow, squares, accumulating)
    for stage in bands.with_sinks_together():
        if stage.name not in squares:
            bands.add(stage)
    bands.close()
    return replace(flow.with_stages(bands.done), bands=bands.bands)


def _able_to_accumulate(flow: Flow, squares: Squares) -> list[Stage]:
    """The sinks that sum over all the queries, of squares that some other sink takes by rows."""
    if not (able := sums_over_queries(flow, squares)):
        return []
    plain = _Bands(flow, squares)
    by_rows = {member for stage in flow.stages if stage.name not in able for member in plain.members_for(stage)}

    def shares_a_band(stage: Stage) -> bool:
        rows = {load.tensor: squares[load.tensor][0] for load in stage.loads if load.tensor in squares}
        terms = stage.extents[stage.axis(len(stage.shape))]
        is_whole = all(plain.named[name].shape[axis] == terms for name, axis in rows.items())
        is_by_terms = _follows(stage, rows, by_terms=True) == {(len(stage.shape),)}
        return is_whole and is_by_terms and not by_rows.isdisjoint(rows.items())

    return [stage for stage in flow.stages if stage.name in able and shares_a_band(stage)]


def _in_one_band(flow: Flow, squares: Squares) -> Flow | None:
    """With products that accumulate, if there are any and that is chosen."""
    if not (sinks := _able_to_accumulate(flow, squares)):
        return None
    # The other way must not see this one's names.
    flow = replace(flow, namer=flow.namer.copy(), inlined=dict(flow.inlined))
    parts = {stage.name: list(as_accumulating(stage, flow, squares)) for stage in sinks}
    stages = (part for stage in flow.stages for part in parts.get(stage.name, [stage]))
    flow = _banded(flow.with_stages(stages), squares, {product.name for product, *_ in parts.values()})
    cycles = band_estimates(flow, product_cycles(sinks[0], flow.model))
    problem = sorted({tuple(stage.extents.values()) for stage in sinks})
    chosen = flow.algorithms.choose(sinks[0].name, problem, cycles, min(cycles, key=cycles.__getitem__))
    return flow if chosen == "one-band" else None


def in_bands(flow: Flow) -> Flow:
    is_allowed = isinstance(flow.model, CpuModel) or flow.model.reorder
    if not is_allowed or not (squares := squares_of(flow) or _short_squares(flow)):
        return flow
    flow = _with_masks_inlined(flow, squares)
    return _in_one_band(flow, squares) or _banded(flow, squares)
