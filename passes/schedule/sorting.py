"""A sort of fixed sizes as stages, for a GPU: short lines by counting ranks, and long ones by a bitonic network."""

from collections.abc import Callable

from ocannlc.formats.ir.affine import IndexValue, Reduce, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.control.statements import Sort
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import Index, axes
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import Stages

# Counting compares every pair, in two kernels. A network of this length would have 55.
_LONGEST_COUNTED = 1024

Cell = tuple[int, int]
"""The steps of a key and of its position."""


def _comes_before(body: BodyBuilder, one: Cell, other: Cell, descending: bool) -> int:
    """Equal keys keep their order, and NaN is larger than any number."""

    def less(left: int, right: int) -> int:
        if not body.steps[left].dtype.is_float:
            return body.apply("lt", left, right)
        return body.apply("and", body.apply("eq", left, left), body.apply("not", body.apply("le", right, left)))

    first, second = (other[0], one[0]) if descending else (one[0], other[0])
    is_earlier = body.apply("and", body.apply("not", less(second, first)), body.apply("lt", one[1], other[1]))
    return body.apply("or", less(first, second), is_earlier)


def _by_ranks(stages: Stages, add: Callable[[Stage], Ref], keys: Ref, count: int, sort: Sort) -> Ref:
    lines, length = stages.types[keys].shape
    (line, own), (other,), body = axes(RESULT, (lines, length)), axes(REDUCED, (length,)), BodyBuilder()
    theirs, ours = ((stages.load(body, keys, (line, at)), body.add(IndexValue(at))) for at in (other, own))
    term = body.cast(_comes_before(body, theirs, ours, sort.descending), DType.I32)
    rank = body.add(Reduce(DType.I32, "sum", term, (length,)))
    ranks = add(Stage(Ref(f"{sort.target}_rank"), (lines, length), body.finish(rank)))

    (line, place), body = axes(RESULT, (lines, count)), BodyBuilder()
    wanted, position = (body.cast(body.add(IndexValue(at)), DType.I32) for at in (place, other))
    is_here = body.apply("eq", stages.load(body, ranks, (line, other)), wanted)
    found = body.add(
        Reduce(DType.I32, "sum", body.apply("where", is_here, position, body.const(DType.I32, 0)), (length,))
    )
    return add(Stage(sort.target, (lines, count), body.finish(body.cast(found, DType.I64))))


def _by_network(stages: Stages, add: Callable[[Stage], Ref], keys: Ref, count: int, sort: Sort) -> Ref:
    """Only positions move. A line is padded to a power of two, with positions that come after all the others."""
    lines, length = stages.types[keys].shape
    levels, order = (length - 1).bit_length(), None

    def cell(body: BodyBuilder, line: Index, at: Index) -> Cell:
        position = stages.load(body, order, (line, at)) if order else body.add(IndexValue(at))
        return stages.load(body, keys, (line, body.position(position, length))), position

    steps = [(1 << level, 1 << step) for level in range(1, levels + 1) for step in reversed(range(level))]
    for run, distance in steps:
        shape = (lines, count if (run, distance) == steps[-1] else 1 << levels)
        (line, at), body = axes(RESULT, shape), BodyBuilder()
        is_upper = at // distance % 2
        own, partner = cell(body, line, at), cell(body, line, at + distance - is_upper * (2 * distance))
        are_real = body.apply("lt", body.apply("max", own[1], partner[1]), body.const(DType.I64, length))
        by_key, by_position = _comes_before(body, own, partner, sort.descending), body.apply("lt", own[1], partner[1])
        # Every other run is sorted backwards.
        wants_first = body.apply("eq", body.add(IndexValue(is_upper)), body.add(IndexValue(at // run % 2)))
        stays = body.apply("eq", body.apply("where", are_real, by_key, by_position), wants_first)
        order = add(
            Stage(Ref(f"{sort.target}_step"), shape, body.finish(body.apply("where", stays, own[1], partner[1])))
        )
    assert order
    return order


def sorted_positions(stages: Stages, add: Callable[[Stage], Ref], keys: Ref, count: int, sort: Sort) -> Ref:
    """`keys` is a matrix of lines. `add` gives a stage its place and a name of its own."""
    method = _by_ranks if stages.types[keys].shape[1] <= _LONGEST_COUNTED else _by_network
    return method(stages, add, keys, count, sort)
