"""Inlining, and the fixed rule for it. The reader of an inlined reduction becomes its epilogue.

    z = dot(x[i0, k0], w[i1, k0])    ->    total = dot(x[i0, k0], w[i1, k0])
    y = max(z[i0, i1], 0.0)                y = max(total, 0.0)

A map, which is a stage with no reduction, is inlined where computing it again costs less than storing it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import MAX_STEPS, Load, Stage, indices
from ocannlc.formats.ir.body import BodyBuilder, Guard
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes, named, names_in
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.program import Types
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import is_costly
from ocannlc.passes.schedule.dataflow import Flow, is_inside, is_quad
from ocannlc.passes.schedule.model import GpuModel, operations

# Leaves room for an epilogue's reduction, and for the guards that inlining adds.
_MOST_STEPS = MAX_STEPS * 3 // 5
# In a chain of reshapes and transposes, each multiplies the size of an index. One that would pass this is stored.
_LARGEST_INDEX = 32
STORE = 2
_GUARD = 4
# What an operation and a store are worth there, in loads. Its arithmetic is far quicker than its memory.
_ON_A_GPU = (1 / 40, 1)
# In stages: about a layer of a backward pass.
_LONG_WAIT = 64


def evaluations(reader: Stage, loads: Iterable[Load]) -> int:
    """How often a stage makes these loads, if nothing is hoisted out of the loops over its cells."""
    terms = typical(prod(reader.extents.values())) // max(typical(reader.type.cells), 1)
    inner = (any(not name.is_result for name in names_in(load.index)) for load in loads)
    cells = typical(prod(reader.shape[1:] if reader.scatters else reader.shape))
    return cells * sum(terms if within else 1 for within in inner)


def _guards(load: Load, producer: Stage) -> list[Guard]:
    """The subscripts that may leave the producer, each with its extent."""
    return [(index, size) for index, size in zip(load.index, producer.shape, strict=True) if not index.is_within(size)]


class Inliner:
    """A stage that takes in producers, each in time proportional to the producer alone."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.builder = stage, BodyBuilder()
        self.result = self.builder.copy(stage.body, {})
        self.loads: dict[Ref, dict[int, Load]] = defaultdict(dict)
        self.taken: list[Ref] = []
        self._note_loads(0)

    def _note_loads(self, start: int) -> None:
        for position, step in enumerate(self.builder.steps[start:], start):
            if isinstance(step, Load):
                self.loads[step.tensor][position] = step

    def has_room(self, producer: Stage, most: int = _MOST_STEPS) -> bool:
        guards = 3 * sum(len(_guards(load, producer)) for load in self.loads[producer.name].values())
        return len(self.builder.steps) + len(self.loads[producer.name]) * len(producer.body) + guards <= most

    def keeps_indices_small(self, producer: Stage) -> bool:
        own = {index for step in producer.body for index in indices(step)}
        for load in self.loads[producer.name].values():
            factor, at = max((index.size() for index in load.index), default=0), named(RESULT, load.index)
            doubtful = (index for index in own if index.size() * factor > _LARGEST_INDEX)
            if any(index.substitute(at).size() > _LARGEST_INDEX for index in doubtful):
                return False
        return True

    def can_take(self, producer: Stage, most: int = _MOST_STEPS) -> bool:
        return self.has_room(producer, most) and self.keeps_indices_small(producer)

    def take(self, producer: Stage) -> None:
        builder, start = self.builder, len(self.builder.steps)
        for position, load in self.loads.pop(producer.name).items():
            value = builder.copy(producer.body, named(RESULT, load.index))
            if guards := _guards(load, producer):
                value = builder.guarded(guards, value, builder.const(load.dtype, 0))
            builder.redirect(position, value)
        self._note_loads(start)
        self.taken.append(producer.name)

    def finished(self) -> Stage:
        return replace(self.stage, body=self.builder.finish(self.result)) if self.taken else self.stage

    def recorded_in(self, flow: Flow) -> Stage:
        if self.taken:
            names = [name for taken in reversed(self.taken) for name in (*flow.inlined.get(taken, ()), taken)]
            flow.inlined[self.stage.name] = tuple(dict.fromkeys((*names, *flow.inlined.get(self.stage.name, ()))))
        return self.finished()


