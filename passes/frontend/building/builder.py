"""The primitives that operators are composed of, with NumPy's conventions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from ocannlc.formats.errors import InputError, ShapeError, UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.control.bodies import Entered
from ocannlc.formats.ir.data import Filled
from ocannlc.formats.ir.dtypes import DType, Number
from ocannlc.formats.ir.functions import Occasion, Reduction, result_type
from ocannlc.formats.ir.graph import Origin, Read
from ocannlc.formats.ir.program import TRAINING_PREFIX
from ocannlc.formats.ir.refs import Ref, refs_in, rename_refs
from ocannlc.formats.ir.sizes import Calc, Cell, Extent, Loop, Size, calc, product
from ocannlc.lang.call_sites import CallSite
from ocannlc.lang.tensor import Tensor, lies_within, make, open_bodies
from ocannlc.passes.common.arithmetic import Arithmetic
from ocannlc.passes.frontend.building.folding import MAX_KNOWN_CELLS, Cells, fold, fold_partly
from ocannlc.passes.frontend.building.numbering import ValueNumbering

Sizes = tuple[Size, ...]
# Within a loop, each call's draws start this many trips after those of the call before.
_DRAWS_APART = 1_000_003
_MOST_STEPS_BACK = 6


class UnknownValuesError(UnsupportedError):
    """Values are needed to compile, and depend on these inputs of the model."""

    def __init__(self, message: str, inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.inputs = inputs


def require_choice(attribute: str, given: object, *choices: object) -> None:
    if given not in choices:
        raise UnsupportedError(f"{attribute}={given} is not supported")


def loops(prefix: str, count: int) -> list[Size]:
    return [Loop(f"{prefix}{position}") for position in range(count)]


@dataclass(frozen=True, eq=False)
class Value(Arithmetic):
    """A tensor of known rank. `cells` are its values, if it is small and sizes alone decide them."""

    builder: Builder
    tensor: Tensor
    shape: Sizes
    cells: Cells | None = None
    # The model's inputs that its values depend on.
    inputs: frozenset[str] = frozenset()

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int, extra: int = 0) -> int:
        """The position of an axis that may count from the end. `extra` axes are about to be added."""
        if not -(rank := self.rank + extra) <= axis < rank:
            raise ShapeError(f"there is no axis {axis} among {rank}")
        return axis % rank

    def of_rank(self, rank: int) -> Value:
        if self.rank != rank:
            raise ShapeError(f"an operand has {self.rank} axes, and must have {rank}")
        return self

    def of_shape(self, shape: Sequence[Size]) -> Value:
        """This value, whose shape is checked now or once the sizes are known."""
        return self.reshape([calc("same", *pair) for pair in zip(self.of_rank(len(shape)).shape, shape, strict=True)])

    def axes(self, axes: Sequence[int], extra: int = 0) -> list[int]:
        found = [self.axis(axis, extra) for axis in axes]
        if len(set(found)) < len(found):
            raise ShapeError(f"the axes {list(axes)} repeat")
        return found

    def number(self) -> int | None:
        """Its one cell, if that is a whole number which depends on neither data nor named sizes."""
        is_known = self.cells is not None and self.cells.size == 1
        return cell if is_known and isinstance(cell := self.known("a number")[0], int) else None

    def is_zero(self) -> bool:
        """Whether it is one constant cell with no bit set. A weight may be assigned, so it never is."""
        operation = self.tensor.node.operation
        return isinstance(operation, graph.Literal) and repr(operation.cells) in ("(0,)", "(0.0,)", "(False,)")

    def known(self, what: str) -> list[Size]:
        """Its cells, which sizes alone must decide."""
        if self.cells is None:
            raise UnknownValuesError(f"it takes {what} from data that is known only at run time", self.inputs)
        return list(self.cells.flat)

    def sizes(self, what: str = "a shape") -> list[Size]:
        """Its cells, even if they are known only at run time. Their number must be fixed, and small."""
        if self.cells is not None or not isinstance(count := product(self.shape), int) or count > MAX_KNOWN_CELLS:
            return self.known(what)
        return [
            self.builder.as_size(self.reshape([count]).row(n) if self.rank else self) if known is None else known
            for n, known in enumerate(_partly_known(self).flat)
        ]

    def integers(self, what: str = "an axis or a step") -> list[int]:
        found = [size for size in self.known(what) if isinstance(size, int)]
        if len(found) < len(self.known(what)):
            raise UnsupportedError(f"it takes {what} from a named size")
        return found

    def integer(self, what: str) -> int:
        return self.reshape(()).integers(what)[0]

    def at(self, *subscripts: Size) -> Read:
        return Read(self.tensor.ref, subscripts)

    def _pointwise(self, function: str, *operands: Operand) -> Value:
        return self.builder.pointwise(function, *operands)

    def cast(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        return self.builder.add(graph.Pointwise("cast", (self.tensor.ref,)), dtype, self.shape)

    def for_grad(self, form: Callable[[Value], Value]) -> Value:
        """This value, in place of which `grad` uses another form of it."""
        builder = self.builder
        operands = self.tensor, form(self).tensor
        operation = graph.Pointwise("unless_differentiating", tuple(tensor.ref for tensor in operands))
        result = builder.adopt(make(operation, self.dtype, operands, builder.site), self.shape, self.cells, self.inputs)
        if self in builder.unrounded:
            builder.unrounded[result] = builder.unrounded[self].for_grad(form)
        return result

    def with_caveat(self, occasion: Occasion, message: str) -> Value:
        def marked(x: Value) -> Value:
            return x.builder.add(graph.Caveat(x.shape, x.tensor.ref, occasion, message), x.dtype, x.shape)

        return self.for_grad(marked)

    def requiring(self, holds: Value, message: str) -> Value:
        """This value. The call fails with the message unless every cell of `holds` is true."""
        always = holds.reduce("min", range(holds.rank), keep=False)
        if always.cells is not None and always.cells.item() is True:
            return self
        operation = graph.Require(self.shape, self.tensor.ref, always.tensor.ref, message)
        return self.builder.add(operation, self.dtype, self.shape)

    def reshape(self, shape: Sequence[Size]) -> Value:
        if tuple(shape) == self.shape:
            return self
        return self.builder.add(graph.Reshape(self.tensor.ref, tuple(shape)), self.dtype, shape)

    def view(self, shape: Sequence[Size], subscripts: Sequence[Size]) -> Value:
        """Each cell `i0`, `i1`... from these subscripts, or zero if they lie outside."""
        return self.builder.contract(shape, [self.at(*subscripts)])

    def transpose(self, order: Sequence[int]) -> Value:
        index = loops("i", self.rank)
        return self.view([self.shape[axis] for axis in order], [index[list(order).index(a)] for a in range(self.rank)])

    def moved(self, axis: int, to: int) -> Value:
        order = [other for other in range(self.rank) if other != axis]
        return self if axis == to else self.transpose([*order[:to], axis, *order[to:]])

    def along(self, axis: int, rank: int) -> Value:
        """This value, reshaped to broadcast with its first axis at `axis` of a tensor of that rank."""
        return self.reshape([*self.shape, *[1] * (rank - axis - self.rank)])

    def row(self, position: Size) -> Value:
        return self.view(self.shape[1:], [position, *loops("i", self.rank - 1)])

    def expand(self, shape: Sequence[Size]) -> Value:
        joined = broadcast_shapes(self.shape, shape)
        return self.view(joined, broadcast_at(loops("i", len(joined)), self.shape))

    def within(self, other: Value) -> Value:
        """This operand, which may be broadcast to the other's shape and must not widen it."""
        pairs = zip(reversed(self.shape), reversed(other.shape), strict=False)
        if self.rank > other.rank or any(size == 1 and isinstance(own, int) and own != 1 for own, size in pairs):
            raise ShapeError("an operand that may only be broadcast is larger than the result")
        return self

    def reduce(self, reduction: Reduction, axes: Sequence[int], keep: bool = True) -> Value:
        axes = sorted(axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape) if keep or axis not in axes]
        kept = [axis for axis in range(self.rank) if keep or axis not in axes]
        subscripts = [Loop(f"k{axes.index(a)}" if a in axes else f"i{kept.index(a)}") for a in range(self.rank)]
        over = [self.shape[axis] for axis in axes]
        return self.builder.contract(shape, [self.at(*subscripts)], over, reduction)

    def total(self) -> Value:
        return self.reduce("sum", range(self.rank), keep=False)

    def clamped(self, low: Operand, high: Operand) -> Value:
        return self.apply("min", high).apply("max", low)

    def mean(self, axes: Sequence[int], keep: bool = True) -> Value:
        count = product(tuple(self.shape[axis] for axis in axes))
        return self.reduce("sum", axes, keep) / self.builder.scalar(count, self.dtype)


