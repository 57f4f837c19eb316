"""The affine stage: each tensor is one expression over the box of its axes `i0`, `i1`...

An expression is a straight-line body, so that shared values stay shared. Steps name their operands
by position, and the last step is the result.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import prod

from ocannlc.formats.frozen import frozen, interned, kept
from ocannlc.formats.ir.calls import at_typical_sizes, symbols_in
from ocannlc.formats.ir.control.statements import Statement
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.functions import ACCUMULATE, MARKERS, PARTS_OF_WORDS, Reduction
from ocannlc.formats.ir.indexing.axes import LOOKUP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, axes, extents_of, names_in
from ocannlc.formats.ir.indexing.symbolic import Count, Symbol, is_free, largest, surely, typical
from ocannlc.formats.ir.program import (
    Port,
    Requirement,
    Role,
    Shape,
    TensorType,
    Types,
    Update,
    Weight,
    declare,
    leaf_types,
)
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.verifiers import verifying
from ocannlc.formats.ir.verifiers.control import verify_control
from ocannlc.formats.ir.verifiers.verifying import blaming, require, type_of, verify_function, verify_indices
from ocannlc.formats.memo import remembered

MAX_STEPS = 200
NO_FAULT = -(1 << 63)
VIRTUAL_LANES = 16
_MOST_PARTS = 8
_QUADS = {DType.U8: DType.U32, DType.I8: DType.I32}


@frozen
class Const:
    dtype: DType
    value: Number


@frozen
class Load:
    """A cell of a tensor. Outside the tensor it is zero, so no load can leave its buffer."""

    dtype: DType
    tensor: Ref
    index: tuple[Index, ...]

    def at(self, values: Mapping[AxisName, Index]) -> "Load":
        """This load with these values for its axes."""
        return Load(self.dtype, self.tensor, tuple([part.substitute(values) for part in self.index]))


@frozen
class IndexValue:
    index: Index
    dtype: DType = DType.I64


@frozen
class Within:
    """The guard `0 <= index < extent`."""

    index: Index
    extent: Count
    dtype: DType = DType.BOOL


@frozen
class Position:
    """An i64 value clamped to `range(extent)`. As step n of a body, it defines the axis `pn`."""

    operand: int
    extent: Count
    dtype: DType = DType.I64


@interned
class Apply:
    """A scalar function, or one that fills a word from its low end.

    `pair` puts two bf16 values in a u32. `quad` puts four u8 values in a u32, or four i8 values in an i32.
    """

    dtype: DType
    function: str
    operands: tuple[int, ...]


@frozen
class Limit:
    """A term counts only if `index` is below `bound`, an i64 step that is the same everywhere."""

    index: Index
    bound: int


@frozen
class Span:
    """A promise that lets code skip work: unless `first <= index < end`, the term is idle or the cell is never needed.

    An idle term is zero in a sum, or below a maximum. `first` and `end` are i64 steps. Only if `index` is a cell's may
    they change from term to term, and each then says which cells its term can reach.
    """

    index: Index
    first: int
    end: int


@frozen
class Groups:
    """A sum of integers in groups: each adds up from the i32 step `start`, and is multiplied by the f32 step `scale`.

    The reduced axes that count the groups come first, and end with the last that either step varies with.
    """

    start: int
    scale: int


@frozen
class Reduce:
    """The sum, product, maximum or minimum of `term` over the axes `k0`, `k1`...

    The canonical order is row-major. With `lanes` above 1, the last axis is dealt in turn to that
    many accumulators, and the upper half of them is then folded onto the lower until one is left.
    """

    dtype: DType
    reduction: Reduction
    term: int
    extents: Shape
    lanes: int = 1
    limit: Limit | None = None
    span: Span | None = None

    @property
    def operands(self) -> tuple[int]:
        return (self.term,)


@frozen
class Dot:
    """The sum of two operands' fused products, in the order of a `Reduce`: a matmul, a convolution and their kin.

    Two kinds need a processor's 16-bit arithmetic. One of f16 operands rounds every step to f16. With `pairs`,
    each operand is a `pair`, and a term adds to an f32 the product of the high halves and then of the low.

    With `quads`, each operand is a word of four bytes, which are signed if the word is. A term adds their four products
    to an i32, which wraps. With `groups` as well, the result is the f32 sum of the groups.
    """

    dtype: DType
    operands: tuple[int, int]
    extents: Shape
    lanes: int = 1
    limit: Limit | None = None
    span: Span | None = None
    pairs: bool = False
    quads: bool = False
    groups: Groups | None = None

    @property
    def reduction(self) -> Reduction:
        return "sum"

    @property
    def arithmetic(self) -> DType:
        """The type that its instructions take."""
        return DType.BF16 if self.pairs else DType.I8 if self.quads else self.dtype

    @property
    def products_per_term(self) -> int:
        return 2 if self.pairs else 4 if self.quads else 1


@frozen
class Scatter:
    """A cell starts as the step `onto`, and takes in order each `term` whose position `into` is the cell's `i0`.

    It is the last step of its stage, and neither the terms nor their positions use `i0`.
    """

    dtype: DType
    reduction: Reduction
    term: int
    extents: Shape
    into: int
    onto: int

    @property
    def operands(self) -> tuple[int]:
        return (self.term,)


Reducing = Reduce | Dot | Scatter
"""The steps that run over reduced axes."""
Step = Const | Load | IndexValue | Within | Position | Apply | Reducing
Body = tuple[Step, ...]


@dataclass(frozen=True)
class Stage:
    """A tensor and its expression, which has at most one reduction."""

    name: Ref
    shape: Shape
    body: Body

    @property
    def dtype(self) -> DType:
        return self.body[-1].dtype

    @kept
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @kept
    def reduce(self) -> Reducing | None:
        return next((step for step in self.body if isinstance(step, Reducing)), None)

    @property
    def dot(self) -> Dot | None:
        return step if isinstance(step := self.reduce, Dot) else None

    @property
    def limit(self) -> Limit | None:
        return step.limit if isinstance(step := self.reduce, Reduce | Dot) else None

    @property
    def span(self) -> Span | None:
        return step.span if isinstance(step := self.reduce, Reduce | Dot) else None

    @property
    def span_moves(self) -> bool:
        """Whether each term has a span of its own."""
        ends = (span.first, span.end) if (span := self.span) else ()
        return any(name.is_reduced for end in ends for name in self.varies[end])

    def axis(self, number: int) -> AxisName:
        """The result's axes come first, and the reduced ones are numbered on from there."""
        return RESULT.axis(number) if number < len(self.shape) else REDUCED.axis(number - len(self.shape))

    @property
    def virtual_lanes(self) -> int:
        """How many accumulators the canonical order deals its terms to."""
        return step.lanes if isinstance(step := self.reduce, Reduce | Dot) else 1

    @property
    def scatters(self) -> bool:
        return isinstance(self.body[-1], Scatter)

    def scatters_whole(self, across: Collection[AxisName]) -> bool:
        """Whether it is a scatter whose terms go to one row for all the lanes along these axes."""
        return isinstance(last := self.body[-1], Scatter) and self.varies[last.into].isdisjoint(across)

    @property
    def scatter_base(self) -> Ref | None:
        """The tensor that a scatter's cells start from, if they are simply its cells."""
        start = self.body[last.onto] if isinstance(last := self.body[-1], Scatter) else None
        return start.tensor if isinstance(start, Load) and start.index == axes(RESULT, self.shape) else None

    @kept
    def loads(self) -> tuple[Load, ...]:
        return tuple([step for step in self.body if isinstance(step, Load)])

    @kept
    def tensors(self) -> tuple[Ref, ...]:
        """The tensor of each load."""
        return tuple([load.tensor for load in self.loads])

    @property
    def extents(self) -> dict[AxisName, int]:
        return self._extents.copy()

    @kept
    def _extents(self) -> dict[AxisName, int]:
        return extents_of(RESULT, self.shape) | extents_of(REDUCED, self.reduce.extents if self.reduce else ())

    @kept
    def varies(self) -> list[frozenset[AxisName]]:
        """For each step, the axes that its value varies with."""
        return dependencies(self.body)

    @kept
    def term_steps(self) -> frozenset[int]:
        """The steps that each term of the reduction needs."""
        return frozenset(reachable(self.body, self.reduce.operands if self.reduce else ()))

    @property
    def multiplies_nibbles(self) -> bool:
        """Whether an operand of its product is a word of unsigned bytes that are each below 16."""
        words = (self.body[operand] for operand in (self.dot.operands if self.dot else ()))
        return any(isinstance(word, Apply) and (word.dtype, word.function) == (DType.U32, "nibbles") for word in words)

    @kept
    def group_steps(self) -> frozenset[int]:
        """The steps that each group of terms needs."""
        groups = self.dot and self.dot.groups
        return frozenset(reachable(self.body, (groups.start, groups.scale) if groups else ()))

    @kept
    def group_axes(self) -> tuple[AxisName, ...]:
        """The reduced axes that count its groups."""
        used = [name.number for step in self.group_steps for name in self.varies[step] if name.is_reduced]
        return tuple(map(REDUCED.axis, range(max(used, default=-1) + 1)))

    @kept
    def word_axes(self) -> tuple[AxisName, ...]:
        """A product's last reduced axes, if they only pick parts of an operand's words. Code unrolls them."""
        if not self.dot or self.limit or self.span:
            return ()
        picks = (self.body[number] for number in self.term_steps)
        parts = (step.operands[1] for step in picks if isinstance(step, Apply) and step.function in PARTS_OF_WORDS)
        picking = {name for part in parts for name in self.varies[part]}
        _, *inner = (name for name in self.extents if name.is_reduced)
        found = tuple(takewhile(lambda name: name in picking and name not in self.group_axes, inner[::-1]))[::-1]
        return found if surely(prod(self.extents[name] for name in found), _MOST_PARTS) else ()

    @kept
    def cell_steps(self) -> frozenset[int]:
        """The steps that each cell needs, once the reduction is done."""
        return frozenset(reachable(self.body, [len(self.body) - 1], through_reduce=False))

    @kept
    def symbols(self) -> list[Symbol]:
        """The free sizes that it depends on."""
        return symbols_in((self.shape, self.body))

    @property
    def typical(self) -> "Stage":
        """The stage at typical sizes, step for step."""
        return self._at_typical_sizes if self.symbols else self

    @kept
    def _at_typical_sizes(self) -> "Stage":
        return at_typical_sizes(self)

    @kept
    def signature(self) -> str:
        """A text that is equal for stages which differ only in their tensors' names."""
        slots = {name: number for number, name in enumerate(dict.fromkeys(load.tensor for load in self.loads))}
        steps = [(slots[s.tensor], s.dtype, *map(str, s.index)) if isinstance(s, Load) else s for s in self.body]
        return repr((self.shape, steps, self.symbols))


