"""Multiplies quantized tensors as integers, four bytes at a time. It applies on a CPU.

    dot((a - za) * sa, (b - zb) * sb)    ->    (dot(a, b, quads=True) - zb * sum(a) - za * sum(b - zb)) * sa * sb

Where scales or zero points change along the sum, it goes in groups. With `precision.compute: native`, an f32 operand
of integer weights is quantized first. Otherwise such weights are decoded from their words, term by term.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import gcd, prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import (
    MAX_STEPS,
    Body,
    Dot,
    Groups,
    IndexValue,
    Load,
    Reduce,
    Stage,
    dependencies,
    indices,
    quad_of,
)
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, Quotient, axes, axis, extents_of, flatten, names_in
from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.words import BYTES_PER_WORD, FEWEST_DECODED, GROUP, place_in_word, terms_per_word
from ocannlc.passes.common.stages import with_replaced
from ocannlc.passes.schedule.dataflow import SHORT_ATTENTION, Flow
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.rewrites.integers.codes import Coded, coded_tensors, moved, number_in
from ocannlc.passes.schedule.rewrites.integers.operands import Operands, as_nibbles, stored_words, with_sign
from ocannlc.passes.schedule.rewrites.products import whole_product

# With more terms, a sum of bytes' products might not fit in an i32.
_MOST_TERMS = (1 << 31) // (255 * 255)
_MOST_PADDING = 1.5


def _dimension(load: Load, along: AxisName) -> int | None:
    """The one dimension that an axis runs along, if it takes it cell by cell."""
    used = [n for n, index in enumerate(load.index) if along in index.names()]
    return used[0] if len(used) == 1 and load.index[used[0]].stride(along) == 1 else None


def _parameters(*sides: Coded) -> list[Body]:
    return [body for side in sides for body in (side.zero, side.scale) if body]


def _group_size(parameters: list[Body], along: AxisName, extent: int) -> int | None:
    """How many terms in a row share all their scales and zero points."""
    atoms = (atom for body in parameters for step in body for index in indices(step) for atom in index.atoms())
    divisors = [atom.by for atom in atoms if isinstance(atom, Quotient) and atom.of == axis(along, extent)]
    if is_free(*divisors):
        return None
    size, member = gcd(extent, *divisors), REDUCED.axis(99)
    at = {along: axis(along, extent // size) * size + axis(member, size)}
    return None if any(member in dependencies(moved(body, at))[-1] for body in parameters) else size


@frozen
class _Loops:
    """A product's new reduced axes: its other ones, and then the groups, the words, and the parts of a word.

    `reduced` are the old ones, with the one that is cut `along` at their end.
    """

    reduced: Mapping[AxisName, int]
    along: AxisName
    group_size: int
    terms_per_word: int

    def extents(self, within: Shape) -> Shape:
        *others, extent = self.reduced.values()
        return (*others, extent // self.group_size, *within)

    def at(self, within: Shape, along: Index | None = None) -> dict[AxisName, Index]:
        """The old axes in terms of new ones. Unless it is given, `along` counts the groups and all within them."""
        new, others = axes(REDUCED, extents := self.extents(within)), len(self.reduced) - 1
        along = flatten(new[others:], extents[others:]) if along is None else along
        return dict(zip(self.reduced, (*new[:others], along), strict=True))

    @property
    def words(self) -> int:
        """In each group."""
        return -(-self.group_size // self.terms_per_word)

    @property
    def first_of_group(self) -> dict[AxisName, Index]:
        return self.at((), self.at(())[self.along] * self.group_size)


class _Product:
    """One product. `b` is its quantized operand, which is its weights if it has any, and `a` is the other."""

    def __init__(self, stage: Stage, reduced: Mapping[AxisName, int], a: Load, b: Load, operands: Operands) -> None:
        self.stage, self.reduced, self.a, self.b, self.operands = stage, reduced, a, b, operands
        self.cells, self.builder = extents_of(RESULT, stage.shape), BodyBuilder()

    def cuts(self, terms: int, *sides: Coded) -> Iterator[_Loops]:
        """The axes along which words can run, from the one that needs the least padding."""
        parameters, found = _parameters(*sides), []
        for along, extent in self.reduced.items():
            if (dimension := _dimension(self.a, along)) is None or axis(along, extent) not in self.b.index:
                continue
            size, padding = _group_size(parameters, along, extent), -(-extent // terms) * terms / extent
            if size and (size % terms == 0 or (padding <= _MOST_PADDING and not self._varies(parameters))):
                ordered = {name: count for name, count in self.reduced.items() if name != along} | {along: extent}
                found.append((padding, -extent, -dimension, _Loops(ordered, along, size, terms)))
        return (loops for *_, loops in sorted(found, key=lambda each: each[:3]))

    @staticmethod
    def _varies(parameters: list[Body]) -> bool:
        return any(name.is_reduced for body in parameters for name in dependencies(body)[-1])

    def _words(self, b: Coded, loops: _Loops, *, is_signed: bool) -> tuple[Body, Coded]:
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

    def _per_group(self, b: Coded, loops: _Loops) -> Coded:
        """`b` with its scale and its zero point in terms of the new axes."""
        extents, first = self.cells | extents_of(REDUCED, loops.extents(())), b.at(loops.first_of_group)
        zero = self.operands.per_group(f"{self.b.tensor}_zeros", first.zero, extents)
        return Coded(
            b.codes, zero, first.scale and self.operands.per_group(f"{self.b.tensor}_scales", first.scale, extents)
        )

    def _finished(self, result: int) -> Stage:
        return replace(self.stage, body=self.builder.finish(result))

    def decoded(self, b: Coded, loops: _Loops) -> Stage:
        """In f32."""
        assert b.part
        words, recoded = self._words(b, loops, is_signed=False)
        builder, within = self.builder, (loops.words, loops.terms_per_word // BYTES_PER_WORD, BYTES_PER_WORD)
        extents = loops.extents(within)
        *_, half, byte = axes(REDUCED, extents)
        place = builder.add(IndexValue(place_in_word(b.part, half * BYTES_PER_WORD + byte)))
        word = builder.copy(words, loops.at(within[:1]))
        code = builder.apply(b.part, word, builder.cast(place, DType.U32))
        factors = builder.add(self.a.at(loops.at(within))), self._per_group(recoded, loops).value(builder, code)
        return self._finished(builder.add(Dot(DType.F32, factors, extents)))

    def _start(self, a: Coded, b: Coded, sums: list[Body], loops: _Loops, *, is_grouped: bool) -> int:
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

    def _total(self, a: Coded, b: Coded, codes: Load, dot: Dot, loops: _Loops) -> Stage:
        """The product, given the sum of its codes' products. `codes` loads those of `a`."""
        builder, centring, is_grouped = self.builder, BodyBuilder(), self._varies(_parameters(a, b))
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

    def in_quads(self, own: Coded, b: Coded, loops: _Loops, *, both_signed: bool) -> Stage:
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
        codes = self.operands.bytes_for(self.a, own, reach, _dimension(self.a, loops.along))
        cells = tuple(builder.add(codes.at(loops.at(within, first + n))) for n in range(BYTES_PER_WORD))
        dot = Dot(DType.I32, (builder.add(quad_of(cells, codes.dtype)), word), extents, quads=True)
        return self._total(own.read_by(self.a), b_recoded, codes, dot, loops)

    def in_single_bytes(self, own: Coded, b: Coded, *, both_signed: bool) -> Stage:
        """Where no axis can run along a word, as in a depthwise convolution, each word holds one code."""
        own, b, builder = with_sign(own, is_signed=both_signed), with_sign(b, is_signed=True), self.builder
        *_, along = self.reduced
        loops = _Loops(self.reduced, along, self.reduced[along], 1)
        codes, at = self.operands.bytes_for(self.a, own, self.a.index, None), loops.at((loops.words,))
        cells = (builder.cast(builder.copy(body, at), DType.U8) for body in ((codes,), b.codes))
        left, right = map(builder.cast, cells, (DType.I32 if both_signed else DType.U32, DType.I32))
        dot = Dot(DType.I32, (left, right), loops.extents((loops.words,)), quads=True)
        return self._total(own.read_by(self.a), b, codes, dot, loops)


