"""Cuts an entry into subgraphs, each searched on its own. Equal ones, such as a model's layers, are searched once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from ocannlc.formats.ir.affine import Stage, Within
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import ZERO, axis
from ocannlc.formats.ir.indexing.layout import Layout, Margins, row_major
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.program import Types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.text.affine import show_stage
from ocannlc.passes.common.stages import renamed
from ocannlc.passes.common.windows import windowed_axes
from ocannlc.passes.schedule.cpu.caches import cache_layouts
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.gpu.layouts import settled_layouts
from ocannlc.passes.schedule.model import CpuModel, GpuModel
from ocannlc.passes.schedule.rewrites.following import follows
from ocannlc.passes.schedule.rewrites.margins import margins_in
from ocannlc.passes.schedule.search.accesses import lanes_last
from ocannlc.passes.schedule.search.branch_and_bound import Strategy
from ocannlc.passes.schedule.search.nests import Effects

_SHORTEST = 5
_LONGEST = 32


@dataclass(frozen=True)
class Subgraph:
    """Stages in running order. Any may be inlined or stored, and `inlined` is the fixed rule's choice."""

    stages: tuple[Stage, ...]
    inlined: frozenset[Ref]
    inputs: Types
    weights: frozenset[Ref]
    constants: frozenset[Ref]
    effects: Effects
    # The layouts that are fixed for some of its stages and weights.
    layouts: Mapping[Ref, Layout]
    laid_out: frozenset[Ref]
    margins: Mapping[Ref, Margins]

    @property
    def names(self) -> tuple[Ref, ...]:
        return tuple(stage.name for stage in self.stages)

    @cached_property
    def content(self) -> str:
        """A digest that ignores the tensors' names. Lock files hold it, so the text that it is made of must stay."""
        names, effects = {name: Ref(f"t{n}") for n, name in enumerate((*self.inputs, *self.names))}, self.effects
        lines = [f"{kind} {name in self.weights} {name in self.constants}" for name, kind in self.inputs.items()]
        for stage in self.stages:
            lines += show_stage(renamed(stage, names))
            roles = [stage.name in group for group in (effects.kept, effects.results, effects.checks)]
            lines.append(f"{roles} {stage.name in effects.targets and names[effects.targets[stage.name]]}")
        lines += sorted(f"{names[name]} {layout.order}" for name, layout in self.layouts.items())
        lines += sorted(f"{names[name]} {margins}" for name, margins in self.margins.items())
        lines += sorted(f"{names[name]} band {band.axis}" for name, band in effects.bands.items())
        lines += map(repr, dict.fromkeys(symbol for stage in self.stages for symbol in stage.symbols))
        return digest("\n".join(lines).encode())

    def guessed_layouts(self) -> dict[Ref, Layout]:
        """Those of the stages that later subgraphs read, without a search."""
        kept = (stage for stage in self.stages if stage.name in self.effects.kept)
        plain = {stage.name: self.layouts.get(stage.name) or row_major(len(stage.shape)) for stage in kept}
        return {name: replace(layout, margins=self.margins.get(name, ())) for name, layout in plain.items()}

    def place_in(self, entry: str) -> str:
        """Words by which a user can find it."""
        names, weights = self.names, [name for name in self.inputs if name in self.weights]
        span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        shown = weights if len(weights) <= 7 else [*weights[:3], "...", *weights[-3:]]
        return f"{span} (reading {', '.join(shown)}) in {entry}" if weights else f"{span} in {entry}"