@frozen
class Check:
    """A scalar i64 that holds an offending value, or `NO_FAULT`. A fault stops the call."""

    tensor: Ref
    message: str


@frozen
class Entry:
    """Each output, update and check is a stage of its own."""

    name: str
    inputs: tuple[Port, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Port, ...]
    updates: tuple[Update, ...] = ()
    checks: tuple[Check, ...] = ()
    role: Role = Role.CALL
    requirements: tuple[Requirement, ...] = ()
    # An entry with statements has nothing else. `sizes` are a block's free sizes, which its inputs need not show.
    control: tuple[Statement, ...] = ()
    sizes: tuple[Symbol, ...] = ()

    @property
    def has_control(self) -> bool:
        return bool(self.control)

    @property
    def results(self) -> list[Ref]:
        return [result.tensor for group in (self.outputs, self.updates, self.checks) for result in group]


@frozen
class Affine:
    weights: tuple[Weight, ...]
    entries: tuple[Entry, ...]


def quad_of(operands: tuple[int, ...], dtype: DType) -> Apply:
    """`dtype` is that of the operands."""
    return Apply(_QUADS.get(dtype, DType.U32), "quad", operands)


def indices(step: Step) -> tuple[Index, ...]:
    if isinstance(step, Load):
        return step.index
    if isinstance(step, Apply):
        return ()
    if isinstance(step, Reduce | Dot):
        return tuple(each.index for each in (step.limit, step.span) if each)
    return (step.index,) if isinstance(step, IndexValue | Within) else ()


