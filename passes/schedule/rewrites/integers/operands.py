"""The stages that an integer product reads: its operands in words, their sums, and their scales."""

from collections.abc import Mapping, Sequence

from ocannlc.formats.ir.affine import VIRTUAL_LANES, Apply, Body, Const, Load, Reduce, Stage, dependencies, quad_of
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, axes, axis, named
from ocannlc.formats.ir.indexing.symbolic import largest, smallest
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.words import BYTES_PER_WORD, place_in_word, terms_per_word
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites.integers.codes import Coded, moved, number_in, part_of

Extents = Mapping[AxisName, int]
_LARGEST_CODE = 127


def plus(zero: Body, amount: int) -> Body:
    if (number := number_in(zero)) is not None:
        return (Const(DType.I32, number + amount),)
    builder = BodyBuilder()
    total = builder.apply("add", builder.copy(zero, {}), builder.const(DType.I32, amount))
    return builder.finish(total) if amount else zero


def with_sign(coded: Coded, *, is_signed: bool) -> Coded:
    """The same values, coded in bytes of this kind. Flipping their top bit moves them by half their range."""
    builder, byte = BodyBuilder(), DType.I8 if is_signed else DType.U8
    codes, shift = builder.cast(builder.copy(coded.codes, {}), byte), 0
    if is_signed != coded.is_signed:
        codes, shift = builder.apply("xor", codes, builder.const(byte, 128)), -128 if is_signed else 128
    return Coded(builder.finish(codes), plus(coded.zero, shift), coded.scale)


def as_nibbles(coded: Coded) -> Coded:
    """The same values, with codes that are u8 from 0 to 15."""
    builder, shift = BodyBuilder(), 8 if coded.is_signed else 0
    codes = builder.cast(builder.copy(coded.codes, {}), DType.U8)
    codes = builder.apply("add", codes, builder.const(DType.U8, shift)) if shift else codes
    return Coded(builder.finish(codes), plus(coded.zero, shift), coded.scale)


def stored_words(coded: Coded, along: AxisName, count: int) -> Body | None:
    """If the codes already lie in unsigned words along this axis: the load of each, by its number on that axis."""
    if not coded.part or not isinstance(last := coded.codes[-1], Apply) or last.dtype is not DType.U32:
        return None
    word, place = (part_of(coded.codes, operand) for operand in last.operands)
    terms = terms_per_word(coded.part)
    cells = [{along: axis(along, count) * terms + term} for term in range(terms)]
    in_order = all(number_in(moved(place, at)) == place_in_word(coded.part, n) for n, at in enumerate(cells))
    return moved(word, cells[0]) if in_order and len({moved(word, at) for at in cells}) == 1 else None


