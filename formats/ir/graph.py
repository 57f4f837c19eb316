"""The graph stage: operations whose sizes are not solved yet.

The tensor language writes operations whose shapes are inferred. Imported models write explicit
ones, which state their result's sizes, put every axis in the output row, and broadcast any size 1.
"""

import typing
from collections.abc import Iterable

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.control.bodies import Control, Nesting
from ocannlc.formats.ir.data import Data
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Occasion, Reduction, result_type
from ocannlc.formats.ir.program import Update
from ocannlc.formats.ir.refs import Ref, parts, refs_in
from ocannlc.formats.ir.rows import Row
from ocannlc.formats.ir.sizes import CALCULATIONS, Calc, Captured, Cell, Size
from ocannlc.formats.ir.spec import check_spec, parse_spec
from ocannlc.formats.ir.verifiers.verifying import blaming, refuse, require


@frozen
class Origin:
    """Where the user wrote an operation, and what stands there."""

    place: str
    code: str = ""


@frozen
class Input:
    name: str
    batch: Row = ()
    input: Row = ()
    output: Row = ()
    explicit: bool = False
    # With this it is a constant, and no call supplies it.
    fixed: Data | None = None

    @property
    def rows(self) -> tuple[Row, Row, Row]:
        return self.batch, self.input, self.output


@frozen
class Param:
    """A weight. A row that is None is open, and one with no name is a constant."""

    name: str | None
    data: Data
    input: Row | None = None
    output: Row | None = None
    trainable: bool = True
    explicit: bool = False
    # The shape of the array that the data came from, which the solved shape must equal.
    given_shape: tuple[int, ...] | None = None
    # The type that `lower` is to keep it in.
    storage: DType | None = None
    # Whether it stays even if nothing reads it, so that a checkpoint has all of a PyTorch module's state.
    kept: bool = False

    @property
    def rows(self) -> tuple[Row, Row | None, Row | None]:
        return (), self.input, self.output


@frozen
class Literal:
    """Explicit: a small constant, whose cells may depend on sizes."""

    cells: tuple[Size, ...]
    shape: tuple[int, ...] = ()


@frozen
class Iota:
    """0, 1, 2 and so on along one output axis."""

    size: Size
    explicit: bool = False


@frozen
class Random:
    """Uniform in [0, 1), shaped like a tensor. Each value of the scalar `step` gives a new draw."""

    like: Ref
    stream: str
    step: Ref | None = None


@frozen
class Pointwise:
    function: str
    operands: tuple[Ref, ...]


@frozen
class Compose:
    left: Ref
    right: Ref


@frozen
class Transpose:
    source: Ref


@frozen
class Stretch:
    source: Ref


@frozen
class Einsum:
    """Any of the calls that take a spec. `gather` reads its first operand `along` a label, and `scatter` writes it."""

    spec: str
    operands: tuple[Ref, ...]
    call: typing.Literal["einsum", "einmax", "tropical", "concat", "gather", "scatter"] = "einsum"
    dims: tuple[tuple[str, Size], ...] = ()
    along: str = ""
    # A scalar integer. Only the positions of the label `along` that are below it take part.
    limit: Ref | None = None


@frozen
class Read:
    tensor: Ref
    subscripts: tuple[Size, ...]


@frozen
class Contract:
    """Explicit: the operands' product, reduced over the loops `k0`..., for each cell `i0`...

    A combination that reads outside an operand is skipped. With `result`, the only loops are `k0`..., and each
    combination goes to the cell at those subscripts, if there is one.
    """

    shape: tuple[Size, ...]
    operands: tuple[Read, ...]
    over: tuple[Size, ...] = ()
    reduction: Reduction = "sum"
    result: tuple[Size, ...] | None = None


@frozen
class Gather:
    """Explicit: the table, with the loop `p0` taken from `indices`. With `wrap`, negative ones count from the end."""

    shape: tuple[Size, ...]
    table: Read
    indices: Read
    extent: Size
    wrap: bool = True


@frozen
class Scatter:
    """Explicit: the base, with a value accumulated into the cell `[index, i1, i2...]` for each `k0`..., in order.

    The reads use the base's axes from `i1` on, and the loops `over`. Negative indices count from the end.
    """

    shape: tuple[Size, ...]
    base: Ref
    values: Read
    indices: Read
    over: tuple[Size, ...]
    reduction: Reduction = "last"