def inputs(step: Step) -> tuple[int, ...]:
    """The earlier steps that this one uses, as operands or as position axes."""
    if isinstance(step, Apply):
        return step.operands
    if isinstance(step, Load):
        return _lookups(step.index)
    if isinstance(step, Const):
        return ()
    if isinstance(step, Scatter):
        return step.term, step.into, step.onto
    if isinstance(step, Reduce | Dot):
        limit, span, groups = step.limit, step.span, step.groups if isinstance(step, Dot) else None
        bounds = (*([limit.bound] if limit else []), *([span.first, span.end] if span else []))
        return (*step.operands, *bounds, *([groups.start, groups.scale] if groups else []))
    if isinstance(step, Position):
        return (step.operand,)
    return _lookups(indices(step))


@remembered
def _lookups(subscripts: tuple[Index, ...]) -> tuple[int, ...]:
    return tuple(sorted([name.number for name in names_in(subscripts) if name.is_lookup]))


@remembered
def _plain_names(subscripts: tuple[Index, ...]) -> frozenset[AxisName]:
    return frozenset(name for name in names_in(subscripts) if not name.is_lookup)


def dependencies(body: Body) -> list[frozenset[AxisName]]:
    """For each step, the result's axes and the reduced ones that its value varies with."""
    found: list[frozenset[AxisName]] = []
    for step in body:
        names = _plain_names(indices(step)).union(*map(found.__getitem__, inputs(step)))
        if isinstance(step, Reducing):
            names = frozenset(name for name in names if name.is_result)
        found.append(names | {RESULT.axis(0)} if isinstance(step, Scatter) else names)
    return found