def _is_free(stage: Stage, types: Types) -> bool:
    """A view or a number: inlining it costs no more than reading it."""
    (step, *others) = stage.body
    return not others and (is_inside(step, types) if isinstance(step, Load) else not operations(step))


def _is_count(stage: Stage) -> bool:
    """One number that follows cheaply from the free sizes, such as the divisor of a mean."""
    return bool(stage.symbols) and stage.type.cells == 1 and not stage.loads and not any(map(is_costly, stage.body))


def cell_cost(stage: Stage, types: Types, operation: float = 1) -> float:
    """In loads, of which an `operation` is worth so many."""
    # A small operand is broadcast, and mostly stays in a register.
    loads = sum(1 if typical(types[load.tensor].cells - stage.type.cells) >= 0 else 0.25 for load in stage.loads)
    guards = sum(_GUARD for load in stage.loads if not is_inside(load, types))
    return loads + operation * (guards + sum(map(operations, stage.body)))


def _takes_epilogue(stage: Stage) -> bool:
    return stage.reduce is not None and not stage.scatters


def hosted(flow: Flow, readers: Mapping[Ref, list[Ref]], types: Types) -> set[Ref]:
    """The stages that could be a reduction's epilogue, where storing them costs nothing extra."""
    results = flow.results()
    hosts: set[Ref] = set()
    for stage in flow.stages:
        sources = (load.tensor for load in stage.loads if load.tensor in hosts and load.tensor not in results)
        if _takes_epilogue(stage) or any(len(readers[s]) == 1 and types[s].cells == stage.type.cells for s in sources):
            hosts.add(stage.name)
    return hosts


def inline_maps(flow: Flow, *, only_certain: bool) -> Flow:
    """Consumers come first, so that a value used twice within one chain counts as used once.

    It is certain to pay for a view, and for a map that one other map reads no more than once.
    """
    types, constants, readers, results = flow.types(), flow.constants(), flow.readers(), flow.results()
    epilogues, in_words = hosted(flow, readers, types), flow.read_in_words()
    maps = {stage.name for stage in flow.stages if not stage.reduce} - results
    operation, store = _ON_A_GPU if isinstance(flow.model, GpuModel) else (1, STORE)
    kept: list[Inliner] = []
    consumers: dict[Ref, dict[Inliner, None]] = defaultdict(dict)

    def takes_its_source(view: Stage, users: list[Inliner]) -> bool:
        """A reshape of a map that nothing else reads is stored in the map's place, if that keeps a padding plain."""
        is_own = any(x.tensor in maps and len(readers[x.tensor]) == 1 for x in view.loads)
        divides = not all(index.is_linear() for load in view.loads for index in load.index)
        is_padded = (_guards(load, view) for user in users for load in user.loads[view.name].values())
        return is_own and divides and len(users) > 1 and any(is_padded)

    def pays(stage: Stage, users: list[Inliner]) -> bool:
        cells, cost = typical(stage.type.cells), cell_cost(stage, types, operation)
        times = sum(evaluations(user.stage, user.loads[stage.name].values()) for user in users)
        if not only_certain and _is_count(stage):
            # It leaves its readers' loops. Stored, it would keep a sum and its division in different kernels.
            return True
        if only_certain and (len(users) > 1 or times > cells or any(user.stage.reduce for user in users)):
            return False
        if any(is_quad(user.stage.body[-1]) for user in users):
            return False
        if stage.name in constants and stage.loads and any(u.stage.name not in constants for u in users):
            return times < cells
        if stage.name in epilogues:
            return times < cells or (times == cells and not any(u.stage.reduce for u in users))
        return times * cost <= cells * (cost + store) + times

    for stage in reversed(flow.stages):
        users = list(consumers.pop(stage.name, ()))
        if stage.reduce or stage.name in results or stage.name in flow.laid_out or stage.name in in_words:
            takers = []
        elif is_quad(stage.body[-1]):
            # Its product copies the words into panels, so this would be one more copy.
            takers = [] if only_certain else [user for user in users if user.can_take(stage, MAX_STEPS)]
        elif only_certain and _is_free(stage, types) and not takes_its_source(stage, users):
            takers = [user for user in users if user.can_take(stage, MAX_STEPS)]
        else:
            takers = users if all(user.can_take(stage) for user in users) and pays(stage, users) else []
        for user in takers:
            user.take(stage)
        if stage.name in results or len(takers) < len(users):
            kept.append(Inliner(stage))
            takers.append(kept[-1])
        for load in stage.loads:
            consumers[load.tensor].update(dict.fromkeys(user for user in takers if user.loads[load.tensor]))
    return flow.with_stages(inliner.recorded_in(flow) for inliner in reversed(kept))


