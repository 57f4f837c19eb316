"""The shaped stage: one primitive for each tensor, with every size and index map solved.

Unless an operation says otherwise, its loops `i0`, `i1`... are the axes of its result.
"""

from math import prod
from typing import Literal

from ocannlc.formats.codec.records import Namer, Ref
from ocannlc.formats.errors import FormatError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.axes import LOOKUP, RESULT
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.functions import ACCUMULATE, FUNCTIONS, Occasion, Reduction, result_type
from ocannlc.formats.ir.index import Index, extents_of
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


@frozen
class Access:
    tensor: Ref
    index: tuple[Index, ...]


@frozen
class Constant:
    value: Number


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
    extent: int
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


Operation = Constant | Iota | Random | Pointwise | Contract | Gather | Scatter | Require | Caveat | Reshape | Concat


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
    if isinstance(operation, Reshape | Caveat):
        return (operation.source,)
    if isinstance(operation, Scatter):
        return operation.base, operation.values.tensor, operation.indices.tensor
    if isinstance(operation, Require):
        return operation.source, operation.condition
    if isinstance(operation, Concat):
        return operation.operands
    limit = (operation.limit.tensor,) if isinstance(operation, Contract) and operation.limit else ()
    return (*(access.tensor for access in accesses(operation)), *limit)


def range_fault(lookup: Gather | Scatter, extent: int) -> str:
    """The message of the check for an index out of range."""
    lowest = -extent if lookup.wrap else 0
    return f"the index {{}} is out of range: {lookup.origin} takes {lowest} to {extent - 1}"


def _access_problem(node: Node, types: Types) -> str | None:
    operation = node.operation
    loops = operation.loops if isinstance(operation, Contract | Scatter) else node.shape
    for access in accesses(operation):
        extents = extents_of(RESULT, loops)
        if isinstance(operation, Gather) and access is operation.table:
            extents[LOOKUP.axis(0)] = operation.extent
        if wrong := access_problem(access.tensor, access.index, extents, types):
            return wrong
        shape = types[access.tensor].shape
        if isinstance(operation, Contract) or 0 in extents.values():
            continue
        if not all(map(Index.is_within, access.index, shape)):
            return f"it reads outside {access.tensor}"
    return None


def _contract_problem(node: Node, contract: Contract) -> str | None:
    declare({}, node.name, node.dtype, tuple(min(extent, 1) for extent in contract.loops))
    if wrong := index_problem(
        (*contract.result, *([contract.limit.index] if contract.limit else ())), extents_of(RESULT, contract.loops)
    ):
        return wrong
    if len(contract.result) != len(node.shape) or not 1 <= len(contract.operands) <= 2:
        return "it needs one or two operands, and one subscript for each axis of its result"
    functions: list[str] = [contract.combine] if len(contract.operands) == 2 else []
    functions += [ACCUMULATE[contract.reduction]] if prod(contract.loops) > prod(node.shape) else []
    if contract.reduction == "last":
        return "only a scatter can keep the last of its terms"
    if any(node.dtype not in FUNCTIONS[function][1] for function in functions):
        return f"{node.dtype} cannot be added or multiplied"
    return None


def problem(node: Node, types: Types) -> str | None:
    """Why a node is not valid after these tensors."""
    operation = node.operation
    for name in operands(operation):
        if name not in types:
            return f"{name} is not defined before it"
    if wrong := _access_problem(node, types):
        return wrong
    given = [types[name] for name in operands(operation)]
    match operation:
        case Constant(value):
            return None if node.dtype.holds(value) else f"{value} is not a value of {node.dtype}"
        case Iota():
            return None
        case Random(key):
            scalars = all(step.dtype.is_integer and step.cells == 1 for step in given)
            fits = node.dtype is DType.F32 and scalars and DType.U64.holds(key)
            return None if fits else "random values are f32, with a 64-bit key and one integer as their step"
        case Pointwise(function):
            found = result_type(function, [operand.dtype for operand in given], node.dtype)
            return None if found is node.dtype else found if isinstance(found, str) else f"it gives {found}"
        case Gather(extent=extent):
            if not given.pop().dtype.is_integer or extent < 0:
                return "indices must be integers"
        case Scatter(loops=loops):
            declare({}, node.name, node.dtype, loops)
            if not given.pop().dtype.is_integer or node.dtype not in FUNCTIONS[ACCUMULATE[operation.reduction]][1]:
                return f"its indices must be integers, and its values must have a {operation.reduction}"
            if not node.shape or node.shape[1:] != loops[: len(node.shape) - 1] or given[0].shape != node.shape:
                return "it has the shape of its base, whose axes after the first are its leading loops"
        case Require():
            if given.pop() != TensorType(DType.BOOL, ()) or given[0].shape != node.shape:
                return "it has the shape of its source, and its condition is one bool"
        case Caveat():
            if given[0].shape != node.shape:
                return "it has the shape of its source"
        case Contract(limit=limit):
            if limit and not (given[-1].dtype.is_integer and given.pop().shape == ()):
                return "its limit must be a scalar integer"
            if wrong := _contract_problem(node, operation):
                return wrong
        case Reshape():
            if given[0].cells != prod(node.shape):
                return f"{given[0]} cannot be reshaped to {list(node.shape)}"
        case Concat(axis=axis):
            shapes = [node.shape, *(operand.shape for operand in given)]
            across = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
            if len(across) > 1 or not 0 <= axis < len(node.shape):
                return f"{', '.join(map(str, given))} cannot be joined along axis {axis}"
            if sum(shape[axis] for shape in shapes[1:]) != node.shape[axis]:
                return "its operands do not add up to its size"
    return None if all(operand.dtype is node.dtype for operand in given) else "its operands' types differ"


def verify(program: Shaped) -> None:
    verify_weights(program.weights, [entry.name for entry in program.entries])
    for entry in program.entries:
        types = leaf_types(program.weights, entry.inputs)
        for node in entry.nodes:
            if found := problem(node, types):
                raise FormatError(f"{node.name}: {found}")
            declare(types, node.name, node.dtype, node.shape)
        verify_ports(entry.inputs, entry.outputs, types)
        verify_updates(entry.updates, program.weights, types)