def reachable(body: Sequence[Step], roots: Iterable[int], *, through_reduce: bool = True) -> list[int]:
    """The steps that the roots need, in order."""
    needed = set(roots)
    for position in range(max(needed, default=-1), -1, -1):
        if position in needed and (through_reduce or not isinstance(body[position], Reducing)):
            needed.update(inputs(body[position]))
    return sorted(needed)


def reads_other_cells(stage: Stage, tensor: Ref) -> bool:
    """Whether the stage, written over this tensor, could read a cell that it has already changed."""
    last, own = stage.body[-1], axes(RESULT, stage.shape)
    per_term = reachable(stage.body, [last.term, last.into]) if isinstance(last, Scatter) else []
    loads = ((n, step) for n, step in enumerate(stage.body) if isinstance(step, Load) and step.tensor == tensor)
    return any(load.index != own or number in per_term for number, load in loads)


def _verify_type(step: Step, given: list[DType], types: Types) -> None:
    """`given` are the types of the step's `inputs`."""
    match step:
        case Const(dtype, value):
            require(dtype.holds(value), f"{value} is not a value of {dtype}")
        case Load(dtype, tensor, index):
            require(type_of(tensor, types, index).dtype is dtype, "a load has the type of its tensor")
        case IndexValue(_, dtype):
            require(dtype is DType.I64, "an index is an i64")
        case Within(_, extent, dtype):
            require(
                dtype is DType.BOOL and 0 <= typical(extent) < 1 << 62, "a guard is a bool, with an extent in range"
            )
        case Position(_, extent, dtype):
            require(dtype is given[0] is DType.I64 and surely(1, extent), "a position needs an i64 and an extent")
        case Apply(dtype, "pair"):
            require(dtype is DType.U32 and given == [DType.BF16] * 2, "pair takes two bf16 operands")
        case Apply(dtype, "quad"):
            require(given == given[:1] * 4 and dtype is _QUADS.get(given[0]), "quad takes four u8 or four i8 operands")
        case Apply(dtype, function):
            require(function not in MARKERS, f"{function} is not part of this stage")
            verify_function(function, given, dtype)
        case Dot(dtype, quads=True):
            are_words = DType.I32 in given[:2] and {*given[:2]} <= {*_QUADS.values()}
            require(are_words, "a dot of quads takes an i32 operand, and an i32 or a u32")
            require(not (step.pairs or step.limit or step.span), "a dot of quads has no pairs, limit or span")
            expected = [DType.F32, DType.I32, DType.F32] if step.groups else [DType.I32]
            require(
                [dtype, *given[2:]] == expected, "a dot of quads is an i32, or an f32 with an i32 start and a scale"
            )
        case Dot(groups=Groups()):
            require(False, "only a dot of quads has groups")
        case Dot(dtype, pairs=True):
            require(dtype is DType.F32 and given[:2] == [DType.U32] * 2, "a dot of pairs takes two u32 operands")
        case Dot(DType.F16):
            require(given[:2] == [DType.F16] * 2, "a dot in f16 takes two f16 operands")
        case Dot(dtype):
            verify_function("add", given[:2], dtype)
        case Reduce(dtype, reduction) | Scatter(dtype, reduction):
            verify_function(ACCUMULATE[reduction], given[:1] * 2, dtype)


