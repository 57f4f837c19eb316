"""Writes and reads the tensors of the sparse sums. Most are laid out, with their last axis along the lanes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, axes, unflatten
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.reductions import Sum, add_reduction
from ocannlc.passes.common.stages import Stages
from ocannlc.passes.schedule.rewrites.sparse.unpooling import Unpooled


def pooled_cell(unpooled: Unpooled, at: Mapping[AxisName, Index], windows: Sequence[Index]) -> list[Index]:
    """The index of a value and its place, given the reader's other axes and the window along each side."""
    index = {dimension: each.substitute(at) for dimension, each in unpooled.index.items()}
    index |= {side.dimension: window for side, window in zip(unpooled.windows, windows, strict=True)}
    return [index[dimension] for dimension in range(len(index))]


class Operands:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.laid_out = stages, set[Ref]()
        self._placed: dict[tuple[Ref, Ref, int], Ref] = {}

    def stored(self, name: str, shape: Shape, body: BodyBuilder, result: int) -> Ref:
        self.laid_out.add(tensor := self.stages.add(self.stages.fresh(name), shape, body, result))
        return tensor

    def summed(self, name: str, shape: Shape, total: Sum) -> Ref:
        before = len(self.stages.made)
        tensor = add_reduction(self.stages, self.stages.fresh(name), shape, total)
        self.laid_out.update(stage.name for stage in self.stages.made[before:])
        return tensor

    def without_strays(self, unpooled: Unpooled) -> Unpooled:
        """A value whose place is no tap becomes zero. A pool has none, but a model's own one-hot code may."""
        stages, taps = self.stages, prod(side.taps for side in unpooled.windows)
        if (key := (unpooled.values, unpooled.places, taps)) not in self._placed:
            body, shape = BodyBuilder(), stages.types[unpooled.values].shape
            value, place = (stages.load(body, tensor, axes(RESULT, shape)) for tensor in key[:2])
            first, end = body.const(DType.I32, 0), body.const(DType.I32, taps)
            is_tap = body.apply("and", body.apply("le", first, place), body.apply("lt", place, end))
            kept = body.apply("where", is_tap, value, body.const(DType.F32, 0))
            self._placed[key] = stages.add(stages.fresh(f"{unpooled.values}_placed"), shape, body, kept)
        return replace(unpooled, values=self._placed[key])

    def with_windows_last(self, unpooled: Unpooled) -> Unpooled:
        """Copies, which a sum over the windows reads in order. With channels last they would crowd the first cache."""
        order = [*unpooled.index, *(side.dimension for side in unpooled.windows)]

        def copy(tensor: Ref) -> Ref:
            cell = axes(RESULT, shape := tuple(self.stages.types[tensor].shape[dimension] for dimension in order))
            value = self.stages.load(body := BodyBuilder(), tensor, [cell[order.index(n)] for n in range(len(order))])
            return self.stored(f"{tensor}_turned", shape, body, value)

        windows = tuple(replace(side, dimension=order.index(side.dimension)) for side in unpooled.windows)
        return Unpooled(copy(unpooled.values), copy(unpooled.places), dict(enumerate(unpooled.index.values())), windows)

    def taps(self, body: BodyBuilder, unpooled: Unpooled, cell: Sequence[Index]) -> Sequence[Index]:
        """Where a pooled cell's value goes in its window, along each side."""
        sides, place = [side.taps for side in unpooled.windows], self.stages.load(body, unpooled.places, cell)
        return unflatten(body.position(body.cast(place, DType.I64), prod(sides)), sides)