def _partly_known(value: Value, steps: int = _MOST_STEPS_BACK) -> Cells:
    """The cells of a small tensor, with None for each that data decides. A known size of 1 can still broadcast."""
    shape, operation = [size for size in value.shape if isinstance(size, int)], value.tensor.node.operation
    if value.cells is not None:
        return value.cells
    if steps and isinstance(operation, graph.Concat | graph.Reshape | graph.Pointwise):
        operands = [value.builder.values[name] for name in graph.operands(operation)]
        if all(isinstance(size, int) for operand in operands for size in operand.shape):
            return fold_partly(operation, value.dtype, shape, [_partly_known(x, steps - 1) for x in operands])
    return np.full(shape, None)


Operand = Value | Number


def broadcast_shapes(*shapes: Sequence[Size]) -> Sizes:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(reduce(lambda a, b: calc("broadcast", a, b), sizes) for sizes in zip(*padded, strict=True))


def broadcast_at(subscripts: Sequence[Size], sizes: Sequence[Size]) -> list[Size]:
    """The subscripts that read axes of these sizes, aligned at the right. An axis of size 1 stays at 0."""
    aligned = zip(subscripts[len(subscripts) - len(sizes) :], sizes, strict=True)
    return [i if isinstance(size, int) and size != 1 else i % calc("max", size, 1) for i, size in aligned]


