"""The affine stage: each tensor is one expression over the box of its axes `i0`, `i1`...

An expression is a straight-line body, so that shared values stay shared. Steps name their operands
by position, and the last step is the result.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import FormatError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.functions import ACCUMULATE, MARKERS, Reduction, result_type
from ocannlc.formats.ir.index import Index, axes, extents_of, names_in
from ocannlc.formats.ir.program import (
    Port,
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

    def at(self, values: Mapping[str, Index]) -> "Load":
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
class Reduce:
    """One operand reduced over the axes `k0`, `k1`..., or the sum of two operands' fused products.

    The canonical order is row-major. With `lanes` above 1, the last axis is dealt in turn to that
    many accumulators, and the upper half of them is then folded onto the lower until one is left.

    With a `limit`, an index and an i64 step that is the same everywhere, a term counts only if the index is below it.

    A sum's `span` is an index and two i64 steps that no term changes. It promises that wherever the index is not from
    the first up to the second, the term is zero or the cell is never needed. It only lets code skip work.

    With `into`, a position, it is a scatter: a cell starts as the step `onto`, and takes only the terms whose
    position is its `i0`. It is then the stage's last step, and neither the terms nor their positions use `i0`.

    Two sums of products need a processor's 16-bit arithmetic. One of f16 operands rounds every step to f16. With
    `pairs`, each operand is a `pair`, and a term adds to an f32 the product of the high halves and then of the low.
    """

    dtype: DType
    reduction: Reduction
    operands: tuple[int, ...]
    extents: Shape
    lanes: int = 1
    into: int | None = None
    onto: int | None = None
    limit: tuple[Index, int] | None = None
    pairs: bool = False
    span: tuple[Index, int, int] | None = None

    @property
    def arithmetic(self) -> DType:
        """The type that its instructions take."""
        return DType.BF16 if self.pairs else self.dtype


Step = Const | Load | IndexValue | Within | Position | Apply | Reduce
Body = tuple[Step, ...]


@frozen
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

    @property
    def reduce(self) -> Reduce | None:
        return next((step for step in self.body if isinstance(step, Reduce)), None)

    @property
    def scatters(self) -> bool:
        return isinstance(last := self.body[-1], Reduce) and last.into is not None

    @property
    def scatter_base(self) -> Ref | None:
        """The tensor that a scatter's cells start from, if they are simply its cells."""
        start = self.body[last.onto] if isinstance(last := self.body[-1], Reduce) and last.onto is not None else None
        return start.tensor if isinstance(start, Load) and start.index == axes("i", self.shape) else None

    @property
    def loads(self) -> list[Load]:
        return [step for step in self.body if isinstance(step, Load)]

    @property
    def extents(self) -> dict[str, int]:
        reduce = self.reduce
        return extents_of("i", self.shape) | extents_of("k", reduce.extents if reduce else ())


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
    if isinstance(step, Reduce):
        return tuple(each[0] for each in (step.limit, step.span) if each)
    return (step.index,) if isinstance(step, IndexValue | Within) else ()


def inputs(step: Step) -> tuple[int, ...]:
    """The earlier steps that this one uses, as operands or as position axes."""
    if isinstance(step, Reduce):
        extras = step.into, step.onto, step.limit[1] if step.limit else None, *(step.span[1:] if step.span else ())
        return (*step.operands, *(extra for extra in extras if extra is not None))
    if isinstance(step, Apply):
        return step.operands
    if isinstance(step, Position):
        return (step.operand,)
    return tuple(sorted(int(name[1:]) for name in names_in(indices(step)) if name[0] == "p"))


def dependencies(body: Body) -> list[frozenset[str]]:
    """For each step, the `i` and `k` axes that its value varies with."""
    found: list[frozenset[str]] = []
    for step in body:
        names = {name for name in names_in(indices(step)) if name[0] != "p"}
        names.update(*(found[operand] for operand in inputs(step)))
        names.update(["i0"] if isinstance(step, Reduce) and step.into is not None else ())
        found.append(frozenset(n for n in names if n[0] == "i" or not isinstance(step, Reduce)))
    return found