def _cuts(stages: Sequence[Stage], on_a_gpu: bool) -> list[int]:
    """Where no place close by has fewer bytes passing between near stages, so that an edit moves only nearby cuts."""
    numbers, reach = {stage.name: number for number, stage in enumerate(stages)}, dict[int, int]()
    for number, stage in enumerate(stages):
        sources = (numbers[load.tensor] for load in stage.loads if load.tensor in numbers)
        reach.update((source, number) for source in sources if number - source < Strategy.longest_kernel)
    changes = [0] * (len(stages) + 1)
    for source, reader in reach.items():
        changes[source + 1] += typical(stages[source].type.bytes)
        changes[reader + 1] -= typical(stages[source].type.bytes)
    severed, cuts = list(accumulate(changes)), [0]
    for at, (before, stage) in enumerate(pairwise(stages) if on_a_gpu else (), 1):
        # A GPU keeps data close only within a kernel, so it loses most where these two could have shared one.
        severed[at] += 2 * typical(before.type.bytes) if follows(stage, before) else 0
    for at in range(_SHORTEST, len(stages) - _SHORTEST + 1):
        if at - cuts[-1] < _SHORTEST:
            continue
        if severed[at] == min(severed[at - _SHORTEST + 1 : at + _SHORTEST]):
            cuts.append(at)
        elif at - cuts[-1] == _LONGEST:
            cuts.append(min(range(at, at - _LONGEST // 2, -1), key=severed.__getitem__))
    return cuts


def _outside_bands(starts: Sequence[int], flow: Flow) -> list[int]:
    """A cut within a band moves to the band's start."""
    numbers = {stage.name: number for number, stage in enumerate(flow.stages)}
    firsts = {
        numbers[name]: numbers.get(band.first, len(numbers)) for name, band in flow.bands.items() if name in numbers
    }
    return sorted({min(start, firsts.get(start, start)) for start in starts})


def _along_readers_lanes(flow: Flow, lanes: int) -> dict[Ref, Layout]:
    """A concatenation takes the lanes of a laid-out reader, which it would not know to choose for itself."""
    results, found = flow.results(), {}
    guarded = (stage for stage in flow.stages if any(isinstance(step, Within) for step in stage.body))
    maps = {stage.name: stage for stage in guarded if not stage.reduce and stage.name not in results}
    for reader in (stage for stage in flow.stages if stage.name in flow.laid_out):
        last = RESULT.axis(len(reader.shape) - 1)
        for load in (load for load in reader.loads if load.tensor in maps and len(maps[load.tensor].loads) > 1):
            if across := tuple(RESULT.axis(n) for n, index in enumerate(load.index) if last in index.names()):
                found[load.tensor] = lanes_last(maps[load.tensor], across, lanes)
    return found


def _after_dense_products(flow: Flow, lanes: int) -> dict[Ref, Layout]:
    """The maps between a product without windows and a laid-out reader take that reader's lanes.

    The product's result has its channels first, as behind a `Flatten` in a backward pass. It is turned as early as it
    can be, before pooling or padding has enlarged it.
    """
    results, dense = flow.results() | flow.laid_out, dict[Ref, Stage]()
    for stage in (stage for stage in flow.stages if stage.name not in results):
        follows = not stage.reduce and any(load.tensor in dense for load in stage.loads)
        if follows or (stage.dot and not any(name.is_result for name in windowed_axes(stage))):
            dense[stage.name] = stage
    channels = {stage.name: len(stage.shape) - 1 for stage in flow.stages if stage.name in flow.laid_out}
    for reader in (stage for stage in reversed(flow.stages) if stage.name in channels and not stage.reduce):
        along = axis(RESULT.axis(channels[reader.name]), reader.shape[channels[reader.name]])
        for load in (load for load in reader.loads if load.tensor in dense and not dense[load.tensor].reduce):
            if along is not ZERO and along in load.index:
                channels.setdefault(load.tensor, load.index.index(along))
    return {name: lanes_last(dense[name], (RESULT.axis(n),), lanes) for name, n in channels.items() if name in dense}


def _fixed_layouts(flow: Flow) -> Mapping[Ref, Layout]:
    """The layouts that are settled for a whole entry, because no one subgraph can see what they serve."""
    if isinstance(flow.model, GpuModel):
        return settled_layouts(flow) if flow.model.reorder else {}
    lanes, stages = flow.model.target.lanes(DType.F32), (stage for stage in flow.stages if stage.name in flow.laid_out)
    layouts = {stage.name: lanes_last(stage, (RESULT.axis(len(stage.shape) - 1),), lanes) for stage in stages}
    layouts = _after_dense_products(flow, lanes) | _along_readers_lanes(flow, lanes) | layouts
    in_words = flow.read_in_words()
    stages = (stage for stage in flow.stages if stage.name in in_words)
    return layouts | {stage.name: lanes_last(stage, (RESULT.axis(in_words[stage.name]),)) for stage in stages}


def _sites(flow: Flow, unfused: Flow) -> dict[Ref, list[Stage]]:
    """For each stage, those that the fixed rule made it of. One that has been rewritten since stays in one piece."""
    before, after = ({stage.name: stage for stage in stages} for stages in (unfused.stages, flow.fused))
    found = {stage.name: [stage] for stage in flow.stages}
    for name in (stage.name for stage in flow.stages if after.get(stage.name) is stage):
        found[name] = [before[part] for part in (*flow.inlined.get(name, ()), name)]
    return found


def subgraphs_of(flow: Flow) -> Iterator[Subgraph]:
    """`flow` has been through all the rewrites, and may have some tensors recomputed."""
    assert flow.unfused
    if not flow.stages:
        return
    sites, fixed_layouts = _sites(flow, flow.unfused), dict(_fixed_layouts(flow.unfused))
    if isinstance(flow.model, CpuModel):
        fixed_layouts |= cache_layouts(flow, flow.model.target.lanes(DType.F32))
    types, constants, readers, results = flow.types(), flow.constants(), flow.readers(), flow.results()
    targets = {update.tensor: update.weight for update in flow.updates}
    margins = margins_in(flow) if isinstance(flow.model, CpuModel) else {}
    varying = [number for number, stage in enumerate(flow.stages) if stage.name not in constants]
    cuts = _cuts([flow.stages[number] for number in varying], isinstance(flow.model, GpuModel))
    starts = [varying[cut - 1] + 1 if cut else 0 for cut in cuts]
    for start, end in pairwise([*_outside_bands(starts, flow), len(flow.stages)]):
        stored = {stage.name for stage in flow.stages[start:end]}
        stages = {part.name: part for stage in flow.stages[start:end] for part in sites[stage.name]}
        updates = {name: targets[name] for name in stages if name in targets}
        touched = [*(load.tensor for stage in stages.values() for load in stage.loads), *updates.values()]
        inputs = {name: types[name] for name in touched if name not in stages}
        fixed = constants.intersection(inputs)
        for name, stage in stages.items():
            if name not in results and not stage.symbols and fixed.issuperset(load.tensor for load in stage.loads):
                fixed.add(name)
        kept = frozenset(name for name in stored if name in results or not stored.issuperset(readers[name]))
        bands = {name: flow.bands[name] for name in stored if name in flow.bands}
        effects = Effects(kept, results & stored, flow.checks & stored, updates, bands)
        weights, inlined = flow.weights.intersection(inputs), frozenset(stages.keys() - stored)
        layouts = {name: fixed_layouts[name] for name in (*sorted(weights), *stages) if name in fixed_layouts}
        bordered = {name: margins[name] for name in stored if name in margins}
        parts, laid_out = tuple(stages.values()), flow.laid_out & stored
        yield Subgraph(parts, inlined, inputs, weights, frozenset(fixed), effects, layouts, laid_out, bordered)
