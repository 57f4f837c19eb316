"""Cuts an entry into subgraphs, each searched on its own. Equal ones, such as a model's layers, are searched once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.axes import RESULT
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.layout import Layout, Margins
from ocannlc.formats.ir.program import Types
from ocannlc.formats.ir.text.affine import show_stage
from ocannlc.passes.schedule.dataflow import Flow, Fusion, renamed
from ocannlc.passes.schedule.gpu.layouts import channels_last
from ocannlc.passes.schedule.rewrites.margins import margins_in
from ocannlc.passes.schedule.search.accesses import lanes_last
from ocannlc.passes.schedule.search.branch_and_bound import Strategy
from ocannlc.passes.schedule.search.model import CostModel, CpuModel, GpuModel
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
    # The layouts that are fixed for some of its stages and weights.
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


def _fixed_layouts(flow: Flow, model: CostModel) -> Mapping[Ref, Layout]:
    """The layouts that are settled for a whole entry, because no one subgraph can see what they serve."""
    if isinstance(model, GpuModel):
        return channels_last(flow) if model.reorder else {}
    lanes, stages = model.target.lanes(DType.F32), (stage for stage in flow.stages if stage.name in flow.laid_out)
    return {stage.name: lanes_last(stage, (RESULT.axis(len(stage.shape) - 1),), lanes) for stage in stages}


def _sites(flow: Flow, fusion: Fusion) -> dict[Ref, list[Stage]]:
    """For each stage, those that the fixed rule made it of. One that has been rewritten since stays in one piece."""
    before, after = ({stage.name: stage for stage in each.stages} for each in (fusion.before, fusion.after))
    found = {stage.name: [stage] for stage in flow.stages}
    for name in (stage.name for stage in flow.stages if after.get(stage.name) is stage):
        found[name] = [before[part] for part in (*fusion.after.inlined.get(name, ()), name)]
    return found


def subgraphs_of(flow: Flow, model: CostModel) -> Iterator[Subgraph]:
    """`flow` has been through all the rewrites, and may have some tensors recomputed."""
    assert flow.fusion
    sites, fixed_layouts = _sites(flow, flow.fusion), _fixed_layouts(flow.fusion.before, model)
    types, constants, readers, results = flow.types(), flow.constants(), flow.readers(), flow.results()
    targets, margins = (
        {update.tensor: update.weight for update in flow.updates},
        margins_in(flow) if isinstance(model, CpuModel) else {},
    )
    varying = [number for number, stage in enumerate(flow.stages) if stage.name not in constants]
    starts = [varying[cut - 1] + 1 if cut else 0 for cut in _cuts([flow.stages[number] for number in varying])]
    for start, end in pairwise([*starts, len(flow.stages)]):
        stored = {stage.name for stage in flow.stages[start:end]}
        stages = {part.name: part for stage in flow.stages[start:end] for part in sites[stage.name]}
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
        layouts = {name: fixed_layouts[name] for name in (*sorted(weights), *stages) if name in fixed_layouts}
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