def _short(size: Size, tensor: Ref, axis: int) -> Size:
    """A size that stays small however many operators pass it on."""
    if not isinstance(size, Calc | Cell):
        return size
    if isinstance(size, Calc) and size.function in ("same", "broadcast"):
        return next((known for known in size.operands if isinstance(known, int)), Extent(tensor, axis))
    return Extent(tensor, axis)


class Builder:
    def __init__(self) -> None:
        self.site = CallSite(Origin(""))
        self.values: dict[Ref, Value] = {}
        # For a node's 16-bit result, the f32 value that it was rounded from.
        self.unrounded: dict[Value, Value] = {}
        # The integers that have fewer bits than the bytes that hold them.
        self.bits: dict[Value, int] = {}
        # The weights that PyTorch's notes call parameters, and the small tensors that are computed from them.
        self.learned: set[Ref] = set()
        # New values of weights: after every call, and only in a program with gradients.
        self.state: dict[Value, Value] = {}
        self.trained_state: dict[Value, Value] = {}
        # Gives each draw's step, where the caller seeds the draws and no weight is to count them.
        self.next_seed: Callable[[], Value] | None = None
        self._numbering = ValueNumbering()
        # The bodies that are being built, the innermost last. The first may be the tensor language's.
        self.bodies = [self.adopt(body.opening, ()) for body in reversed(open_bodies())]

    def adopt(
        self, tensor: Tensor, shape: Sequence[Size], cells: Cells | None = None, inputs: frozenset[str] = frozenset()
    ) -> Value:
        short = tuple(_short(size, tensor.ref, axis) for axis, size in enumerate(shape))
        self.values[tensor.ref] = Value(self, tensor, short, cells, inputs)
        if cells is not None and not self.learned.isdisjoint(graph.operands(tensor.node.operation)):
            self.learned.add(tensor.ref)
        return self.values[tensor.ref]

    def add(self, operation: graph.Operation, dtype: DType, shape: Sequence[Size]) -> Value:
        operands = [self.values[name] for name in graph.operands(operation)]
        if problem := graph.type_problem(operation, dtype, [operand.dtype for operand in operands]):
            raise InputError(problem)
        static = tuple(size for size in shape if isinstance(size, int))
        if min(static, default=0) < 0:
            raise ShapeError(f"its result would have the size {min(static)}")
        known = [operand.cells for operand in operands if operand.cells is not None]
        cells = None
        if len(static) == len(shape) and prod(static) <= MAX_KNOWN_CELLS and len(known) == len(operands):
            cells = fold(operation, dtype, static, known)
        # Floats stay operations, because they may come from weights, which can be assigned.
        if cells is not None and not any(value.dtype.is_float for value in operands):
            operation = graph.Literal(tuple(cells.flat), static)
        elif cells is None and self.bodies:
            operation = self._checked_within(self.bodies[-1], operation)
        sources = [self.values[name].tensor for name in refs_in(operation)]
        inputs = frozenset[str]().union(*(operand.inputs for operand in operands))
        return self.adopt(make(operation, dtype, sources, self.site), shape, cells, inputs)

    def _checked_within(self, body: Value, operation: graph.Operation) -> graph.Operation:
        """What can fail the call is not computed before its loop, which may have no trips."""
        match operation:
            case graph.Gather(indices=Read(name)) | graph.Scatter(indices=Read(name)) | graph.Require(condition=name):
                checked = self.values[name]
            case _:
                return operation
        if any(lies_within(self.values[read].tensor, body.tensor) for read in graph.operands(operation)):
            return operation
        tensor = make(Entered(body.tensor.ref, name), checked.dtype, (body.tensor, checked.tensor), self.site)
        self.adopt(tensor, checked.shape, inputs=checked.inputs)
        return rename_refs(operation, lambda ref: tensor.ref if ref == name else ref)

    def earliest(self, value: Value) -> Value:
        """The first value that was asked about and is computed in the same way as this one."""
        return self.values[self._numbering.first_like(value.tensor)]

    def as_size(self, scalar: Value) -> Size:
        """A scalar's value as a size. Scalars that are computed alike give the same size."""
        wide = scalar.cast(scalar.dtype.widened)
        return Cell(self.earliest(self.add(graph.AsSize(wide.tensor.ref), wide.dtype, ())).tensor.ref)

    def inputs_behind_sizes(self) -> frozenset[str]:
        deciding = (value for value in self.values.values() if isinstance(value.tensor.node.operation, graph.AsSize))
        return frozenset[str]().union(*(value.inputs for value in deciding))

    def scalar(self, value: Size, dtype: DType) -> Value:
        return self.add(graph.Literal((value,)), dtype, ())

    def literal(self, cells: Sequence[Size], dtype: DType = DType.I64) -> Value:
        return self.add(graph.Literal(tuple(cells), (len(cells),)), dtype, (len(cells),))

    def frozen(self, value: Value) -> Value:
        """A known number as a constant, for the operators that are much cheaper once it is one."""
        if value.cells is None or value.cells.size != 1 or value.tensor.ref in self.learned:
            return value
        return self.scalar(value.sizes()[0], value.dtype).reshape(value.shape)

    def iota(self, size: Size, dtype: DType = DType.I64) -> Value:
        return self.add(graph.Iota(size, explicit=True), dtype, (size,))

    def random(self, like: Value, *, only_for_grad: bool = False, seed: float | None = None) -> Value:
        """A draw that is uniform in [0, 1), and new at each call. A weight counts the calls. Equal seeds draw alike."""
        if self.next_seed:
            return self.add(graph.Random(like.tensor.ref, "seeded", self.next_seed().tensor.ref), DType.F32, like.shape)
        stream = f"dropout{len(self.state) + len(self.trained_state)}"
        counter = graph.Param(f"{TRAINING_PREFIX}draws.{stream}", Filled(0), (), (), trainable=False, explicit=True)
        step = self.adopt(make(counter, DType.I64, (), self.site), ())
        (self.trained_state if only_for_grad else self.state)[step] = step + 1
        for body in self.bodies:
            step = step * _DRAWS_APART + body
        stream = stream if seed is None else f"seed {float(seed)}"
        return self.add(graph.Random(like.tensor.ref, stream, step.tensor.ref), DType.F32, like.shape)

    def weight_behind(self, value: Value) -> Value | None:
        """The weight that a value is, perhaps in another type."""
        match value.tensor.node.operation:
            case graph.Param(name=str()):
                return value
            case graph.Pointwise("cast" | "unless_differentiating", (source, *_)):
                return self.weight_behind(self.values[source])
        return None

    def updates(self) -> tuple[tuple[Tensor, Tensor], ...]:
        trained = {old: old.apply("unless_differentiating", new) for old, new in self.trained_state.items()}
        return tuple((old.tensor, new.tensor) for old, new in (self.state | trained).items())

    def pointwise(self, function: str, *operands: Operand) -> Value:
        """Numbers take the type of the last tensor among the operands."""
        like = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
        for number in (o for o in operands if isinstance(o, float) and not like.is_float):
            if not (number.is_integer() and like.lowest <= number <= like.highest):
                raise UnsupportedError(f"it needs the number {number:g}, which is not a value of {like}")
        values = [o if isinstance(o, Value) else self.scalar(o, like) for o in operands]
        dtype = result_type(function, [value.dtype for value in values], like)
        if isinstance(dtype, str):
            raise InputError(dtype)
        operation = graph.Pointwise(function, tuple(value.tensor.ref for value in values))
        return self.add(operation, dtype, broadcast_shapes(*(value.shape for value in values)))

    def contract(
        self, shape: Sequence[Size], reads: Sequence[Read], over: Sequence[Size] = (), reduction: Reduction = "sum"
    ) -> Value:
        """For each cell `i0`... of `shape`, the reads' product, reduced over the points `k0`... of `over`."""
        operation = graph.Contract(tuple(shape), tuple(reads), tuple(over), reduction)
        return self.add(operation, self.values[reads[0].tensor].dtype, shape)

    def spread(self, shape: Sequence[Size], cell: Sequence[Size], reads: Sequence[Read], over: Sequence[Size]) -> Value:
        """The reads' product at each point `k0`... of `over`, added into the result's `cell`."""
        operation = graph.Contract(tuple(shape), tuple(reads), tuple(over), "sum", tuple(cell))
        return self.add(operation, self.values[reads[0].tensor].dtype, shape)

    def gather(self, shape: Sequence[Size], table: Value, at: list[Size], indices: Read, wrap: bool = True) -> Value:
        """The table at these subscripts, one of which is the loop `p0`."""
        extent = table.shape[at.index(Loop("p0"))]
        return self.add(graph.Gather(tuple(shape), table.at(*at), indices, extent, wrap), table.dtype, shape)

    def stack(self, values: Sequence[Value]) -> Value:
        return self.concat([value.reshape([1, *value.shape]) for value in values], 0)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        if any(value.rank != values[0].rank for value in values):
            raise ShapeError("its operands have different ranks")
        # `shapes` checks the other axes.
        joined = _balanced_sum([value.shape[axis] for value in values])
        shape = (*values[0].shape[:axis], joined, *values[0].shape[axis + 1 :])
        operation = graph.Concat(shape, tuple(value.tensor.ref for value in values), axis)
        return self.add(operation, values[0].dtype, shape)


def _balanced_sum(sizes: Sequence[Size]) -> Size:
    half = len(sizes) // 2
    return _balanced_sum(sizes[:half]) + _balanced_sum(sizes[half:]) if half else sizes[0]
