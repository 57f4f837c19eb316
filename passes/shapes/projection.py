"""From solved shapes to loops: each graph operation becomes shaped primitives."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod, sqrt
from typing import Any

from ocannlc.formats.errors import FormatError, ShapeError
from ocannlc.formats.ir import graph as ir
from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.calls import decided_in
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.data import Data, Drawn, Inline, stream_key
from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.functions import COMPARISONS
from ocannlc.formats.ir.indexing.axes import LOOKUP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, axis, named, names_in
from ocannlc.formats.ir.indexing.symbolic import Formula, dim_options, is_free, symbols_of
from ocannlc.formats.ir.program import Port, Shape, Types, Weight, declare
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.rows import BATCH, INPUT, OUTPUT, format_rows, in_memory_order
from ocannlc.formats.ir.shaped import Access, Contract
from ocannlc.formats.ir.sizes import Size
from ocannlc.formats.ir.spec import parse_spec
from ocannlc.formats.ir.verifiers.verifying import verify_interface
from ocannlc.passes.shapes.computed import Computed, type_of
from ocannlc.passes.shapes.contraction import SpecLoops, in_cheapest_order
from ocannlc.passes.shapes.free_sizes import Measured
from ocannlc.passes.shapes.messages import line_of
from ocannlc.passes.shapes.solution import Solution

IndexRows = list[Sequence[Index]]


def _as_rows(loops: Sequence[Index], rows: list[list[int]]) -> IndexRows:
    """Loops in memory order, sorted into a tensor's rows."""
    batch, outputs = len(rows[BATCH]), len(rows[OUTPUT])
    return [loops[:batch], loops[batch + outputs :], loops[batch : batch + outputs]]


