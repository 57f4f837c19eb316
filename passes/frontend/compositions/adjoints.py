"""The gradient of a composition that is linear in an operand, for a front end that is handed backward operators.

It is read off the composition itself, so that a convolution, say, is written only once.
"""

from collections.abc import Callable, Sequence
from functools import cache

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.graph import Read
from ocannlc.formats.ir.sizes import Loop, Size, calc, evaluate
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.compositions.lookups import scatter_rows


def _through_contraction(contraction: graph.Contract, number: int, gradient: Value) -> Value:
    """The same loops, reading the result's gradient and adding into the operand's."""
    own = 0 if contraction.result is not None else gradient.rank
    point = loops("k", own + len(contraction.over))
    renamed = dict(zip([*loops("i", own), *loops("k", len(contraction.over))], point, strict=True))

    def at(subscripts: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(evaluate(s, lambda leaf: renamed.get(leaf, leaf), lambda f, xs: calc(f, *xs)) for s in subscripts)

    reads = [Read(read.tensor, at(read.subscripts)) for read in contraction.operands]
    operand, builder = reads.pop(number), gradient.builder
    factors = [gradient.at(*(point[:own] if contraction.result is None else contraction.result)), *reads]
    over = [*gradient.shape[:own], *contraction.over]
    return builder.spread(builder.values[operand.tensor].shape, operand.subscripts, factors, over)


def _through(result: Value, number: int, gradient: Value) -> Value:
    """What the gradient of a result gives to one of its operands."""
    operands = [result.builder.values[name] for name in graph.operands(result.tensor.node.operation)]
    match result.tensor.node.operation, number:
        case graph.Reshape(), _:
            return gradient.reshape(operands[0].shape)
        case graph.Contract(reduction="sum") as contraction, _:
            return _through_contraction(contraction, number, gradient)
        case graph.Pointwise("mul" | "div" as function), 0:
            return gradient.apply(function, operands[1])
        case graph.Pointwise("where"), 1:
            return operands[0].where(gradient, 0)
        case graph.Gather(table=table), 0 if operands[1].rank == 1:
            axis = table.subscripts.index(Loop("p0"))
            zeros = result.builder.scalar(0, gradient.dtype).view(operands[0].shape, ()).moved(axis, 0)
            return scatter_rows(zeros, operands[1], gradient.moved(axis, 0), "add").moved(0, axis)
    raise AssertionError(f"{result.tensor.node.operation} is not linear in its operand {number}")


def pulled_back(linear: Callable[..., Value], gradient: Value, *operands: Value) -> list[Value]:
    """The gradient of each operand, from that of the function's result. Each must reach it along one path."""
    # One value may be given as two operands, so each gets a view of its own.
    sources = [operand.view(operand.shape, loops("i", operand.rank)) for operand in operands]
    result, found = linear(*sources), dict[Value, Value]()

    def operands_of(value: Value) -> list[Value]:
        return [value.builder.values[name] for name in graph.operands(value.tensor.node.operation)]

    @cache
    def leads_to_a_source(value: Value) -> bool:
        is_later = value.tensor.serial > min(source.tensor.serial for source in sources)
        return value in sources or (is_later and any(map(leads_to_a_source, operands_of(value))))

    def visit(value: Value, own: Value) -> None:
        if value in sources:
            found[value] = own
            return
        for number, operand in enumerate(operands_of(value)):
            if leads_to_a_source(operand):
                visit(operand, _through(value, number, own))

    visit(result, gradient.reshape(result.shape) if gradient.rank != result.rank else gradient)
    return [found[source] for source in sources]