class Operands:
    """Makes stages, and gives the same one to all who ask for the same. `made` has those that are not yet placed."""

    def __init__(self, flow: Flow) -> None:
        self.flow, self.types, self.constants = flow, flow.types(), flow.constants()
        self.made: list[Stage] = []
        self.laid_out: set[Ref] = set()
        self._owned = {stage.name for stage in flow.stages} - flow.results()
        self._known: dict[tuple[Shape, Body], Ref] = {}

    def stored(self, name: str, shape: Shape, body: Body) -> Ref:
        if (shape, body) not in self._known:
            self.made.append(stage := Stage(self.flow.namer(name), shape, body))
            self._known[shape, body], self.types[stage.name] = stage.name, stage.type
            self._owned.add(stage.name)
        return self._known[shape, body]

    def table(self, name: str, body: Body, extents: Extents, summed: Sequence[AxisName] = (), factor: int = 1) -> Body:
        """Stores an expression, or `factor` times its sum, for each value of its axes. It gives the load of that."""
        used = dependencies(body)[-1]
        kept = [each for each in extents if each in used and each not in summed]
        shape, terms = tuple(extents[each] for each in kept), tuple(extents[each] for each in summed)
        at = dict(zip(kept, axes(RESULT, shape), strict=True)) | dict(zip(summed, axes(REDUCED, terms), strict=True))
        builder = BodyBuilder()
        value = builder.copy(body, at)
        if summed:
            value = builder.add(Reduce(DType.I32, "sum", builder.cast(value, DType.I32), terms))
            value = value if factor == 1 else builder.apply("mul", value, builder.const(DType.I32, factor))
        tensor = self.stored(name, shape, builder.finish(value))
        return (Load(self.types[tensor].dtype, tensor, tuple(axis(each, extents[each]) for each in kept)),)

    def per_group(self, name: str, body: Body, extents: Extents) -> Body:
        """A weight's scale or zero point. One that takes work to find is stored with its columns side by side."""
        loads = [step for step in body if isinstance(step, Load)]
        is_direct = all(step.function == "cast" for step in body if isinstance(step, Apply)) and all(
            len(index.names()) <= 1 for load in loads for index in load.index
        )
        if is_direct or not self.constants.issuperset(load.tensor for load in loads):
            return body
        stored = self.table(name, body, dict(sorted(extents.items(), key=lambda pair: pair[0].is_result)))
        self.laid_out.update(step.tensor for step in stored if isinstance(step, Load) and step.index)
        return stored

    def words(self, name: str, codes: Body, along: AxisName, extents: Extents, terms: int) -> Body:
        """Packs codes, so many `terms` to a word. It gives the load of each word, by its number on that axis."""
        builder, extent, byte = BodyBuilder(), extents[along], codes[-1].dtype
        count = -(-extent // terms)

        def code(term: int) -> int:
            place = axis(along, count) * terms + term
            return builder.guarded([(place, extent)], builder.copy(codes, {along: place}), builder.const(byte, 0))

        cells = [code(term) for term in range(BYTES_PER_WORD)]
        if terms > BYTES_PER_WORD:
            upper = (builder.apply("shl", code(n), builder.const(byte, 4)) for n in range(BYTES_PER_WORD, terms))
            cells = [builder.apply("or", low, high) for low, high in zip(cells, upper, strict=True)]
        return self.table(name, builder.finish(builder.add(quad_of(tuple(cells), byte))), {**extents, along: count})

    def bytes_for(self, load: Load, coded: Coded, reach: Sequence[Index], dimension: int | None) -> Load:
        """The load of a tensor's codes, from a stage that can be laid out for words along this dimension.

        The product reads as far as the subscripts `reach`. Beyond the tensor that gives its zero point.
        """
        shape, byte, builder = self.types[load.tensor].shape, coded.codes[-1].dtype, BodyBuilder()
        escaping = [n for n, index in enumerate(reach) if not index.is_within(shape[n])]
        if escaping and (dimension in escaping or number_in(coded.zero) != 0):
            lows = [smallest(index.bounds()[0], 0) for index in reach]
            ends = [largest(index.bounds()[1] + 1, size) for index, size in zip(reach, shape, strict=True)]
            padded = tuple(end - low for low, end in zip(lows, ends, strict=True))
            cell = [index + low for index, low in zip(axes(RESULT, padded), lows, strict=True)]
            code, zero = (builder.copy(body, named(RESULT, cell)) for body in (coded.codes, coded.zero))
            value = builder.guarded(zip(cell, shape, strict=True), code, builder.cast(zero, byte))
            tensor = self.stored(f"{load.tensor}_padded", padded, builder.finish(value))
            return Load(byte, tensor, tuple(index - low for index, low in zip(load.index, lows, strict=True)))
        match coded.codes:
            case (Load(_, source, index),) if index == axes(RESULT, shape) and self.types[source].shape == shape:
                if source in self._owned or (not escaping and dimension in (None, len(shape) - 1)):
                    return Load(byte, source, load.index)
        return Load(byte, self.stored(f"{load.tensor}_bytes", shape, coded.codes), load.index)

    def quantized(self, tensor: Ref, dimension: int, size: int) -> Coded:
        """Rounds floats to i8, with a scale for each group of so many along a dimension."""
        shape, builder = self.types[tensor].shape, BodyBuilder()
        groups = (*shape[:dimension], shape[dimension] // size, *shape[dimension + 1 :])
        member, cell = list(axes(RESULT, groups)), axes(RESULT, shape)
        member[dimension] = member[dimension] * size + axis(REDUCED.axis(0), size)
        magnitude = builder.apply("abs", builder.add(Load(DType.F32, tensor, tuple(member))))
        peak = builder.add(Reduce(DType.F32, "max", magnitude, (size,), VIRTUAL_LANES if size >= VIRTUAL_LANES else 1))
        step = builder.apply("mul", peak, builder.const(DType.F32, 1 / _LARGEST_CODE))
        # The inverse of a smaller step would overflow.
        step = builder.apply("max", step, builder.const(DType.F32, 2.0**-126))
        group = (*cell[:dimension], cell[dimension] // size, *cell[dimension + 1 :])
        scale = Load(DType.F32, self.stored(f"{tensor}_scale", groups, builder.finish(step)), group)
        inverse = builder.apply("div", builder.const(DType.F32, 1), builder.add(scale))
        steps = builder.apply("round", builder.apply("mul", builder.add(Load(DType.F32, tensor, cell)), inverse))
        codes = self.stored(f"{tensor}_codes", shape, builder.finish(builder.cast(steps, DType.I8)))
        return Coded((Load(DType.I8, codes, cell),), (Const(DType.I32, 0),), (scale,))
