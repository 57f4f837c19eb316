"""Slices and padding."""

from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.refs import parts
from ocannlc.formats.ir.sizes import Cell, Size, calc
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.compositions.lookups import gather


def ceiling_quotient(size: Size, by: Size) -> Size:
    return (size + (by - 1)) // by


def cut(x: Value, cuts: dict[int, tuple[Size, Size, int]]) -> Value:
    """A strided slice. `cuts` gives a start, a count and a step for some of the axes."""
    shape, subscripts = list(x.shape), loops("i", x.rank)
    for axis, (start, count, step) in cuts.items():
        shape[axis], subscripts[axis] = count, step * subscripts[axis] + start
    return x.view(shape, subscripts)


def covered_by(x: Value, axis: int, lengths: Value) -> Value:
    """`x`. The call fails unless these lengths, which data decides, add up to the axis."""
    fits = lengths.total().apply("eq", x.builder.scalar(x.shape[axis], DType.I64)).apply("and", lengths > -1)
    return x.requiring(fits, f"the lengths of the pieces of {x.builder.site.origin.place} do not add up to its axis")


def pieces(x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    """Cuts `x` into pieces of these sizes, which must add up to the axis."""
    start: Size = 0
    found, is_data = [], any(isinstance(part, Cell) for part in parts(tuple(sizes)))
    if is_data:
        x = covered_by(x, axis, x.builder.literal(sizes))
    for number, count in enumerate(sizes, 1):
        checked = calc("same", count, x.shape[axis] - start) if number == len(sizes) and not is_data else count
        found.append(cut(x, {axis: (start, checked, 1)}))
        start += found[-1].shape[axis]
    return found


def pad_with_own_cells(x: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    """Negative pads crop first, so that what they remove is not repeated at the other end."""
    builder, start = x.builder, calc("max", -before, 0)
    kept = x.shape[axis] - start + calc("min", after, 0)
    size = builder.scalar(kept, DType.I64)
    position = builder.iota(x.shape[axis] + before + after)
    position = position - builder.scalar(calc("max", before, 0), DType.I64)
    if mode == "edge":
        position = position.clamped(0, size - 1)
    elif mode == "wrap":
        # The remainder may be negative, and then counts from the end.
        position = position.apply("rem", size)
    else:
        period = ((size - 1) * 2).apply("max", 1)
        position = position.apply("abs").apply("rem", period)
        position = position.apply("min", period - position)
    return gather(cut(x, {axis: (start, kept, 1)}), position, axis=axis)