@frozen
class Reshape:
    """Explicit. With `rank`, the source must have that many axes."""

    source: Ref
    shape: tuple[Size, ...]
    rank: int | None = None


@frozen
class Concat:
    """Explicit: the operands, one after another along an axis."""

    shape: tuple[Size, ...]
    operands: tuple[Ref, ...]
    axis: int


@frozen
class Require:
    """Explicit: the source. The call fails with the message unless the condition, a scalar, holds."""

    shape: tuple[Size, ...]
    source: Ref
    condition: Ref
    message: str


@frozen
class Caveat:
    """Explicit: the source, with a message that `grad` gives on an occasion."""

    shape: tuple[Size, ...]
    source: Ref
    occasion: Occasion
    message: str


@frozen
class Sort:
    """Explicit: along the last axis, the positions of the source's first cells, as `shaped.Sort` orders them."""

    shape: tuple[Size, ...]
    source: Ref
    descending: bool = False


@frozen
class AsSize:
    """The source, a scalar whose value sizes may use."""

    source: Ref


Leaf = Input | Param | Literal | Iota
Explicit = Contract | Gather | Scatter | Reshape | Concat | Require | Caveat | Sort
Operation = Leaf | Explicit | Random | Pointwise | Compose | Transpose | Stretch | Einsum | AsSize | Control

OPERAND_COUNTS = {"einsum": range(1, 4), "einmax": (1,), "tropical": (2,), "gather": (2,), "scatter": (3,)}
_LOOKUPS = ("gather", "scatter")


@frozen
class Node:
    name: Ref
    dtype: DType
    operation: Operation
    origin: Origin


@frozen
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[tuple[str, Ref], ...]
    updates: tuple[Update, ...] = ()


def operands(operation: Operation) -> tuple[Ref, ...]:
    """The tensors whose values an operation reads."""
    match operation:
        case Input() | Param() | Literal() | Iota():
            return ()
        case Random(step=step):
            return (step,) if step else ()
        case Einsum(limit=limit) if limit:
            return (*operation.operands, limit)
        case Pointwise() | Einsum() | Concat():
            return operation.operands
        case Compose(left, right):
            return left, right
        case Transpose(source) | Stretch(source) | Reshape(source) | Caveat(source=source) | Sort(_, source):
            return (source,)
        case AsSize(source):
            return (source,)
        case Require(source=source, condition=condition):
            return source, condition
        case Contract():
            return tuple(read.tensor for read in operation.operands)
        case Gather(table=table, indices=indices):
            return table.tensor, indices.tensor
        case Scatter(base=base, values=values, indices=indices):
            return base, values.tensor, indices.tensor
        case _:
            return tuple(refs_in(operation))


def needed_tensors(graph: Graph, deciding: Iterable[Ref] = ()) -> set[Ref]:
    """The tensors whose values matter, with those that are `deciding` a size. The others only lent their sizes."""
    needed = {*deciding, *(tensor for _, tensor in graph.outputs)}
    needed.update(node.name for node in graph.nodes if isinstance(node.operation, AsSize))
    needed.update(name for update in graph.updates for name in (update.weight, update.tensor))
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(operands(node.operation))
    return needed


def type_problem(operation: Operation, dtype: DType, given: list[DType]) -> str | None:
    """Why an operation cannot give this type from operands of those types."""
    if isinstance(operation, Control):
        return bodies.type_problem(operation, dtype, given)
    if isinstance(operation, Sort):
        return None if dtype is DType.I64 and not given[0].is_narrow else "a sort takes no narrow type, and gives i64"
    if isinstance(operation, Pointwise):
        found = result_type(operation.function, given, dtype)
        if isinstance(found, str):
            return found
        given = [found]
    elif isinstance(operation, Random):
        fits = dtype is DType.F32 and all(step.is_integer for step in given)
        return None if fits else "random values are f32, and their step is an integer"
    elif isinstance(operation, Gather | Scatter) or (isinstance(operation, Einsum) and operation.along):
        if not given[-1].is_integer:
            return f"indices and limits must be integers, not {given[-1]}"
        given = given[:-1]
    elif isinstance(operation, Require):
        if given[-1] is not DType.BOOL:
            return f"a condition must be bool, not {given[-1]}"
        given = given[:-1]
    if any(other is not dtype for other in given):
        return f"the types {' and '.join(sorted({str(other) for other in [*given, dtype]}))} do not match"
    return None


