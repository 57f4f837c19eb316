"""Cuts an entry into subgraphs, each searched on its own. Equal ones, such as a model's layers, are searched once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.layout import Layout, Margins
from ocannlc.formats.ir.program import Types
from ocannlc.formats.ir.text.affine import show_stage
from ocannlc.passes.schedule.dataflow import Flow, renamed
from ocannlc.passes.schedule.ordering import in_running_order
from ocannlc.passes.schedule.rewrites.inlining import fuse_epilogues, inline_maps
from ocannlc.passes.schedule.rewrites.splitting import split_axes
from ocannlc.passes.schedule.search.branch_and_bound import Strategy
from ocannlc.passes.schedule.search.sharing import Effects

_SHORTEST = 5
_LONGEST = 32


@frozen
class Subgraph:
    """Stages in running order. Any may be inlined or stored, and `inlined` is the fixed rule's choice.

    `content` is equal for subgraphs that differ only in their tensors' names.
    """

    stages: tuple[Stage, ...]
    inlined: frozenset[Ref]
    inputs: Types
    weights: frozenset[Ref]
    constants: frozenset[Ref]
    effects: Effects
    content: str
    # Those that the target's rules want for its stages and weights.
    layouts: Mapping[Ref, Layout]
    laid_out: frozenset[Ref]
    margins: Mapping[Ref, Margins]

    @property
    def names(self) -> tuple[Ref, ...]:
        return tuple(stage.name for stage in self.stages)


def _cuts(stages: Sequence[Stage]) -> list[int]:
    """Where no place close by has fewer bytes passing between near stages, so that an edit moves only nearby cuts."""
    numbers, reach = {stage.name: number for number, stage in enumerate(stages)}, dict[int, int]()
    for number, stage in enumerate(stages):
        sources = (numbers[load.tensor] for load in stage.loads if load.tensor in numbers)
        reach.update((source, number) for source in sources if number - source < Strategy.longest_kernel)
    changes = [0] * (len(stages) + 1)
    for source, reader in reach.items():
        changes[source + 1] += stages[source].type.bytes
        changes[reader + 1] -= stages[source].type.bytes
    severed, cuts = list(accumulate(changes)), [0]
    for at in range(_SHORTEST, len(stages) - _SHORTEST + 1):
        if at - cuts[-1] < _SHORTEST:
            continue
        if severed[at] == min(severed[at - _SHORTEST + 1 : at + _SHORTEST]):
            cuts.append(at)
        elif at - cuts[-1] == _LONGEST:
            cuts.append(min(range(at, at - _LONGEST // 2, -1), key=severed.__getitem__))
    return cuts


class Rules:
    """A target's own steps in the analysis."""

    def rewritten(self, flow: Flow) -> Flow:
        """Once views are inlined."""
        return flow

    def refined(self, flow: Flow) -> Flow:
        """Once views are inlined and axes split."""
        return flow

    def reordered(self, flow: Flow) -> Flow:
        """Once it is fused and in running order."""
        return flow

    def layouts(self, flow: Flow) -> Mapping[Ref, Layout]:
        """For some of the refined flow's stages and weights."""
        return {}

    def margins(self, flow: Flow) -> Mapping[Ref, Margins]:
        """For some stages of the flow that is searched."""
        return {}


class Analysis:
    """An entry, analysed once for every candidate. `flow` is fused by the fixed rule, and in running order."""

    def __init__(self, flow: Flow, *, reorder: bool, rules: Rules | None = None) -> None:
        self._rules = rules = rules or Rules()
        # Views bring in the divisions that splitting removes, which then shows who reads each total exactly once.
        base = rules.refined(split_axes(rules.rewritten(inline_maps(flow, only_certain=True)), keep_order=not reorder))
        fused = fuse_epilogues(inline_maps(replace(base, inlined={}), only_certain=False))
        parts = {stage.name: stage for stage in base.stages}
        self.absorbed = base.inlined
        self._parts = {s.name: (s, [parts[n] for n in (*fused.inlined.get(s.name, ()), s.name)]) for s in fused.stages}
        self.flow, self._layouts = rules.reordered(in_running_order(fused)), rules.layouts(base)

    def _parts_of(self, stage: Stage) -> list[Stage]:
        """A stage that has been rewritten since it was fused stays in one piece."""
        fused, parts = self._parts.get(stage.name, (None, []))
        return parts if fused is stage else [stage]

    def subgraphs(self, flow: Flow) -> Iterator[Subgraph]:
        """`flow` is the analysed one, perhaps with some tensors recomputed."""
        types, constants, readers, results = flow.types(), flow.constants(), flow.readers(), flow.results()
        targets, margins = {update.tensor: update.weight for update in flow.updates}, self._rules.margins(flow)
        varying = [number for number, stage in enumerate(flow.stages) if stage.name not in constants]
        starts = [varying[cut - 1] + 1 if cut else 0 for cut in _cuts([flow.stages[number] for number in varying])]
        for start, end in pairwise([*starts, len(flow.stages)]):
            stored = {stage.name for stage in flow.stages[start:end]}
            stages = {part.name: part for stage in flow.stages[start:end] for part in self._parts_of(stage)}
            updates = {name: targets[name] for name in stages if name in targets}
            touched = [*(load.tensor for stage in stages.values() for load in stage.loads), *updates.values()]
            inputs = {name: types[name] for name in touched if name not in stages}
            fixed = constants.intersection(inputs)
            for name, stage in stages.items():
                if name not in results and fixed.issuperset(load.tensor for load in stage.loads):
                    fixed.add(name)
            kept = frozenset(name for name in stored if name in results or not stored.issuperset(readers[name]))
            effects = Effects(kept, results & stored, flow.checks & stored, updates)
            weights, inlined = flow.weights.intersection(inputs), frozenset(stages.keys() - stored)
            layouts = {name: self._layouts[name] for name in (*sorted(weights), *stages) if name in self._layouts}
            bordered = {name: margins[name] for name in stored if name in margins}
            rest = frozenset(fixed), effects, "", layouts, flow.laid_out & stored, bordered
            found = Subgraph(tuple(stages.values()), inlined, inputs, weights, *rest)
            yield replace(found, content=digest("\n".join(_described(found)).encode()))


def _described(subgraph: Subgraph) -> Iterator[str]:
    """In the text form, which later versions keep."""
    names, effects = (
        {name: Ref(f"t{n}") for n, name in enumerate((*subgraph.inputs, *subgraph.names))},
        subgraph.effects,
    )
    for name, kind in subgraph.inputs.items():
        yield f"{kind} {name in subgraph.weights} {name in subgraph.constants}"
    for stage in subgraph.stages:
        yield from show_stage(renamed(stage, names))
        roles = [stage.name in group for group in (effects.kept, effects.results, effects.checks)]
        yield f"{roles} {stage.name in effects.targets and names[effects.targets[stage.name]]}"
    yield from sorted(f"{names[name]} {layout.order}" for name, layout in subgraph.layouts.items())
    yield from sorted(f"{names[name]} {margins}" for name, margins in subgraph.margins.items())
