"""An entry's stages while the scheduler rewrites them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ocannlc.formats.codec.records import Namer, Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Affine, Load, Stage
from ocannlc.formats.ir.index import Index
from ocannlc.formats.ir.program import Types, Update, leaf_types

if TYPE_CHECKING:
    from ocannlc.passes.schedule.rewrites.winograd.transforms import Convolution


@frozen
class Fusion:
    """An entry before and after the fixed rule fused it. The search may undo any of that."""

    before: "Flow"
    after: "Flow"


@frozen
class Flow:
    """What a rewrite takes and gives: the stages of one entry in order, and what is known of their tensors."""

    stages: tuple[Stage, ...]
    leaves: Types
    weights: frozenset[Ref]
    # The weights that no call changes.
    fixed: frozenset[Ref]
    outputs: frozenset[Ref]
    updates: tuple[Update, ...]
    checks: frozenset[Ref]
    # For each stage, those that have become part of it.
    inlined: dict[Ref, tuple[Ref, ...]]
    namer: Namer
    # Stages that were written to be stored just as they are, with their last axis along the lanes.
    laid_out: frozenset[Ref] = frozenset()
    # Those by Winograd's method, which get their guards after the search.
    convolutions: "tuple[Convolution, ...]" = ()
    fusion: Fusion | None = None

    @staticmethod
    def of(program: Affine, entry: affine.Entry) -> "Flow":
        state = {update.weight for other in program.entries for update in other.updates}
        leaves = leaf_types(program.weights, entry.inputs)
        flow = Flow(
            stages=(),
            leaves=leaves,
            weights=(weights := frozenset(weight.tensor for weight in program.weights)),
            fixed=weights - state,
            outputs=frozenset(port.tensor for port in entry.outputs),
            updates=entry.updates,
            checks=frozenset(check.tensor for check in entry.checks),
            inlined={},
            namer=Namer([*leaves, *(stage.name for stage in entry.stages)]),
        )
        return flow.with_stages(entry.stages)

    def results(self) -> frozenset[Ref]:
        return self.outputs | self.checks | {update.tensor for update in self.updates}

    def with_stages(self, stages: Iterable[Stage]) -> "Flow":
        """Only those that a result needs are kept."""
        needed, kept = set(self.results()), []
        for stage in reversed(list(stages)):
            if stage.name in needed:
                kept.append(stage)
                needed.update(load.tensor for load in stage.loads)
        return replace(self, stages=tuple(reversed(kept)))

    def note_copy(self, original: Ref, copy: Ref) -> None:
        self.inlined[copy] = (*self.inlined.get(original, ()), original)

    def with_own_namer(self) -> "Flow":
        return replace(self, namer=self.namer.copy())

    def types(self) -> Types:
        return self.leaves | {stage.name: stage.type for stage in self.stages}

    def readers(self) -> dict[Ref, list[Ref]]:
        found: dict[Ref, list[Ref]] = {name: [] for name in self.types()}
        for stage in self.stages:
            for tensor in dict.fromkeys(load.tensor for load in stage.loads):
                found[tensor].append(stage.name)
        return found

    def constants(self) -> set[Ref]:
        """The tensors that are the same in every call. Results are written in every call, even so."""
        found, results = set(self.fixed), self.results()
        for stage in self.stages:
            if stage.name not in results and all(load.tensor in found for load in stage.loads):
                found.add(stage.name)
        return found


def renamed(stage: Stage, names: Mapping[Ref, Ref]) -> Stage:
    """Names that are not given stay."""
    body = (Load(s.dtype, names.get(s.tensor, s.tensor), s.index) if isinstance(s, Load) else s for s in stage.body)
    return Stage(names.get(stage.name, stage.name), stage.shape, tuple(body))


def is_inside(load: Load, types: Types) -> bool:
    return all(map(Index.is_within, load.index, types[load.tensor].shape))
