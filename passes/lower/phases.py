"""Splits a strided transposed convolution, such as a strided convolution's gradient, by the phase of its cells.

With 3 taps and a stride of 2, even cells take two taps and odd cells take one:

    y[2*place + tap] += x[place] * w[tap]    ->    long[place + turn] += x[place] * w[2*turn]
                                                   short[place] += x[place] * w[1]
                                                   y[i] = long[i // 2] if i is even, or else short[i // 2]

One loop for both would need a fourth tap of zero, which costs work and carries a NaN to cells outside its kernel.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Axis, Index, axes, axis, names_in
from ocannlc.formats.ir.indexing.symbolic import largest, typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.shaped import Access, Contract


@frozen
class Phases:
    """The cells that take one number of taps. Its first axis is their phase, and the others are like the result's."""

    shape: Shape
    contract: Contract
    # Where each cell of the whole result lies in it. Cells of other phases lie outside.
    cell: tuple[Index, ...]


def with_loops(contract: Contract, loops: Shape, values: Mapping[AxisName, Index]) -> Contract:
    """The contraction over other loops, given the values of its own in terms of those."""

    def moved(index: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(subscript.substitute(values) for subscript in index)

    reads = tuple(Access(read.tensor, moved(read.index)) for read in contract.operands)
    return replace(contract, loops=loops, result=moved(contract.result), operands=reads)


def _parts(contract: Contract, shape: Shape, dimension: int, tap: Axis, stride: int) -> Iterator[Phases]:
    subscript, cell = contract.result[dimension], axes(RESULT, shape)
    rising = subscript.stride(tap.name) == 1
    # The subscript at the tap that writes the lowest cell.
    start = subscript.substitute({tap.name: axis(tap.name, 1) + (0 if rising else tap.extent - 1)})
    place, shifted = (start - start.offset) // stride, cell[dimension] - start.offset
    fewer, extra = divmod(tap.extent, stride)
    for first, count, turns in ((0, extra, fewer + 1), (extra, stride - extra, fewer)):
        lowest = -((start.offset + first + count - 1) // stride)
        size = largest((shape[dimension] - 1 - start.offset - first) // stride - lowest + 1, 0)
        if not turns or size == 0:
            continue
        phase, turn = axis(RESULT.axis(len(contract.loops)), count), axis(tap.name, turns)
        counted = turn * stride + phase + first
        taps = {tap.name: counted if rising else counted * -1 + (tap.extent - 1)}
        loops = (*(turns if n == tap.name.number else extent for n, extent in enumerate(contract.loops)), count)
        before, after = slice(dimension), slice(dimension + 1, None)
        result = (phase, *contract.result[before], place + turn - lowest, *contract.result[after])
        yield Phases(
            (count, *shape[before], size, *shape[after]),
            replace(with_loops(contract, loops, taps), result=result),
            (shifted % stride - first, *cell[before], shifted // stride - lowest, *cell[after]),
        )


def by_phases(contract: Contract, shape: Shape) -> list[Phases]:
    """Splits along the first axis whose cells take unequal numbers of taps, or gives nothing if there is none."""
    of_data = names_in(contract.operands[0].index)
    for dimension, subscript in enumerate(contract.result):
        match sorted(subscript.terms, key=lambda term: abs(typical(term[1]))):
            case [(Axis(extent=int(taps)) as tap, 1 | -1), (Axis() as place, int(scale))] if taps % abs(scale):
                others = names_in((*contract.result[:dimension], *contract.result[dimension + 1 :]))
                if place.name in of_data and tap.name not in of_data | others:
                    return list(_parts(contract, shape, dimension, tap, abs(scale)))
    return []
