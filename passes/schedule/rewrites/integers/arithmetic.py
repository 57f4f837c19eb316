"""Writes one product of quantized operands, in each of the ways that it can be summed."""

from collections.abc import Mapping
from dataclasses import replace

from ocannlc.formats.ir.affine import (
    Body,
    Dot,
    Groups,
    IndexValue,
    Load,
    Stage,
    quad_of,
)
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import axes, axis, extents_of
from ocannlc.formats.ir.words import BYTES_PER_WORD, place_in_word, terms_per_word
from ocannlc.passes.schedule.rewrites.integers.codes import Coded, moved, number_in
from ocannlc.passes.schedule.rewrites.integers.loops import Loops, best_loops, dimension_of, is_grouped_by
from ocannlc.passes.schedule.rewrites.integers.operands import Operands, as_nibbles, stored_words, with_sign


class Product:
    """One product. `b` is its quantized operand, which is its weights if it has any, and `a` is the other."""

    def __init__(self, stage: Stage, reduced: Mapping[AxisName, int], a: Load, b: Load, operands: Operands) -> None:
        self.stage, self.reduced, self.a, self.b, self.operands = stage, reduced, a, b, operands
        self.cells, self.builder = extents_of(RESULT, stage.shape), BodyBuilder()

    def _words(self, b: Coded, loops: Loops, *, is_signed: bool) -> tuple[Body, Coded]:
        """The load of each of `b`'s words, and `b` as it is coded in them."""
        recoded = as_nibbles(b) if b.part == "nibble" else with_sign(b, is_signed=is_signed)
        count = -(-self.reduced[loops.along] // loops.terms_per_word)
        if not (words := stored_words(b, loops.along, count)):
            extents = {**self.cells, **loops.reduced}
            words = self.operands.words(
                f"{self.b.tensor}_words", recoded.codes, loops.along, extents, loops.terms_per_word
            )
        elif is_signed and b.part == "byte":
            builder = BodyBuilder()
            words = builder.finish(builder.apply("xor", builder.copy(words, {}), builder.const(DType.U32, 0x80808080)))
        return words, recoded

    def _per_group(self, b: Coded, loops: Loops) -> Coded:
        """`b` with its scale and its zero point in terms of the new axes."""
        extents, first = self.cells | extents_of(REDUCED, loops.extents(())), b.at(loops.first_of_group)
        zero = self.operands.per_group(f"{self.b.tensor}_zeros", first.zero, extents)
        return Coded(
            b.codes, zero, first.scale and self.operands.per_group(f"{self.b.tensor}_scales", first.scale, extents)
        )

    def padded(self, along: AxisName, extent: int) -> "Product":
        """The same sum with more terms along an axis, for which `a` is zero. `a` must have just that axis's terms."""
        at, dimension = {along: axis(along, extent)}, dimension_of(self.a, along)
        shape = tuple(
            extent if n == dimension else size for n, size in enumerate(self.operands.types[self.a.tensor].shape)
        )
        copy = self.operands.stored(f"{self.a.tensor}_padded", shape, (replace(self.a, index=axes(RESULT, shape)),))
        a = replace(self.a.at(at), tensor=copy)
        return Product(self.stage, {**self.reduced, along: extent}, a, self.b.at(at), self.operands)

    def takes_all_of_a(self, along: AxisName) -> bool:
        """Whether an axis runs over the whole of one of `a`'s dimensions, by itself."""
        dimension, extent = dimension_of(self.a, along), self.reduced[along]
        shape = self.operands.types[self.a.tensor].shape
        return dimension is not None and (self.a.index[dimension], shape[dimension]) == (axis(along, extent), extent)

    def loops(self, *sides: Coded) -> Loops | None:
        """The last side is `b`."""
        return best_loops(self.a, self.b, self.reduced, terms_per_word(sides[-1].part or "byte"), *sides)

    def _finished(self, result: int) -> Stage:
        return replace(self.stage, body=self.builder.finish(result))

    def decoded(self, b: Coded, loops: Loops) -> Stage:
        """In f32."""
        part = b.part or "byte"
        words, recoded = self._words(b, loops, is_signed=False)
        builder, within = self.builder, (loops.words, loops.terms_per_word // BYTES_PER_WORD, BYTES_PER_WORD)
        extents = loops.extents(within)
        *_, half, byte = axes(REDUCED, extents)
        place = builder.add(IndexValue(place_in_word(part, half * BYTES_PER_WORD + byte)))
        word = builder.copy(words, loops.at(within[:1]))
        code = builder.apply(part, word, builder.cast(place, DType.U32))
        factors = builder.add(self.a.at(loops.at(within))), self._per_group(recoded, loops).value(builder, code)
        return self._finished(builder.add(Dot(DType.F32, factors, extents)))

    def _start(self, a: Coded, b: Coded, sums: list[Body], loops: Loops, *, is_grouped: bool) -> int:
        """What the zero points add to the sum of the codes' products. `sums` are `a`'s codes and `b`'s centred ones."""
        builder, within = self.builder, (loops.group_size,)
        extents = extents_of(REDUCED, loops.extents(within))
        summed, total = list(extents)[-1:] if is_grouped else list(extents), None
        for zero, terms, tensor in zip((b.zero, a.zero), sums, (self.a.tensor, self.b.tensor), strict=True):
            if (number := number_in(zero)) == 0:
                continue
            name, factor = f"{tensor}_sums", -1 if number is None else -number
            stored = self.operands.table(name, moved(terms, loops.at(within)), self.cells | extents, summed, factor)
            part = builder.copy(stored, {})
            part = builder.apply("mul", part, builder.copy(zero, {})) if number is None else part
            total = part if total is None else builder.apply("add", total, part)
        return builder.const(DType.I32, 0) if total is None else total

    def _total(self, a: Coded, b: Coded, codes: Load, dot: Dot, loops: Loops) -> Stage:
        """The product, given the sum of its codes' products. `codes` loads those of `a`."""
        builder, centring, is_grouped = self.builder, BodyBuilder(), is_grouped_by(a, b)
        centred = centring.apply("sub", centring.cast(centring.copy(b.codes, {}), DType.I32), centring.copy(b.zero, {}))
        a, b = a.at(loops.first_of_group), self._per_group(b, loops) if is_grouped else b
        start = self._start(a, b, [(codes,), centring.finish(centred)], loops, is_grouped=is_grouped)
        scales = [builder.copy(side.scale, {}) for side in (a, b) if side.scale] or [builder.const(DType.F32, 1)]
        scale = builder.apply("mul", *scales) if len(scales) == 2 else scales[0]
        if is_grouped:
            return self._finished(builder.add(replace(dot, dtype=DType.F32, groups=Groups(start, scale))))
        total = builder.add(dot)
        total = total if number_in(tuple(builder.steps), start) == 0 else builder.apply("add", total, start)
        if self.stage.dtype is DType.F32:
            total = builder.apply("mul", builder.cast(total, DType.F32), scale)
        return self._finished(total)

    def in_quads(self, own: Coded, b: Coded, loops: Loops, *, both_signed: bool) -> Stage:
        """`own` is `a` in terms of its own axes. One side is unsigned: the weights, if that is how words hold them."""
        is_a_signed = both_signed or b.part is not None
        own, is_b_signed = with_sign(own, is_signed=is_a_signed), both_signed or not is_a_signed
        (words, b_recoded), builder = self._words(b, loops, is_signed=is_b_signed), self.builder
        within = (loops.words, loops.terms_per_word // BYTES_PER_WORD)
        extents, first = loops.extents(within), loops.at(within)[loops.along] * BYTES_PER_WORD
        word = builder.copy(words, loops.at(within[:1]))
        if b.part == "nibble":
            half = builder.add(IndexValue(axes(REDUCED, extents)[-1]))
            word = builder.apply("nibbles", word, builder.cast(half, DType.U32))
        word = builder.cast(word, DType.I32 if is_b_signed else DType.U32)
        reach = self.a.at(loops.at((*within, BYTES_PER_WORD))).index
        codes = self.operands.bytes_for(self.a, own, reach, dimension_of(self.a, loops.along))
        cells = tuple(builder.add(codes.at(loops.at(within, first + n))) for n in range(BYTES_PER_WORD))
        dot = Dot(DType.I32, (builder.add(quad_of(cells, codes.dtype)), word), extents, quads=True)
        return self._total(own.read_by(self.a), b_recoded, codes, dot, loops)

    def in_single_bytes(self, own: Coded, b: Coded, *, both_signed: bool) -> Stage:
        """Where no axis can run along a word, as in a depthwise convolution, each word holds one code."""
        own, b, builder = with_sign(own, is_signed=both_signed), with_sign(b, is_signed=True), self.builder
        *_, along = self.reduced
        loops = Loops(self.reduced, along, self.reduced[along], 1)
        codes, at = self.operands.bytes_for(self.a, own, self.a.index, None), loops.at((loops.words,))
        cells = (builder.cast(builder.copy(body, at), DType.U8) for body in ((codes,), b.codes))
        left, right = map(builder.cast, cells, (DType.I32 if both_signed else DType.U32, DType.I32))
        dot = Dot(DType.I32, (left, right), loops.extents((loops.words,)), quads=True)
        return self._total(own.read_by(self.a), b, codes, dot, loops)
