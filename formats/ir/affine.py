"""The affine stage: each tensor is one expression over the box of its axes `i0`, `i1`...

An expression is a straight-line body, so that shared values stay shared. Steps name their operands
by position, and the last step is the result.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import FormatError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.axes import LOOKUP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.functions import ACCUMULATE, MARKERS, Reduction, result_type
from ocannlc.formats.ir.index import Index, axes, extents_of, names_in
from ocannlc.formats.ir.program import (
    Port,
    Role,
    Shape,
    TensorType,
    Types,
    Update,
    Weight,
    access_problem,
    declare,
    index_problem,
    leaf_types,
    verify_ports,
    verify_updates,
    verify_weights,
)

MAX_STEPS = 200
NO_FAULT = -(1 << 63)
VIRTUAL_LANES = 16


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
        """With these values for its axes."""
        return Load(self.dtype, self.tensor, tuple(part.substitute(values) for part in self.index))


@frozen
class IndexValue:
    index: Index
    dtype: DType = DType.I64


@frozen
class Within:
    """The guard `0 <= index < extent`."""

    index: Index
    extent: int
    dtype: DType = DType.BOOL


@frozen
class Position:
    """An i64 value clamped to `range(extent)`. As step n of a body, it defines the axis `pn`."""

    operand: int
    extent: int
    dtype: DType = DType.I64


@frozen
class Apply:
    """A scalar function, or `pair`, which puts two bf16 values in the low and the high half of a u32."""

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
    """A promise that lets code skip work: unless `first <= index < end`, the term is zero or the cell is never needed.

    `first` and `end` are i64 steps that no term changes.
    """

    index: Index
    first: int
    end: int


@frozen
class Reduce:
    """The sum, product, maximum or minimum of `term` over the axes `k0`, `k1`... Only a sum can have a span.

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
    """

    dtype: DType
    operands: tuple[int, int]
    extents: Shape
    lanes: int = 1
    limit: Limit | None = None
    span: Span | None = None
    pairs: bool = False

    @property
    def reduction(self) -> Reduction:
        return "sum"

    @property
    def arithmetic(self) -> DType:
        """The type that its instructions take."""
        return DType.BF16 if self.pairs else self.dtype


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

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @cached_property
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
    def virtual_lanes(self) -> int:
        """How many accumulators the canonical order deals its terms to."""
        return step.lanes if isinstance(step := self.reduce, Reduce | Dot) else 1

    @property
    def scatters(self) -> bool:
        return isinstance(self.body[-1], Scatter)

    @property
    def scatter_base(self) -> Ref | None:
        """The tensor that a scatter's cells start from, if they are simply its cells."""
        start = self.body[last.onto] if isinstance(last := self.body[-1], Scatter) else None
        return start.tensor if isinstance(start, Load) and start.index == axes(RESULT, self.shape) else None

    @property
    def loads(self) -> list[Load]:
        return [step for step in self.body if isinstance(step, Load)]

    @property
    def extents(self) -> dict[AxisName, int]:
        reduce = self.reduce
        return extents_of(RESULT, self.shape) | extents_of(REDUCED, reduce.extents if reduce else ())

    @cached_property
    def varies(self) -> list[frozenset[AxisName]]:
        """For each step, the axes that its value varies with."""
        return dependencies(self.body)

    @cached_property
    def term_steps(self) -> frozenset[int]:
        """The steps that each term of the reduction needs."""
        return frozenset(reachable(self.body, self.reduce.operands if self.reduce else ()))

    @cached_property
    def cell_steps(self) -> frozenset[int]:
        """The steps that each cell needs, once the reduction is done."""
        return frozenset(reachable(self.body, [len(self.body) - 1], through_reduce=False))

    @cached_property
    def signature(self) -> str:
        """A text that is equal for stages which differ only in their tensors' names."""
        slots = {name: number for number, name in enumerate(dict.fromkeys(load.tensor for load in self.loads))}
        steps = [(slots[s.tensor], s.dtype, *map(str, s.index)) if isinstance(s, Load) else s for s in self.body]
        return repr((self.shape, steps))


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

    @property
    def results(self) -> list[Ref]:
        return [result.tensor for group in (self.outputs, self.updates, self.checks) for result in group]


@frozen
class Affine:
    weights: tuple[Weight, ...]
    entries: tuple[Entry, ...]


def indices(step: Step) -> tuple[Index, ...]:
    if isinstance(step, Load):
        return step.index
    if isinstance(step, Reduce | Dot):
        return tuple(each.index for each in (step.limit, step.span) if each)
    return (step.index,) if isinstance(step, IndexValue | Within) else ()


def inputs(step: Step) -> tuple[int, ...]:
    """The earlier steps that this one uses, as operands or as position axes."""
    if isinstance(step, Scatter):
        return step.term, step.into, step.onto
    if isinstance(step, Reduce | Dot):
        limit, span = step.limit, step.span
        return (*step.operands, *([limit.bound] if limit else []), *([span.first, span.end] if span else []))
    if isinstance(step, Apply):
        return step.operands
    if isinstance(step, Position):
        return (step.operand,)
    return tuple(sorted(name.number for name in names_in(indices(step)) if name.is_lookup))


def dependencies(body: Body) -> list[frozenset[AxisName]]:
    """For each step, the result's axes and the reduced ones that its value varies with."""
    found: list[frozenset[AxisName]] = []
    for step in body:
        names = {name for name in names_in(indices(step)) if not name.is_lookup}
        names.update(*(found[operand] for operand in inputs(step)))
        names.update([RESULT.axis(0)] if isinstance(step, Scatter) else ())
        found.append(frozenset(n for n in names if n.is_result or not isinstance(step, Reducing)))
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


