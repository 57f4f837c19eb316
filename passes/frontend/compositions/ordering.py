"""Running totals and the largest cells. Totals work in blocks, level by level, so that their cost is linear."""

import math
from collections.abc import Callable

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.compositions.lookups import gather_elements
from ocannlc.passes.frontend.compositions.movement import ceiling_quotient, cut
from ocannlc.passes.frontend.compositions.reductions import arg_extreme, log_sum_exp

_BLOCK = 8
# A named size cannot say how many levels it needs. It gets these, and the last takes whatever is left.
_LEVELS = 6


def _block_size(size: Size, level: int) -> tuple[Size, bool]:
    """The size of a block at this level, and whether one block is known to hold everything."""
    whole = size <= _BLOCK if isinstance(size, int) else level == _LEVELS
    return calc("max", size, 1) if whole else _BLOCK, whole


def _in_blocks(x: Value, block: Size) -> Value:
    """Axis 1 cut in two, with zeros after its end."""
    first, outer, inner, *rest = loops("i", x.rank + 1)
    shape = [x.shape[0], ceiling_quotient(x.shape[1], block), block, *x.shape[2:]]
    return x.view(shape, [first, outer * block + inner, *rest])


@frozen
class Total:
    """A kind of running total. It starts at the neutral element of `reduction`."""

    reduction: Reduction
    of_axis: Callable[[Value, int], Value]
    of_pair: Callable[[Value, Value], Value]

    def delayed(self, x: Value) -> Value:
        """`x` shifted by one cell along the middle of three axes."""
        read = x.at(Loop("i0"), Loop("i1") - 1, Loop("i2"))
        return x.builder.contract(x.shape, [read], (), self.reduction)

    def running(self, x: Value, level: int = 1) -> Value:
        """The running totals along the middle of three axes."""
        block, whole = _block_size(x.shape[1], level)
        blocks, (outer, size, inner), (i0, i1, term, i3) = _in_blocks(x, block), x.shape, loops("i", 4)
        read = blocks.at(i0, i1 // block, i1 % block + term + 1 - block, i3)
        within = self.of_axis(x.builder.contract([outer, size, block, inner], [read], (), self.reduction), 2)
        if whole:
            return within
        before = self.delayed(self.running(self.of_axis(blocks, 2), level + 1))
        return self.of_pair(before.view(x.shape, [i0, i1 // block, Loop("i2")]), within)

    def along(self, x: Value, axis: int, exclusive: int = 0, reverse: int = 0) -> Value:
        size = x.shape[axis := x.axis(axis)]

        def oriented(lines: Value) -> Value:
            return cut(lines, {1: (size - 1, size, -1)}) if reverse else lines

        totals = self.running(oriented(x.reshape([product(x.shape[:axis]), size, product(x.shape[axis + 1 :])])))
        return oriented(self.delayed(totals) if exclusive else totals).reshape(x.shape)


def _log_add_exp(a: Value, b: Value) -> Value:
    peak = a.apply("max", b)
    return (peak.apply("abs") < math.inf).where(peak + (-(a - b).apply("abs")).apply("exp").apply("log1p"), peak)


SUMS = Total("sum", lambda x, axis: x.reduce("sum", [axis], keep=False), Value.__add__)
PRODUCTS = Total("prod", lambda x, axis: x.reduce("prod", [axis], keep=False), Value.__mul__)
LOG_SUMS = Total("max", lambda x, axis: log_sum_exp(x, [axis], keep=False), _log_add_exp)


def sorted_positions(x: Value, count: Size, descending: bool = False) -> Value:
    """Along the last axis, the positions of the first cells. Ties keep their order, and NaN is the largest."""
    shape = (*x.shape[:-1], count)
    return x.builder.add(graph.Sort(shape, x.cast(x.dtype.widened).tensor.ref, descending), DType.I64, shape)


def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    (count,), axis, last = k.reshape(()).sizes("its count"), x.axis(axis), x.rank - 1
    if count == 1 and largest:
        # A reduction fuses with its neighbours, and a sort does not.
        one = calc("same", 1, calc("min", 1, x.shape[axis]))
        indices = arg_extreme("max", x, axis=axis).reshape([*x.shape[:axis], one, *x.shape[axis + 1 :]])
    else:
        indices = sorted_positions(x.moved(axis, last), count, bool(largest)).moved(last, axis)
    return [gather_elements(x, indices, axis=axis), indices]
