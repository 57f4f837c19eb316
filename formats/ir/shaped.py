"""The shaped stage: one primitive for each tensor, with every size and index map solved.

Unless an operation says otherwise, its loops `i0`, `i1`... are the axes of its result.
"""

from math import prod
from typing import Literal

from ocannlc.formats.errors import FormatError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.control.bodies import Control
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.functions import ACCUMULATE, FUNCTIONS, Occasion, Reduction
from ocannlc.formats.ir.indexing.axes import LOOKUP, RESULT
from ocannlc.formats.ir.indexing.index import Index, extents_of
from ocannlc.formats.ir.indexing.symbolic import Count, Formula, at_shortest, is_free, surely, typical
from ocannlc.formats.ir.program import (
    MAX_CELLS,
    Port,
    Requirement,
    Role,
    Shape,
    Types,
    Update,
    Weight,
    declare,
    leaf_types,
)
from ocannlc.formats.ir.refs import Namer, Ref, refs_in
from ocannlc.formats.ir.verifiers import verifying
from ocannlc.formats.ir.verifiers.verifying import blaming, refuse, require, type_of, verify_function, verify_indices


@frozen
class Access:
    tensor: Ref
    index: tuple[Index, ...]


@frozen
class Constant:
    value: Number | Formula


@frozen
class Iota:
    """Each cell's row-major position."""


@frozen
class Random:
    """Cells `step * cells` onwards of the random stream `key`."""

    key: int
    step: Ref | None = None


@frozen
class Pointwise:
    function: str
    operands: tuple[Access, ...]


@frozen
class Limit:
    """Holds where the index is below the tensor, a scalar integer that is known only at run time."""

    index: Index
    tensor: Ref


@frozen
class Contract:
    """At every point of `loops`, combine the operands and accumulate into the cell `result`.

    Cells start at the reduction's neutral element. A point that lies outside an operand or the result is skipped,
    and so is one where the limit does not hold.
    """

    loops: Shape
    result: tuple[Index, ...]
    operands: tuple[Access, ...]
    reduction: Reduction = "sum"
    combine: Literal["mul", "add"] = "mul"
    limit: Limit | None = None


@frozen
class Gather:
    """The table, with its axis `p0` taken from `indices`. An index out of range fails the call.

    With `wrap`, negative indices count from the end. `origin` is for the error message.
    """

    table: Access
    indices: Access
    extent: Count
    wrap: bool
    origin: str


@frozen
class Scatter:
    """The base, with a value accumulated into the cell `[index, i0, i1...]` at every point of `loops`, in order.

    The result's axes after its first are the leading loops. The indices are treated as a gather's.
    """

    base: Ref
    loops: Shape
    values: Access
    indices: Access
    reduction: Reduction
    wrap: bool
    origin: str


@frozen
class Require:
    """The source. The call fails with the message unless the condition, a scalar, holds."""

    source: Ref
    condition: Ref
    message: str


@frozen
class Caveat:
    """The source, with a message that `grad` gives on an occasion."""

    source: Ref
    occasion: Occasion
    message: str


@frozen
class Reshape:
    source: Ref


@frozen
class Concat:
    operands: tuple[Ref, ...]
    axis: int


@frozen
class Measure:
    """The source, an i64 scalar, which gives the size its value. `origin` is for the error message."""

    source: Ref
    size: Count
    origin: str


@frozen
class Sort:
    """Along the last axis, the positions of as many of the source's cells as the result has, from the least.

    Equal cells keep their order, and NaN is larger than any number.
    """

    source: Ref
    descending: bool = False


Plain = Constant | Iota | Random | Pointwise | Contract | Gather | Scatter | Require | Caveat | Reshape | Concat
"""The operations that become stages."""
Operation = Plain | Measure | Sort | Control


@frozen
class Node:
    name: Ref
    dtype: DType
    shape: Shape
    operation: Operation


@frozen
class Entry:
    name: str
    inputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Port, ...]
    updates: tuple[Update, ...] = ()
    role: Role = Role.CALL
    requirements: tuple[Requirement, ...] = ()

    @property
    def has_control(self) -> bool:
        return not all(isinstance(node.operation, Plain) for node in self.nodes)


@frozen
class Shaped:
    weights: tuple[Weight, ...]
    entries: tuple[Entry, ...]