class Projector:
    """Makes one entry for each solution of a graph, and gathers the weights that they share."""

    def __init__(self, graph: ir.Graph, seed: int) -> None:
        self.seed = seed
        self.namer = Namer(node.name for node in graph.nodes)
        self.weights: dict[object, Weight] = {}
        self.solution: Solution
        self.nodes: list[shaped.Node]
        # The measured sizes that have their nodes.
        self.measured: set[object]

    def entry(self, name: str, solution: Solution) -> shaped.Entry:
        self.solution, self.nodes, self.measured = solution, [], set()
        graph, types, free, inputs = solution.graph, Types(), solution.free, list[Port]()
        needed = ir.needed_tensors(graph, free.deciding)

        def port(name: str, tensor: Ref) -> Port:
            rows = format_rows(solution.described(tensor))
            return Port(name, tensor, types[tensor].dtype, types[tensor].shape, rows)

        for node in graph.nodes:
            free.tensor, free.origin = node.name, node.origin.place
            try:
                declare(types, node.name, node.dtype, solution.shapes[node.name])
                if isinstance(node.operation, ir.Input):
                    if node.operation.fixed is None:
                        inputs.append(port(node.operation.name, node.name))
                    elif node.name in needed:
                        self.add_weight(node, ir.Param(None, node.operation.fixed, trainable=False))
                elif isinstance(node.operation, ir.Param) and (node.name in needed or node.operation.kept):
                    self.add_weight(node, node.operation)
                elif node.name in needed:
                    made = shaped.Node(node.name, node.dtype, solution.shapes[node.name], self.project(node))
                    # The solver does not tie the sizes of these operations to those of all their operands.
                    if isinstance(node.operation, ir.Explicit | ir.Random | bodies.Control):
                        shaped.verify_node(made, types)
                    self.append(made)
                    self.measure(lambda measured: measured.tensor == free.tensor)
            except (ShapeError, FormatError) as error:
                raise ShapeError(f"{error}\n  at {line_of(node)}") from None
        free.tensor = Ref("")
        self.measure(lambda measured: not measured.body or measured.body in needed)
        outputs = tuple(port(name, tensor) for name, tensor in graph.outputs)
        entry = shaped.Entry(name, tuple(inputs), tuple(self.nodes), outputs, graph.updates)
        verify_interface(entry, self.weights.values(), types)
        return entry

    def add_weight(self, node: ir.Node, param: ir.Param) -> None:
        what, shape = param.name or "the constant", self.solution.shapes[node.name]
        rows = format_rows(self.solution.described(node.name))
        if symbols := symbols_of(*shape):
            options = dim_options(symbol.name for symbol in symbols)
            raise ShapeError(f"{what} is {rows}, and a weight cannot have a free size; add {options}")
        if (given := param.given_shape) is not None and given != shape:
            raise ShapeError(f"{what} is {rows}, so its array must have the shape {list(shape)}, and not {list(given)}")
        data: Data = param.data
        if isinstance(data, Drawn):
            fan_in = prod(self.solution.rows[node.name][INPUT] or shape) if data.per_fan_in else 1
            key = stream_key(self.seed, f"weight {param.name}")
            data = replace(data, scale=data.scale / sqrt(fan_in or 1), per_fan_in=False, key=key)
        weight = Weight(
            param.name, node.name, node.dtype, shape, rows, data, param.trainable, param.storage, kept=param.kept
        )
        if (first := self.weights.setdefault(node.name, weight)).shape != shape:
            raise ShapeError(f"variants share their weights, but {what} is both {first.rows} and {rows}")

    def append(self, node: shaped.Node) -> Ref:
        if len(self.solution.free.measured) > len(self.measured) and (symbols := set(decided_in(node))):
            self.measure(lambda measured: measured.name in {symbol.name for symbol in symbols})
        self.nodes.append(node)
        return node.name

    def measure(self, is_wanted: Callable[[Measured], bool]) -> None:
        """Adds the nodes that define these sizes. One that was solved for gets them too, and is then checked."""
        for key, measured in list(self.solution.free.measured.items()):
            if key not in self.measured and is_wanted(measured):
                self.measured.add(key)
                name = Ref(f"{measured.tensor}_size")
                like = ir.Node(name, DType.I64, ir.Literal(()), ir.Origin(measured.origin))
                value = self.scalar(like, measured.value, DType.I64)
                value = self.store(like, (), bodies.Entered(measured.body, value)) if measured.body else value
                self.store(like, (), shaped.Measure(value, measured.size, measured.origin))

    def store(self, like: ir.Node, shape: Shape, operation: shaped.Operation) -> Ref:
        return self.append(shaped.Node(self.namer(like.name), like.dtype, shape, operation))

    def broadcast(self, tensor: Ref, loops: IndexRows) -> Access:
        """Each row takes the last loops of its kind, and a size 1 stays put."""
        rows = [
            [loop if size != 1 else ZERO for loop, size in zip(row[len(row) - len(sizes) :], sizes, strict=True)]
            for row, sizes in zip(loops, self.solution.rows[tensor], strict=True)
        ]
        return Access(tensor, tuple(in_memory_order(rows)))

    def index(self, tensor: Ref, subscripts: Sequence[Size], loops: dict[AxisName, Index]) -> tuple[Index, ...]:
        values = [
            self.solution.free.whole(self.solution.evaluate(subscript, loops), signed=True) for subscript in subscripts
        ]
        if not all(isinstance(value, int | Formula | Index) for value in values):
            raise ShapeError(f"the subscripts of {tensor} are not whole numbers")
        return tuple(ZERO + value for value in values)

    def read(self, read: ir.Read, loops: dict[AxisName, Index]) -> Access:
        return Access(read.tensor, self.index(read.tensor, read.subscripts, loops))

    def scalar(self, like: ir.Node, value: Any, dtype: DType) -> Ref:
        """Adds the nodes by which each call computes a value from its sizes."""

        def applied(function: str, dtype: DType, *operands: Ref) -> Ref:
            reads = tuple(Access(operand, ()) for operand in operands)
            return self.store(replace(like, dtype=dtype), (), shaped.Pointwise(function, reads))

        if not isinstance(value, Computed):
            own = DType.I64 if isinstance(value, Formula) else dtype
            found = self.store(
                replace(like, dtype=own), (), shaped.Constant(value if is_free(value) else own.convert(value))
            )
        elif value.tensor:
            found, own = value.tensor, BY_NAME[value.function]
        elif value.function in BY_NAME:
            found = self.scalar(like, value.operands[0], own := BY_NAME[value.function])
        else:
            shared = DType.F64 if DType.F64 in map(type_of, (value, *value.operands)) else DType.I64
            types = [DType.BOOL, shared, shared] if value.function == "where" else [shared] * len(value.operands)
            own = DType.BOOL if value.function in COMPARISONS else shared
            found = applied(
                value.function, own, *(self.scalar(like, *pair) for pair in zip(value.operands, types, strict=True))
            )
        return found if own is dtype else applied("cast", dtype, found)

    def literal(self, node: ir.Node, literal: ir.Literal) -> shaped.Operation:
        values = list(map(self.solution.evaluate, literal.cells))
        if len(values) != prod(literal.shape):
            raise ShapeError(f"{len(values)} cells do not fill the shape {list(literal.shape)}")
        if any(isinstance(value, Formula | Computed) for value in values):
            pieces = [self.store(node, (1,), shaped.Reshape(self.scalar(node, value, node.dtype))) for value in values]
            return shaped.Reshape(self.store(node, (len(pieces),), shaped.Concat(tuple(pieces), 0)))
        cells = list(map(node.dtype.convert, values))
        if len(set(map(repr, cells))) <= 1:
            return shaped.Constant(cells[0] if cells else node.dtype.convert(0))
        key = node.dtype, Inline(node.dtype.pack(cells))
        if key not in self.weights:
            name = self.namer(f"{node.name}_cells")
            self.weights[key] = Weight(None, name, node.dtype, (len(cells),), f"|->{len(cells)}", key[1], False)
        return shaped.Reshape(self.weights[key].tensor)

    def einsum(self, node: ir.Node, einsum: ir.Einsum, shape: Shape) -> shaped.Operation:
        spec, size = parse_spec(einsum.spec), self.solution.bounds.size
        sizes = {name: list(map(size, found)) for name, found in self.solution.labels[node.name].items()}
        reads = list(zip(einsum.operands, spec.operands, strict=True))
        nests = []
        for group in [[read] for read in reads] if einsum.call == "concat" else [reads]:
            loops = SpecLoops(sizes, [spec.result, *(slot for _, slot in group)], "" if einsum.limit else einsum.along)
            result = loops.index(spec.result)
            operands = tuple(Access(tensor, loops.index(slot)) for tensor, slot in group)
            nests.append(Contract(tuple(loops.extents), result, operands))
        if einsum.limit:
            if self.solution.shapes[einsum.limit] or len(position := loops.of(einsum.along)) != 1:
                raise ShapeError("a limit is one number with no axes, and applies to one axis")
            nests = [replace(nests[0], limit=shaped.Limit(position[0], einsum.limit))]
        match einsum.call:
            case "scatter":
                return self.scatter(node, nests[0], shape)
            case "einsum" if len(reads) > 1 and not einsum.limit:
                uses = [loops.used_by(slot) for slot in (*spec.operands, spec.result)]
                return in_cheapest_order(nests[0], uses, lambda shape, first: self.store(node, shape, first))
            case "einmax" | "tropical":
                return replace(nests[0], reduction="max", combine="add" if len(reads) == 2 else "mul")
            case "gather":
                return self.gather(node, nests[0], shape, sizes[einsum.along][0])
        total: shaped.Operation = nests[0]
        for nest in nests[1:]:
            parts = (Access(self.store(node, shape, part), axes(RESULT, shape)) for part in (total, nest))
            total = shaped.Pointwise("add", tuple(parts))
        return total

    def gather(self, node: ir.Node, nest: Contract, shape: Shape, extent: int) -> shaped.Gather:
        found = zip(nest.result, axes(RESULT, shape), strict=True)
        renamed = {loop.name: position for index, position in found if (loop := index.sole_axis())}
        table, indices = (Access(o.tensor, tuple(i.substitute(renamed) for i in o.index)) for o in nest.operands)
        kept = tuple(index.substitute(renamed) for index in nest.result) == axes(RESULT, shape)
        positioned = any(LOOKUP.axis(0) in index.names() for index in (*nest.result, *indices.index))
        if positioned or not kept or prod(nest.loops) != prod(shape):
            raise ShapeError("only the table may have the label `along`, and the result has every other label")
        return shaped.Gather(table, indices, extent, False, node.origin.place)

    def scatter(self, node: ir.Node, nest: Contract, shape: Shape) -> shaped.Operation:
        table, values, indices = nest.operands
        kept, cell = axes(RESULT, nest.loops[: len(shape) - 1]), axes(RESULT, shape)
        lookups = [(*kept[:n], axis(LOOKUP.axis(0), size), *kept[n:]) for n, size in enumerate(shape)]
        along = lookups.index(table.index) if table.index in lookups else None
        if along is None or table.index != nest.result or LOOKUP.axis(0) in names_in((*values.index, *indices.index)):
            raise ShapeError("the table and the result have the same plain labels, and only they have `along`")
        scatter = shaped.Scatter(table.tensor, nest.loops, values, indices, "last", False, node.origin.place)
        if not along:
            return scatter
        # The primitive scatters along the first axis, so that axis is moved to the front and back again.
        moved = [along, *range(along), *range(along + 1, len(shape))]
        turned, order = tuple(shape[n] for n in moved), tuple(cell[n] for n in moved)
        base = self.store(node, turned, Contract(shape, order, (Access(table.tensor, cell),)))
        return Contract(shape, cell, (Access(self.store(node, turned, replace(scatter, base=base)), order),))

    def project(self, node: ir.Node) -> shaped.Operation:
        solution, operation = self.solution, node.operation
        shape = solution.shapes[node.name]
        loops = axes(RESULT, shape)
        rows = _as_rows(loops, solution.rows[node.name])
        match operation:
            case ir.Input() | ir.Param():
                raise AssertionError("inputs and weights are not operations of the shaped stage")
            case ir.Literal():
                return self.literal(node, operation)
            case ir.Iota():
                return shaped.Iota()
            case ir.Random(stream=stream, step=step):
                return shaped.Random(stream_key(self.seed, f"stream {stream}"), step)
            case ir.Pointwise(function, operands):
                return shaped.Pointwise(function, tuple(self.broadcast(name, rows) for name in operands))
            case ir.Stretch(source):
                return Contract(shape, loops, (self.broadcast(source, rows),))
            case ir.Transpose(source):
                return Contract(shape, loops, (self.broadcast(source, [rows[BATCH], rows[OUTPUT], rows[INPUT]]),))
            case ir.Compose(left, right):
                extents = (*shape, *solution.rows[left][INPUT])
                summed = axes(RESULT, extents)[len(shape) :]
                first = self.broadcast(left, [rows[BATCH], summed, rows[OUTPUT]])
                return Contract(extents, loops, (first, self.broadcast(right, [rows[BATCH], rows[INPUT], summed])))
            case ir.Einsum():
                return self.einsum(node, operation, shape)
            case ir.Contract(_, reads, over, reduction, result):
                own = shape if result is None else ()
                extents = (*own, *map(solution.extent, over))
                variables = named(RESULT, axes(RESULT, own)) | named(REDUCED, axes(RESULT, extents)[len(own) :])
                written = loops if result is None else self.index(node.name, result, variables)
                return Contract(extents, written, tuple(self.read(r, variables) for r in reads), reduction)
            case ir.Gather(_, table, indices, size, wrap):
                extent = solution.extent(size)
                variables = named(RESULT, loops) | {LOOKUP.axis(0): axis(LOOKUP.axis(0), extent)}
                accesses = self.read(table, variables), self.read(indices, variables)
                return shaped.Gather(*accesses, extent, wrap, node.origin.place)
            case ir.Scatter(_, base, values, indices, over, reduction):
                extents = (*shape[1:], *map(solution.extent, over))
                kept, reduced = axes(RESULT, extents)[: len(shape) - 1], axes(RESULT, extents)[len(shape) - 1 :]
                variables = named(RESULT, (ZERO, *kept)) | named(REDUCED, reduced)
                accesses = self.read(values, variables), self.read(indices, variables)
                return shaped.Scatter(base, extents, *accesses, reduction, True, node.origin.place)
            case ir.Require(_, source, condition, message):
                return shaped.Require(source, condition, message)
            case ir.Caveat(_, source, occasion, message):
                return shaped.Caveat(source, occasion, message)
            case ir.AsSize(source):
                if solution.shapes[source]:
                    raise ShapeError("a size is one number with no axes")
                return shaped.Reshape(source)
            case ir.Sort(_, source, descending):
                solution.free.require_at_most(shape[-1], solution.shapes[source][-1])
                return shaped.Sort(source, descending)
            case ir.Reshape(source):
                if is_free(*shape, *solution.shapes[source]):
                    solution.free.require_same_cells(prod(solution.shapes[source]), prod(shape))
                return shaped.Reshape(source)
            case ir.Concat(_, operands, along):
                for operand in operands:
                    for number, sizes in enumerate(zip(shape, solution.shapes[operand], strict=False)):
                        if number != along and is_free(*sizes):
                            solution.free.require_equal(*sizes)
                return shaped.Concat(operands, along)
            case _:
                return operation