class _Rewriter:
    def __init__(self, flow: Flow, model: CpuModel, coded: Mapping[Ref, Coded]) -> None:
        self.model, self.coded, self.operands = model, coded, Operands(flow)
        self.stages = {stage.name: stage for stage in flow.stages}
        self.both_signed = bool((instruction := model.target.quad_instruction) and instruction.is_first_signed)

    def _of_two_quantized(self, product: _Product, own: Coded, b: Coded, terms: int) -> Stage | None:
        a, is_float = own.read_by(product.a), product.stage.dtype.is_float
        is_grouped = product._varies(_parameters(a, b))
        if is_grouped and not is_float:
            return None
        if is_float and not is_grouped and prod(product.reduced.values()) > _MOST_TERMS:
            return None
        columns = {name for name in names_in(product.b.index) if name.is_result}
        is_depthwise = (
            len(product.reduced) > 1 and columns and all(axis(n, product.cells[n]) in product.a.index for n in columns)
        )
        if not is_depthwise and (loops := next(product.cuts(terms, a, b), None)):
            fits = not is_grouped or loops.group_size <= _MOST_TERMS
            return product.in_quads(own, b, loops, both_signed=self.both_signed) if fits else None
        return None if is_grouped else product.in_single_bytes(own, b, both_signed=self.both_signed)

    def _of_weights(self, product: _Product, b: Coded, terms: int) -> Stage | None:
        """The other operand is in f32."""
        loops = next((each for each in product.cuts(terms, b) if each.group_size % terms == 0), None)
        if not loops or self.operands.types[product.b.tensor].cells < FEWEST_DECODED:
            return None
        # Beside 8-bit weights, most of the error would be the other operand's, so its groups are smaller.
        size = gcd(loops.group_size, GROUP if b.part == "nibble" else GROUP // 2)
        dimension = _dimension(product.a, loops.along)
        assert dimension is not None
        extent = self.operands.types[product.a.tensor].shape[dimension]
        is_whole = product.a.index[dimension] == axis(loops.along, extent)
        if self.model.quantizes and is_whole and size >= GROUP // 2:
            own = self.operands.quantized(product.a.tensor, dimension, size)
            return product.in_quads(own, b, replace(loops, group_size=size), both_signed=self.both_signed)
        return product.decoded(b, loops) if b.part else None

    def product(self, stage: Stage) -> Stage | None:
        constants, types = self.operands.constants, self.operands.types
        allowed = (DType.I32, DType.F32) if self.model.reorder else (DType.I32,)
        if stage.dtype not in allowed or stage.name in constants or not (whole := whole_product(stage, self.stages)):
            return None
        a, b = sorted(whole.factors, key=lambda load: (load.tensor in self.coded, load.tensor in constants))
        if b.tensor not in self.coded or not all(map(Index.is_within, b.index, types[b.tensor].shape)):
            return None
        sizes, is_weight = list(whole.reduced.values()), b.tensor in constants
        if is_free(*sizes) or not sizes or not names_in(a.index) & names_in(b.index) >= whole.reduced.keys():
            return None
        # Long attention must stay as the rewrite into bands knows it.
        if (
            not is_weight
            and stage.dtype.is_float
            and any(is_free(n) or n > SHORT_ATTENTION for n in (*sizes, *stage.shape))
        ):
            return None
        product, coded = _Product(stage, whole.reduced, a, b, self.operands), self.coded[b.tensor].read_by(b)
        terms = terms_per_word(coded.part or "byte")
        if a.tensor in self.coded:
            return self._of_two_quantized(product, self.coded[a.tensor], coded, terms)
        return self._of_weights(product, coded, terms) if is_weight and stage.dtype.is_float else None

    def pool(self, stage: Stage) -> Stage:
        """A reduction reads the codes themselves, so that no wider copy of them is stored."""

        def decoded(builder: BodyBuilder, load: Load) -> int | None:
            if load.dtype is not DType.F32 or load.tensor not in self.coded or load.tensor in self.operands.constants:
                return None
            coded, shape = self.coded[load.tensor].read_by(load), self.operands.types[load.tensor].shape
            value = coded.value(builder, builder.copy(coded.codes, {}))
            return builder.guarded(zip(load.index, shape, strict=True), value, builder.const(DType.F32, 0))

        return with_replaced(stage, Load, decoded) if isinstance(stage.reduce, Reduce) else stage


def with_integer_products(flow: Flow) -> Flow:
    if not isinstance(flow.model, CpuModel) or not (coded := coded_tensors(flow)):
        return flow
    rewriter, stages = _Rewriter(flow, flow.model, coded), list[Stage]()
    for stage in flow.stages:
        new = rewriter.product(stage) or rewriter.pool(stage)
        stages += (*rewriter.operands.made, new if len(new.body) <= MAX_STEPS else stage)
        rewriter.operands.made.clear()
    return replace(flow.with_stages(stages), laid_out=flow.laid_out | rewriter.operands.laid_out)