def _step_problem(step: Step, earlier: Body, extents: dict[AxisName, int], types: Types) -> str | None:
    if problem := index_problem(indices(step), extents):
        return problem
    if not all(0 <= operand < len(earlier) for operand in inputs(step)):
        return "a step uses one that does not come before it"
    given = [earlier[operand].dtype for operand in inputs(step)]
    found: DType | str
    match step:
        case Const(dtype, value):
            found = dtype if dtype.holds(value) else f"{value} is not a value of {dtype}"
        case Load(tensor=tensor, index=index):
            found = access_problem(tensor, index, extents, types) or types[tensor].dtype
        case IndexValue():
            found = DType.I64
        case Within():
            found = DType.BOOL if 0 <= step.extent < 1 << 62 else "a guard's extent is out of range"
        case Position():
            found = given[0] if step.extent > 0 and step.dtype is DType.I64 else "a position needs an extent"
        case Apply(function="pair"):
            found = DType.U32 if given == [DType.BF16] * 2 else "pair takes two bf16 operands"
        case Apply(dtype, function):
            found = (
                f"{function} is not part of this stage" if function in MARKERS else result_type(function, given, dtype)
            )
        case Reduce() | Dot() | Scatter():
            found = _total_type(step, given[: len(step.operands)])
    return None if found is step.dtype else found if isinstance(found, str) else f"a step gives {found}"


def _total_type(step: Reducing, operands: list[DType]) -> DType | str:
    """The type of a reduction's total, or why it has none."""
    declare({}, Ref("a reduction"), step.dtype, step.extents)
    if not step.extents or prod(step.extents) < 1:
        return "a reduction needs at least one term"
    if not isinstance(step, Scatter) and step.lanes not in (1, VIRTUAL_LANES):
        return f"a reduction has 1 or {VIRTUAL_LANES} lanes"
    if isinstance(step, Reduce) and step.reduction == "last":
        return "a scatter needs both `into` and `onto`"
    if not isinstance(step, Dot):
        return result_type(ACCUMULATE[step.reduction], operands * 2, step.dtype)
    if step.pairs:
        return DType.F32 if operands == [DType.U32] * 2 else "a dot of pairs takes two u32 operands"
    return DType.F16 if operands == [DType.F16] * 2 else result_type("add", operands, step.dtype)


def _scatter_problem(stage: Stage, scatter: Scatter) -> str | None:
    position, varies = stage.body[scatter.into], dependencies(stage.body)
    valid = (
        stage.scatters
        and stage.body[scatter.onto].dtype is scatter.dtype
        and isinstance(position, Position)
        and stage.shape[:1] == (position.extent,)
        and RESULT.axis(0) not in varies[scatter.term] | varies[scatter.into]
        and not any(name.is_reduced for name in varies[scatter.onto])
    )
    return None if valid else "a scatter is a last step of one operand, and only `onto` may use i0"


def _bounds_problem(stage: Stage, step: Reduce | Dot) -> str | None:
    if limit := step.limit:
        varies = dependencies(stage.body)[limit.bound] or any(name.is_lookup for name in limit.index.names())
        if varies or stage.body[limit.bound].dtype is not DType.I64:
            return "a limit compares an index of plain axes with one i64"
    if span := step.span:
        ends = span.first, span.end
        by_term = any(name.is_reduced for end in ends for name in dependencies(stage.body)[end])
        looked_up = any(name.is_lookup for name in span.index.names())
        if by_term or looked_up or any(stage.body[end].dtype is not DType.I64 for end in ends):
            return "a span is an index of plain axes, between two i64 values that are the same for every term"
        if step.reduction != "sum":
            return "only a sum can have a span"
    return None


def _problem(stage: Stage, types: Types) -> str | None:
    if not 1 <= len(stage.body) <= MAX_STEPS:
        return f"an expression has 1 to {MAX_STEPS} steps"
    if sum(isinstance(step, Reducing) for step in stage.body) > 1:
        return "an expression has at most one reduction"
    extents = stage.extents
    for position, step in enumerate(stage.body):
        if problem := _step_problem(step, stage.body[:position], extents, types):
            return problem
        if isinstance(step, Position):
            extents[LOOKUP.axis(position)] = step.extent
    if reduce := stage.reduce:
        problem = _scatter_problem(stage, reduce) if isinstance(reduce, Scatter) else _bounds_problem(stage, reduce)
    return problem or _use_problem(stage)


def _use_problem(stage: Stage) -> str | None:
    if any(name.is_reduced for name in dependencies(stage.body)[-1]):
        return "a reduced axis is used outside its reduction"
    if len(reachable(stage.body, [len(stage.body) - 1])) != len(stage.body):
        return "a step is never used"
    return None


def verify(program: Affine) -> None:
    verify_weights(program.weights, [entry.name for entry in program.entries])
    for entry in program.entries:
        types = leaf_types(program.weights, entry.inputs)
        for stage in entry.stages:
            if problem := _problem(stage, types):
                raise FormatError(f"{stage.name}: {problem}")
            declare(types, stage.name, stage.dtype, stage.shape)
        verify_ports(entry.inputs, entry.outputs, types)
        verify_updates(entry.updates, program.weights, types)
        computed = {stage.name for stage in entry.stages}
        if len(set(entry.results)) < len(entry.results) or not computed.issuperset(entry.results):
            raise FormatError("each output, update and check must be a stage of its own")
        if any(types[check.tensor] != TensorType(DType.I64, ()) for check in entry.checks):
            raise FormatError("a check must be a scalar i64")