def namer_for(program: Shaped) -> Namer:
    """It gives names that no entry has."""
    ports = (port.tensor for entry in program.entries for port in entry.inputs)
    nodes = (node.name for entry in program.entries for node in entry.nodes)
    return Namer([*(weight.tensor for weight in program.weights), *ports, *nodes])


def accesses(operation: Operation) -> tuple[Access, ...]:
    if isinstance(operation, Gather):
        return operation.table, operation.indices
    if isinstance(operation, Scatter):
        return operation.values, operation.indices
    return operation.operands if isinstance(operation, Pointwise | Contract) else ()


def operands(operation: Operation) -> tuple[Ref, ...]:
    if isinstance(operation, Random):
        return (operation.step,) if operation.step else ()
    if isinstance(operation, Reshape | Caveat | Measure | Sort):
        return (operation.source,)
    if isinstance(operation, Control):
        return tuple(refs_in(operation))
    if isinstance(operation, Scatter):
        return operation.base, operation.values.tensor, operation.indices.tensor
    if isinstance(operation, Require):
        return operation.source, operation.condition
    if isinstance(operation, Concat):
        return operation.operands
    limit = (operation.limit.tensor,) if isinstance(operation, Contract) and operation.limit else ()
    return (*(access.tensor for access in accesses(operation)), *limit)


def stated_sizes(node: Node) -> Shape:
    """The sizes that a node takes from a value or from another body, and so either defines or checks."""
    if isinstance(node.operation, Measure):
        return (node.operation.size,)
    return node.shape if isinstance(node.operation, bodies.Carried | bodies.Closing) else ()


def range_fault(lookup: Gather | Scatter, extent: int) -> str:
    """The message of the check for an index out of range."""
    lowest = -extent if lookup.wrap else 0
    return f"the index {{}} is out of range: {lookup.origin} takes {lowest} to {extent - 1}"


def _verify_accesses(node: Node, types: Types) -> None:
    operation = node.operation
    loops = operation.loops if isinstance(operation, Contract | Scatter) else node.shape
    for access in accesses(operation):
        shape, extents = type_of(access.tensor, types, access.index).shape, extents_of(RESULT, loops)
        if isinstance(operation, Gather) and access is operation.table:
            extents[LOOKUP.axis(0)] = operation.extent
        verify_indices(access.index, extents)
        if not isinstance(operation, Contract) and 0 not in extents.values():
            # Over a free size it may not be provable. The load is then guarded, as any is.
            inside = (
                is_free(size, *index.bounds()) or index.is_within(size)
                for index, size in zip(access.index, shape, strict=True)
            )
            require(all(inside), f"it reads outside {access.tensor}")


def _verify_contract(node: Node, contract: Contract) -> None:
    declare({}, node.name, node.dtype, tuple(min(typical(extent), 1) for extent in contract.loops))
    require(max(map(at_shortest, contract.loops), default=0) <= MAX_CELLS, "a loop has at most 2^40 steps")
    limited = [contract.limit.index] if contract.limit else []
    verify_indices([*contract.result, *limited], extents_of(RESULT, contract.loops))
    require(len(contract.operands) in (1, 2), "it needs one or two operands")
    require(len(contract.result) == len(node.shape), "it needs one subscript for each axis of its result")
    require(contract.reduction != "last", "only a scatter can keep the last of its terms")
    functions: list[str] = [contract.combine] if len(contract.operands) == 2 else []
    functions += [ACCUMULATE[contract.reduction]] if not surely(prod(contract.loops), prod(node.shape)) else []
    for function in functions:
        require(node.dtype in FUNCTIONS[function][1], f"{node.dtype} cannot be added or multiplied")


def _verify_control(node: Node, operation: Control, types: Types) -> None:
    """Free sizes that differ are compared as the program runs."""

    def require_like(first: Shape, second: Shape) -> None:
        alike = len(first) == len(second) and all(a == b or is_free(a, b) for a, b in zip(first, second, strict=True))
        require(alike, f"the shapes {list(first)} and {list(second)} must be the same")

    refuse(bodies.type_problem(operation, node.dtype, [types[name].dtype for name in operands(operation)]))
    match operation:
        case bodies.Body():
            require_like(node.shape, ())
        case bodies.Repeat(_, carried, count, condition):
            for shape in (node.shape, *(types[name].shape for name in (count, condition) if name)):
                require_like(shape, ())
            for old, new in carried:
                require_like(types[old].shape, types[new].shape)
        case bodies.Branch(condition):
            require_like((*node.shape, *types[condition].shape), ())
        case bodies.Scanned(_, source):
            require(types[source].shape and types[source].shape[1:] == node.shape, "it is a row of its source")
        case bodies.Stacked(_, source, joined=True):
            require(len(node.shape) == len(types[source].shape) == 1, "only vectors can be joined")
        case bodies.Stacked(_, source):
            require(node.shape, "it has an axis for the trips")
            require_like(node.shape[1:], types[source].shape)
        case _:
            for source in operands(operation)[1:]:
                require_like(node.shape, types[source].shape)