def _reads_each_cell_once(consumer: Stage, producer: Stage) -> bool:
    loads = [load for load in consumer.loads if load.tensor == producer.name]
    return (
        len(loads) == 1
        and consumer.type.cells == producer.type.cells
        and not _guards(loads[0], producer)
        and all(index.is_linear() for index in loads[0].index)
        and names_in(loads[0].index) == names_in(axes(RESULT, consumer.shape))
    )


def fuse_epilogues(flow: Flow) -> Flow:
    readers, constants, stored = flow.readers(), flow.constants(), flow.results() | flow.laid_out
    # Reductions that one stage reads, and their places in the order.
    hosts: dict[Ref, tuple[int, Stage]] = {}
    placed: list[tuple[int, int, Stage]] = []
    places: dict[Ref, int] = {}
    types = flow.types()

    def would_hold_too_much(host: Stage, later: int) -> bool:
        """A tied weight's first gradient would wait for its last, and keep the gradient of the logits all that time."""
        operands = {load.tensor for load in host.loads if load.tensor in places and load.tensor not in constants}
        held = sum(typical(types[name].cells) for name in operands)
        return later - places[host.name] > _LONG_WAIT and held > 2 * typical(host.type.cells)

    for number, stage in enumerate(flow.stages):
        place, is_map = number, not stage.reduce and stage.name not in flow.laid_out
        candidates = [hosts[name] for name in dict.fromkeys(stage.tensors) if name in hosts and is_map]
        for _, host in sorted(candidates, key=lambda candidate: -candidate[0]):
            alike = (host.name in constants) == (stage.name in constants)
            if alike and _reads_each_cell_once(stage, host) and (inliner := Inliner(stage)).can_take(host, MAX_STEPS):
                # It runs where the reduction did, or as soon after as its other operands allow.
                if would_hold_too_much(host, earliest := max(places.get(load.tensor, 0) for load in stage.loads)):
                    continue
                place = earliest
                inliner.take(host)
                stage = inliner.recorded_in(flow)
                break
        if _takes_epilogue(stage) and len(readers[stage.name]) == 1 and stage.name not in stored:
            hosts[stage.name] = place, stage
        places[stage.name] = place
        placed.append((place, number, stage))
    return flow.with_stages(stage for _, _, stage in sorted(placed, key=lambda item: item[:2]))


def inline_views(flow: Flow) -> Flow:
    return inline_maps(flow, only_certain=True)


def fused_by_rule(flow: Flow) -> Flow:
    """Inlines the maps for which counting operations says so, and makes epilogues. The search may undo either."""
    fused = fuse_epilogues(inline_maps(replace(flow, inlined={}), only_certain=False))
    return replace(fused, unfused=flow, fused=fused.stages)