def check_einsum(einsum: Einsum) -> str | None:
    """Why the call is wrong, whatever the shapes are. A wrong spec raises."""
    count = len(einsum.operands)
    if count not in OPERAND_COUNTS.get(einsum.call, range(1, count + 1)):
        return f"{einsum.call} does not take {count} operands"
    if einsum.call not in _LOOKUPS and bool(einsum.along) != bool(einsum.limit):
        return "a limit and its label go together"
    if einsum.limit and (einsum.call in (*_LOOKUPS, "concat") or count > 2):
        return "only a reduction of one or two operands takes a limit"
    spec = check_spec(einsum.spec, count, concat=einsum.call == "concat")
    along = [einsum.along] if einsum.along or einsum.call in _LOOKUPS else []
    for name in (*dict(einsum.dims), *along):
        if name not in spec.names:
            return f"the spec {einsum.spec!r} has no label {name!r}"
    return None


def naming_problem(nodes: Iterable[Node]) -> str | None:
    """Says where two inputs, or two parameters, have one name."""
    claimed: dict[tuple[str, str], Node] = {}
    for node in nodes:
        if isinstance(leaf := node.operation, Input | Param) and leaf.name is not None:
            kind = "inputs" if isinstance(leaf, Input) else "parameters"
            if (first := claimed.setdefault((kind, leaf.name), node)) is not node:
                return f"two {kind} are named {leaf.name!r}, at {first.origin.place} and {node.origin.place}"
    return None


def _verify_node(node: Node, earlier: dict[Ref, Node]) -> None:
    require(node.name not in earlier, "it is defined twice")
    operation = node.operation
    for part in parts(operation):
        if isinstance(part, Ref):
            require(part in earlier, f"{part} is not defined before it")
        elif isinstance(part, Calc):
            require(part.function in CALCULATIONS, f"sizes have no function {part.function!r}")
        elif isinstance(part, Cell) and part.tensor in earlier:
            require(isinstance(earlier[part.tensor].operation, AsSize), f"{part.tensor} was not made by as_size")
        elif isinstance(part, Captured) and part.tensor in earlier:
            maker = earlier[part.tensor].operation
            has_label = isinstance(maker, Einsum) and part.label in parse_spec(maker.spec).names
            require(has_label, f"{part.tensor} was not made by a spec with the label {part.label!r}")
    match operation:
        case Einsum():
            refuse(check_einsum(operation))
        case Param(storage=DType() as storage):
            require(storage.is_float and node.dtype.is_float, "only a float can be stored as another type of float")
        case Contract() | Concat():
            require(operation.operands, "it has no operands")
    refuse(type_problem(operation, node.dtype, [earlier[name].dtype for name in operands(operation)]))


def nesting_of(graph: Graph) -> Nesting:
    nesting = Nesting()
    for node in graph.nodes:
        with blaming(node.name):
            nesting.add(node.name, node.operation, refs_in(node.operation))
    return nesting


def verify(graph: Graph) -> None:
    refuse(naming_problem(graph.nodes))
    nodes: dict[Ref, Node] = {}
    for node in graph.nodes:
        with blaming(node.name):
            _verify_node(node, nodes)
        nodes[node.name] = node
    scopes = nesting_of(graph).scopes if any(isinstance(node.operation, Control) for node in graph.nodes) else {}
    for name, tensor in graph.outputs:
        require(tensor in nodes, f"output {name!r}: {tensor} is not defined")
        require(not scopes.get(tensor), f"output {name!r}: {tensor} exists only within a body")
    for update in graph.updates:
        weight, value = nodes.get(update.weight), nodes.get(update.tensor)
        matches = weight and value and isinstance(weight.operation, Param) and weight.dtype is value.dtype
        require(matches, f"{update.weight} must be a parameter with the type of {update.tensor}")
