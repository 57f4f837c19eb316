"""Sequences and optionals. They are made of tensors here, and so never reach the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ocannlc.formats.errors import InputError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Size
from ocannlc.passes.frontend.building.bodies import LoopBuilder, row_of
from ocannlc.passes.frontend.building.builder import Value


def require_type(sequence: DType, item: DType) -> None:
    if item is not sequence:
        raise InputError(f"a sequence of {sequence} cannot hold a tensor of {item}")


@dataclass(frozen=True)
class TensorSequence:
    """A sequence whose length is known when compiling. `packed` may be the same one, for positions that are not."""

    dtype: DType
    items: tuple[Value, ...] = ()
    packed: PackedSequence | None = None

    def __post_init__(self) -> None:
        for item in self.items:
            require_type(self.dtype, item.dtype)


class ItemShape(NamedTuple):
    """The sizes that all the items of a sequence share, with None where they may differ."""

    sizes: tuple[Size | None, ...]
    has_mixed_ranks: bool = False

    def numbers(self) -> ItemShape:
        """Only these mean the same within a body and outside it."""
        return self._replace(sizes=tuple(size if isinstance(size, int) else None for size in self.sizes))


@frozen
class EachTrip:
    """The items that a loop makes, one in each trip."""

    loop: LoopBuilder
    item: Value


@frozen
class PackedSequence:
    """A sequence of any length, laid out as `formats.tensors.containers` says. Make one with `packed_sequence`."""

    cells: Value
    shapes: Value
    item_shape: ItemShape
    # Where each item's cells start.
    starts: Value
    # What it was chained from, if that is known. These can be joined without packing them.
    runs: tuple[AnySequence | EachTrip, ...]

    @property
    def dtype(self) -> DType:
        return self.cells.dtype

    @property
    def length(self) -> Size:
        return self.shapes.shape[0]


@frozen
class OptionalValue:
    """Where it is absent, its content is a placeholder, or None if it is never present."""

    present: Value
    content: AnyValue | None


AnySequence = TensorSequence | PackedSequence
# What a name in a model stands for.
AnyValue = Value | AnySequence | OptionalValue


def cell_counts(shapes: Value) -> Value:
    return shapes.apply("abs").reduce("prod", [1], keep=False)


def packed_sequence(
    cells: Value, shapes: Value, item_shape: ItemShape, runs: Sequence[AnySequence | EachTrip] = ()
) -> PackedSequence:
    """The starts are added up here, and not in each trip of a loop that reads them. If unread, they cost nothing."""
    builder, counts = cells.builder, cell_counts(shapes)
    loop = LoopBuilder(builder)
    start = loop.carried(builder.scalar(0, DType.I64))
    loop.repeat({start: start + row_of(counts, loop.trip)}, builder.scalar(shapes.shape[0], DType.I64))
    return PackedSequence(cells, shapes, item_shape, loop.stacked(start), tuple(runs))


def tensors_of(value: AnyValue | None) -> list[Value]:
    match value:
        case Value():
            return [value]
        case TensorSequence():
            return list(value.items)
        case PackedSequence():
            return [value.cells, value.shapes]
        case OptionalValue():
            return [value.present, *tensors_of(value.content)]
    return []


def each_tensor(value: AnyValue, change: Callable[[Value], Value]) -> AnyValue:
    """The value, with a change to each of its tensors, in the order of `tensors_of`."""
    match value:
        case Value():
            return change(value)
        case TensorSequence():
            return TensorSequence(value.dtype, tuple(map(change, value.items)))
        case PackedSequence():
            return packed_sequence(change(value.cells), change(value.shapes), value.item_shape.numbers())
        case OptionalValue():
            return OptionalValue(change(value.present), value.content and each_tensor(value.content, change))


def with_tensors(values: Sequence[AnyValue], tensors: Sequence[Value]) -> list[AnyValue]:
    """Values of the same forms, made of these tensors."""
    remaining = iter(tensors)
    return [each_tensor(value, lambda _: next(remaining)) for value in values]


def form_of(value: AnyValue | None) -> object:
    """Values of equal forms can stand in each other's place, tensor for tensor."""
    match value:
        case TensorSequence():
            return [item.rank for item in value.items]
        case PackedSequence():
            return value.item_shape.numbers()
        case OptionalValue():
            return {"optional": form_of(value.content)}
    return value and "tensor"