def reachable(body: Sequence[Step], roots: Iterable[int], *, through_reduce: bool = True) -> list[int]:
    """The steps that the roots need, in order."""
    needed = set(roots)
    for position in range(max(needed, default=-1), -1, -1):
        if position in needed and (through_reduce or not isinstance(body[position], Reduce)):
            needed.update(inputs(body[position]))
    return sorted(needed)


def reads_other_cells(stage: Stage, tensor: Ref) -> bool:
    """Whether the stage, written over this tensor, could read a cell that it has already changed."""
    reduce, own = stage.reduce, axes("i", stage.shape)
    per_term = reachable(stage.body, inputs(reduce)[:2]) if reduce and stage.scatters else []
    loads = ((n, step) for n, step in enumerate(stage.body) if isinstance(step, Load) and step.tensor == tensor)
    return any(load.index != own or number in per_term for number, load in loads)


def types_of(weights: Iterable[Weight], entry: Entry) -> Types:
    return leaf_types(weights, entry.inputs) | {stage.name: stage.type for stage in entry.stages}


def _step_problem(step: Step, earlier: Body, extents: dict[str, int], types: Types) -> str | None:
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
        case Reduce(dtype, reduction, operands, sizes, lanes):
            given = given[: len(operands)]
            declare({}, Ref("a reduction"), dtype, sizes)
            fused = len(given) == 2 and reduction == "sum"
            if step.pairs:
                found = DType.F32 if fused and given == [DType.U32] * 2 else "a dot of pairs takes two u32 operands"
            elif fused and given == [DType.F16] * 2:
                found = DType.F16
            else:
                found = result_type(ACCUMULATE[reduction], given if fused else given * 2, dtype)
            if not sizes or prod(sizes) < 1 or lanes not in (1, VIRTUAL_LANES):
                found = f"a reduction needs at least one term, and 1 or {VIRTUAL_LANES} lanes"
    return None if found is step.dtype else found if isinstance(found, str) else f"a step gives {found}"


def _scatter_problem(stage: Stage, reduce: Reduce) -> str | None:
    if reduce.into is None or reduce.onto is None:
        return "a scatter needs both `into` and `onto`"
    position, varies = stage.body[reduce.into], dependencies(stage.body)
    valid = (
        stage.scatters
        and (len(reduce.operands), reduce.lanes, reduce.limit or reduce.span, stage.body[reduce.onto].dtype)
        == (1, 1, None, reduce.dtype)
        and isinstance(position, Position)
        and stage.shape[:1] == (position.extent,)
        and "i0" not in varies[reduce.operands[0]] | varies[reduce.into]
        and not any(name[0] == "k" for name in varies[reduce.onto])
    )
    return None if valid else "a scatter is a last step of one operand, and only `onto` may use i0"


def _problem(stage: Stage, types: Types) -> str | None:
    if not 1 <= len(stage.body) <= MAX_STEPS:
        return f"an expression has 1 to {MAX_STEPS} steps"
    if sum(isinstance(step, Reduce) for step in stage.body) > 1:
        return "an expression has at most one reduction"
    extents = stage.extents
    for position, step in enumerate(stage.body):
        if problem := _step_problem(step, stage.body[:position], extents, types):
            return problem
        if isinstance(step, Position):
            extents[f"p{position}"] = step.extent
    reduce = stage.reduce
    if reduce and reduce.limit:
        index, bound = reduce.limit
        varies = dependencies(stage.body)[bound] or any(name[0] == "p" for name in index.names())
        if varies or stage.body[bound].dtype is not DType.I64:
            return "a limit compares an index of plain axes with one i64"
    if reduce and reduce.span:
        index, *ends = reduce.span
        by_term = any(name[0] == "k" for end in ends for name in dependencies(stage.body)[end])
        looked_up = any(name[0] == "p" for name in index.names())
        if by_term or looked_up or any(stage.body[end].dtype is not DType.I64 for end in ends):
            return "a span is an index of plain axes, between two i64 values that are the same for every term"
        if reduce.reduction != "sum":
            return "only a sum can have a span"
    if reduce and (reduce.into, reduce.onto, reduce.reduction == "last") != (None, None, False):
        return _scatter_problem(stage, reduce) or _use_problem(stage)
    return _use_problem(stage)


def _use_problem(stage: Stage) -> str | None:
    if any(name[0] == "k" for name in dependencies(stage.body)[-1]):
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
