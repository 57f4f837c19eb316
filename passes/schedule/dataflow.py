"""An entry's stages while the scheduler rewrites them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Affine, Apply, Load, Stage, Step, inputs
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes
from ocannlc.formats.ir.program import TensorType, Types, Update, leaf_types
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.passes.schedule.algorithms import Algorithms
from ocannlc.passes.schedule.model import CostModel

if TYPE_CHECKING:
    from ocannlc.passes.schedule.rewrites.winograd.transforms import Convolution

# The most rows that a task takes of a band. Every vector, panel and smaller task divides it.
BAND_ROWS = 96
# Up to this many queries or keys, the search is free to store the scores.
SHORT_ATTENTION = 1024
# The most rows that a register tile unrolls so that their guards become constants.
MOST_CASES = 8


class Band(NamedTuple):
    """A stage's place among those that must share a kernel: the first of them, and its axis that tasks cut.

    That is numbered as in `Nest.bound`, so it is a reduced one for a product that accumulates.
    """

    first: Ref
    axis: int
    # On a GPU, as `Nest.turn`.
    turn: AxisName | None = None


@frozen
class Flow:
    """What a rewrite takes and gives: the stages of one entry in order, and what is known of their tensors."""

    stages: tuple[Stage, ...]
    model: CostModel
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
    algorithms: Algorithms
    # The stages of long attention.
    bands: Mapping[Ref, Band]
    # For a mask's table of the first query that sees each key: those of each query's first key, and its end.
    crosswise: Mapping[Ref, tuple[Ref, Ref]]
    # Stages that were written to be stored just as they are, with their last axis along the lanes.
    laid_out: frozenset[Ref] = frozenset()
    # Those by Winograd's method, which get their guards after the search.
    convolutions: "tuple[Convolution, ...]" = ()
    # One for each rewrite that gave tensors other axes. In order, they let a stage from before it read those.
    reindexings: tuple[Callable[[Stage], Stage], ...] = ()
    # The old and the new name of each tensor whose axes have changed their order.
    renamings: tuple[tuple[Ref, Ref], ...] = ()
    # The entry just before and just after the fixed rule fused it. The search may undo any of that.
    unfused: "Flow | None" = None
    fused: tuple[Stage, ...] = ()

    @staticmethod
    def of(program: Affine, entry: affine.Entry, model: CostModel, algorithms: Algorithms | None = None) -> "Flow":
        state = {update.weight for other in program.entries for update in other.updates}
        leaves = leaf_types(program.weights, entry.inputs)
        flow = Flow(
            stages=(),
            model=model,
            leaves=leaves,
            weights=(weights := frozenset(weight.tensor for weight in program.weights)),
            fixed=weights - state,
            outputs=frozenset(port.tensor for port in entry.outputs),
            updates=entry.updates,
            checks=frozenset(check.tensor for check in entry.checks),
            inlined={},
            namer=Namer([*leaves, *(stage.name for stage in entry.stages)]),
            algorithms=algorithms or Algorithms(),
            bands={},
            crosswise={},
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

    def name_for_copy(self, original: Ref, wanted: str) -> Ref:
        """A new name for a stage that computes what another does, and so counts as having inlined it."""
        self.inlined[copy := self.namer(wanted)] = (*self.inlined.get(original, ()), original)
        return copy

    def types(self) -> Types:
        return self.leaves | {stage.name: stage.type for stage in self.stages}

    def readers(self) -> dict[Ref, list[Ref]]:
        found: dict[Ref, list[Ref]] = {name: [] for name in self.types()}
        for stage in self.stages:
            for tensor in dict.fromkeys(load.tensor for load in stage.loads):
                found[tensor].append(stage.name)
        return found

    def read_in_words(self) -> dict[Ref, int]:
        """The tensors of bytes that products read four at a time, each with the dimension along which they do."""
        found: dict[Ref, int] = {}
        for stage in self.stages:
            for word in (stage.body[operand] for operand in (stage.dot.operands if stage.dot else ())):
                match [stage.body[part] for part in word.operands] if is_quad(word) else []:
                    case [Load(_, tensor, first), Load(_, _, second), *_]:
                        steps = [later - earlier for earlier, later in zip(first, second, strict=False)]
                        found |= {tensor: steps.index(ZERO + 1)} if ZERO + 1 in steps else {}
        return found

    def constants(self) -> set[Ref]:
        """The tensors that are the same in every call. Results are written in every call, even so."""
        found, results = set(self.fixed), self.results()
        for stage in self.stages:
            if stage.name not in results and not stage.symbols and all(load.tensor in found for load in stage.loads):
                found.add(stage.name)
        return found


def is_inside(load: Load, types: Types) -> bool:
    return all(map(Index.is_within, load.index, types[load.tensor].shape))


def copy_of(source: Ref, kind: TensorType, name: Ref) -> Stage:
    return Stage(name, kind.shape, (Load(kind.dtype, source, axes(RESULT, kind.shape)),))


def unwidened(stage: Stage, operand: int) -> int:
    """The narrow step that an operand only widens, or else the operand."""
    match stage.body[operand]:
        case Apply(_, "cast", (source,)) if stage.body[source].dtype.is_narrow:
            return source
    return operand


def is_quad(step: Step) -> TypeGuard[Apply]:
    return isinstance(step, Apply) and step.function == "quad"


def sources_of(stage: Stage, number: int) -> list[int]:
    """The loads that a step is computed from. A word that is put together counts as one."""
    needed, found = {number}, []
    for position in range(number, -1, -1):
        if position in needed and (isinstance(step := stage.body[position], Load) or is_quad(step)):
            found.append(position)
        elif position in needed:
            needed.update(inputs(step))
    return found[::-1]


def undecoded(stage: Stage, operand: int) -> int:
    """The integer codes or the narrow step that an operand is decoded from, or else the operand."""
    if isinstance(stage.body[operand], Load):
        return operand
    typical = stage.typical.extents

    def cells(number: int) -> int:
        return prod(typical.get(name, 1) for name in stage.varies[number])

    # Scales and zero points are fewer than their codes, and a word holds no more than 16.
    *others, codes = sorted(sources_of(stage, operand), key=cells) or [operand]
    dtype, lanes = stage.body[codes].dtype, {name for name in stage.varies[operand] if name.is_result}
    is_dense = cells(operand) <= 16 * cells(codes) and all(cells(other) < cells(codes) for other in others)
    is_code = dtype.is_integer or (dtype.is_float and dtype.size == 1)
    return codes if is_code and is_dense and stage.varies[codes] >= lanes else unwidened(stage, operand)