def _verify_scatter(stage: Stage, scatter: Scatter) -> None:
    position, varies = stage.body[scatter.into], stage.varies
    valid = (
        stage.scatters
        and stage.body[scatter.onto].dtype is scatter.dtype
        and isinstance(position, Position)
        and [largest(size, 1) for size in stage.shape[:1]] == [position.extent]
        and RESULT.axis(0) not in varies[scatter.term] | varies[scatter.into]
        and not any(name.is_reduced for name in varies[scatter.onto])
    )
    require(valid, "a scatter is a last step of one operand, and only `onto` may use i0")


def _verify_reduction(stage: Stage, step: Reducing) -> None:
    declare({}, Ref("a reduction"), step.dtype, step.extents)
    require(step.extents and (is_free(*step.extents) or prod(step.extents) >= 1), "a reduction needs at least one term")
    if isinstance(step, Scatter):
        return _verify_scatter(stage, step)
    require(step.lanes in (1, VIRTUAL_LANES), f"a reduction has 1 or {VIRTUAL_LANES} lanes")
    require(step.lanes == 1 or not stage.group_steps, "a sum in groups has one lane")
    require(step.reduction != "last", "a scatter needs both `into` and `onto`")
    require(not any(name.is_lookup for name in names_in(indices(step))), "a limit or a span uses only plain axes")
    if limit := step.limit:
        is_one_number = stage.body[limit.bound].dtype is DType.I64 and not stage.varies[limit.bound]
        require(is_one_number, "a limit compares an index of plain axes with one i64")
    for end in (step.span.first, step.span.end) if step.span else ():
        require(stage.body[end].dtype is DType.I64, "a span is an index of plain axes, between two i64 values")
        is_of_cells = not any(name.is_reduced for name in names_in(indices(step)))
        require(is_of_cells or not stage.span_moves, "the ends of a span of terms are the same for every term")
        require(step.reduction in ("sum", "max"), "only a sum or a maximum can have a span")


def _verify_stage(stage: Stage, types: Types) -> None:
    body, extents = stage.body, stage.extents
    require(1 <= len(body) <= MAX_STEPS, f"an expression has 1 to {MAX_STEPS} steps")
    require(sum(isinstance(step, Reducing) for step in body) <= 1, "an expression has at most one reduction")
    for position, step in enumerate(body):
        verify_indices(indices(step), extents)
        used = inputs(step)
        require(all(0 <= operand < position for operand in used), "a step uses one that does not come before it")
        _verify_type(step, [body[operand].dtype for operand in used], types)
        if isinstance(step, Position):
            extents[LOOKUP.axis(position)] = step.extent
    if stage.reduce:
        _verify_reduction(stage, stage.reduce)
        require(not any(name.is_reduced for name in stage.varies[-1]), "a reduced axis is used outside its reduction")
    require(len(reachable(body, [len(body) - 1])) == len(body), "a step is never used")


def verify(program: Affine) -> None:
    verifying.verify_program(program.weights, program.entries)
    for entry in program.entries:
        require(not entry.sizes or entry.role is Role.BLOCK, "only a block lists its sizes")
        if entry.control:
            verify_control(entry, program.entries)
            continue
        types = leaf_types(program.weights, entry.inputs)
        for stage in entry.stages:
            with blaming(stage.name):
                _verify_stage(stage, types)
            declare(types, stage.name, stage.dtype, stage.shape)
        verifying.verify_interface(entry, program.weights, types)
        own_stages = {stage.name for stage in entry.stages}.intersection(entry.results)
        require(len(own_stages) == len(entry.results), "each output, update and check must be a stage of its own")
        for check in entry.checks:
            require(types[check.tensor] == TensorType(DType.I64, ()), "a check must be a scalar i64")
