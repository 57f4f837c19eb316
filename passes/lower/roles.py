"""What an entry does with each tensor, as far as that decides whether it may be narrow."""

from collections.abc import Iterable, Sequence
from math import prod

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.control.bodies import Entered, Repeat, Scanned
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import COMPARISONS
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes, extents_of, names_in
from ocannlc.formats.ir.indexing.symbolic import surely
from ocannlc.formats.ir.program import TensorType, Types, Weight, leaf_types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Concat, Contract, Gather, Node, Pointwise, Reshape, Scatter
from ocannlc.passes.common.dependence import downstream, function_of, sources_of, upstream

# Their error grows with their operand's size. Every mask that is added to scores ends in `exp`.
_SENSITIVE = ("exp", "sin", "cos")


def widened_by(node: Node, types: Types) -> Ref | None:
    """The narrow tensor of which the node is the f32 copy."""
    match node.operation:
        case Pointwise("cast", (read,)) if node.dtype is DType.F32 and types[read.tensor].dtype.is_narrow:
            is_whole = (types[read.tensor].shape, read.index) == (node.shape, axes(RESULT, node.shape))
            return read.tensor if is_whole else None
    return None


def _sums_nothing(node: Node) -> bool:
    """Whether each of the node's cells has one term, as in an outer product."""
    if not isinstance(operation := node.operation, Contract):
        return isinstance(operation, Pointwise | Concat)
    kept = {axis.name for index in operation.result if (axis := index.sole_axis())}
    return all(name in kept or extent == 1 for name, extent in extents_of(RESULT, operation.loops).items())


def moved_by(node: Node) -> Ref | None:
    """The tensor whose cells the node only rearranges, or picks from."""
    match node.operation:
        case Reshape(source):
            return source
        case Gather(table):
            return table.tensor
        case Contract(loops, _, (read,), "sum", _, None):
            return read.tensor if _sums_nothing(node) and surely(prod(loops), prod(node.shape)) else None
    return None


def passed_in_by(node: Node) -> Ref | None:
    """The tensor whose cells the node brings into a body."""
    return node.operation.source if isinstance(node.operation, Entered | Scanned) else None


def overwritten_by(node: Node) -> Ref | None:
    """The tensor of which the node replaces some rows."""
    return node.operation.base if isinstance(node.operation, Scatter) and node.operation.reduction == "last" else None


def is_product(node: Node) -> bool:
    """A matrix product or a convolution, whatever its batch size. A sum along rows, as of squares, is neither."""
    match node.operation:
        case Contract(loops, result, (left, right), "sum", "mul") if node.dtype is DType.F32:
            # An axis of one cell leaves no trace in an index, so the axes are counted too.
            alike = left == right or (left.index == right.index and len(left.index) == len(loops))
            plain = {axis.name for index in result if (axis := index.sole_axis())}
            return not alike and not names_in(left.index) & names_in(right.index) <= plain
    return False


def _indices(node: Node) -> Iterable[Ref]:
    if isinstance(node.operation, Gather | Scatter):
        yield node.operation.indices.tensor
    elif isinstance(node.operation, Contract) and node.operation.limit:
        yield node.operation.limit.tensor
    elif isinstance(node.operation, shaped.Measure):
        yield node.operation.source
    elif isinstance(node.operation, Repeat) and node.operation.count:
        yield node.operation.count


def _computed_from(node: Node) -> Iterable[Ref]:
    """A comparison's result is exact, and a loop's number of trips is not computed from its state."""
    return () if function_of(node) in COMPARISONS or isinstance(node.operation, Repeat) else sources_of(node)


def _is_sensitive(node: Node) -> bool:
    if isinstance(node.operation, Contract):
        return node.operation.reduction in ("max", "min")
    return isinstance(node.operation, Pointwise) and (not node.dtype.is_float or function_of(node) in _SENSITIVE)


class Roles:
    def __init__(self, weights: Sequence[Weight], entry: shaped.Entry) -> None:
        nodes, copied = entry.nodes, self._copied
        self.nodes = {node.name: node for node in nodes}
        self.types = leaf_types(weights, entry.inputs) | {n.name: TensorType(n.dtype, n.shape) for n in nodes}
        # All that an index is computed from. One that a comparison chooses, as in an argmax, is exact as it is.
        indices = (name for node in nodes for name in _indices(node))
        self.indexing = upstream(nodes, indices, _computed_from)
        # Masks, thresholds and angles: what is compared, or made an integer, with no sum on the way.
        tested = (name for node in nodes if _is_sensitive(node) for name in sources_of(node))
        self.sensitive = upstream(nodes, tested, lambda n: sources_of(n) if _sums_nothing(n) else copied(n))
        factors = (read.tensor for node in nodes if is_product(node) for read in shaped.accesses(node.operation))
        self.multiplied = upstream(nodes, factors, copied)
        tables = (node.operation.table.tensor for node in nodes if isinstance(node.operation, Gather))
        self.tables = upstream(nodes, tables, copied)
        # The caller's own cells.
        inputs = (port.tensor for port in entry.inputs)
        self.given = downstream(nodes, inputs, lambda n: sources_of(n) if type(n.operation) is Concat else copied(n))
        # The values of integer weights, which their products must still be able to take apart.
        scales = downstream(nodes, (weight.scale for weight in weights if weight.grouping and weight.scale), copied)
        decoded = (node.name for node in nodes if not scales.isdisjoint(shaped.operands(node.operation)))
        self.decoded = downstream(nodes, decoded, copied)
        self.outputs = [port.tensor for port in entry.outputs]
        self.gradients = downstream(nodes, (node.name for node in nodes if function_of(node) == "scale_up"))

    def _copied(self, node: Node) -> Iterable[Ref]:
        source = moved_by(node) or passed_in_by(node) or overwritten_by(node) or widened_by(node, self.types)
        return [source] if source else []


def must_stay_exact(weight: Ref, entries: Sequence[Roles]) -> bool:
    """An index comes from it, or else it is a mask, a threshold or an angle, and no product reads it."""
    is_sensitive = any(weight in roles.sensitive for roles in entries)
    is_multiplied = any(weight in roles.multiplied for roles in entries)
    return any(weight in roles.indexing for roles in entries) or (is_sensitive and not is_multiplied)