def verify_node(node: Node, types: Types) -> None:
    """`types` has the tensors that come before the node."""
    dtype, shape = node.dtype, node.shape
    given = [type_of(name, types) for name in operands(node.operation)]
    if isinstance(node.operation, Control):
        return _verify_control(node, node.operation, types)
    _verify_accesses(node, types)
    # A case takes out of `given` the operands that need not have the node's type.
    match node.operation:
        case Constant(Formula()):
            require(dtype is DType.I64, "a free size is an i64")
        case Constant(value):
            require(dtype.holds(value), f"{value} is not a value of {dtype}")
        case Random(key, step):
            require(dtype is DType.F32 and DType.U64.holds(key), "random values are f32, with a 64-bit key")
            is_counted = not step or (given[-1].dtype.is_integer and given.pop().cells == 1)
            require(is_counted, "the step of a random draw is one number, an integer")
        case Pointwise(function):
            return verify_function(function, [operand.dtype for operand in given], dtype)
        case Gather(extent=extent):
            require(given.pop().dtype.is_integer and typical(extent) >= 0, "indices must be integers")
        case Scatter(loops=loops, reduction=reduction):
            declare({}, node.name, dtype, loops)
            require(given.pop().dtype.is_integer, "its indices must be integers")
            verify_function(ACCUMULATE[reduction], [dtype, dtype], dtype)
            fits = shape and shape == given[0].shape and shape[1:] == loops[: len(shape) - 1]
            require(fits, "it has the shape of its base, whose axes after the first are its leading loops")
        case Require():
            require(given[-1].dtype is DType.BOOL and not given.pop().shape, "its condition is one bool")
            require(given[0].shape == shape, "it has the shape of its source")
        case Caveat():
            require(given[0].shape == shape, "it has the shape of its source")
        case Contract(limit=limit) as contract:
            require(not limit or (given[-1].dtype.is_integer and not given.pop().shape), "a limit is a scalar integer")
            _verify_contract(node, contract)
        case Measure():
            require(dtype is DType.I64 and not (shape or given[0].shape), "a size is measured from one i64")
        case Sort():
            source = given.pop()
            require(dtype is DType.I64 and not source.dtype.is_narrow, "a sort takes no narrow type, and gives i64")
            fits = shape and source.shape and shape[:-1] == source.shape[:-1]
            require(fits and not surely(source.shape[-1] + 1, shape[-1]), "it has its source's lines, or their starts")
        case Reshape():
            # Free counts may be equal only by the entry's requirements. The load is then guarded, as any is.
            counts = given[0].cells, prod(shape)
            require(counts[0] == counts[1] or is_free(*counts), f"{given[0]} cannot be reshaped to {list(shape)}")
        case Concat(axis=axis):
            shapes = [operand.shape for operand in given]
            across = {(len(each), each[:axis], each[axis + 1 :]) for each in (shape, *shapes)}
            if len(across) > 1 or not 0 <= axis < len(shape):
                raise FormatError(f"{', '.join(map(str, given))} cannot be joined along axis {axis}")
            require(sum(each[axis] for each in shapes) == shape[axis], "its operands do not add up to its size")
    require(all(operand.dtype is dtype for operand in given), "its operands' types differ")


def verify(program: Shaped) -> None:
    verifying.verify_program(program.weights, program.entries)
    for entry in program.entries:
        types = leaf_types(program.weights, entry.inputs)
        for node in entry.nodes:
            with blaming(node.name):
                verify_node(node, types)
            declare(types, node.name, node.dtype, node.shape)
        verifying.verify_interface(entry, program.weights, types)
        require(entry.role is not Role.BLOCK, "only `lower` makes blocks")
        if entry.has_control:
            from ocannlc.formats.ir.control.regions import Regions

            Regions(entry)
