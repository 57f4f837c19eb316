"""Fourier transforms. They are stages of small dense products, which run as fast as any matmul.

Here a complex tensor has its real and imaginary parts along its first axis. A real one has only the first of them.
"""

import math
from collections.abc import Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.passes.frontend.building.builder import Builder, Value, loops
from ocannlc.passes.frontend.compositions.elementary import expm1
from ocannlc.passes.frontend.compositions.movement import ceiling_quotient, cut
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.tensors import element_type

_LARGEST_RADIX = 64


def _roots_of_unity(powers: Value, order: Size, dtype: DType) -> Value:
    """exp(2 pi i powers / order). Angles are reduced as integers, so every root is accurate, and a zero is exact."""
    builder = powers.builder
    quarter = builder.scalar(order, DType.I64)
    # A sine is the cosine of a quarter turn less.
    angles = (powers * 4 - builder.iota(2).along(0, powers.rank + 1) * quarter).apply("abs").apply("rem", quarter * 4)
    cosines = (angles.cast(DType.F64) / quarter.cast(DType.F64) * (math.pi / 2)).apply("cos")
    return angles.apply("rem", quarter * 2).apply("eq", quarter).where(0, cosines).cast(dtype)


def _times_i(z: Value) -> Value:
    return cut(z, {0: (1, 2, -1)}) * z.builder.literal([-1, 1], z.dtype).along(0, z.rank)


def _times(x: Value, z: Value) -> Value:
    """The product of `x` and the complex `z`, which have the same rank."""
    return x.row(0) * z if x.shape[0] == 1 else x.row(0) * z + x.row(1) * _times_i(z)


def _radices(length: int) -> list[int] | None:
    """As few factors as possible, and of similar sizes. It is None if a prime factor is too large for a radix."""
    primes = []
    for prime in range(2, _LARGEST_RADIX + 1):
        while length % prime == 0:
            primes.append(prime)
            length //= prime
    if length > 1:
        return None
    radices = [math.prod(primes)]
    while max(radices) > _LARGEST_RADIX:
        radices = [1] * (len(radices) + 1)
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
    return radices


def _radices_covering(least: Size) -> Sequence[Size]:
    """Radices whose product is `least` or a little more."""
    if isinstance(least, int):
        step = 1 << (least.bit_length() - 3)
        return _radices(-(-least // step) * step) or ()
    # A free size cannot say how many stages it needs. It gets three, and the first takes whatever is left.
    middle = calc("min", ceiling_quotient(least, _LARGEST_RADIX), _LARGEST_RADIX)
    return ceiling_quotient(least, _LARGEST_RADIX**2), middle, _LARGEST_RADIX


def _cooley_tukey(x: Value, radices: Sequence[Size], sign: int, count: Size) -> Value:
    """The first `count` bins of each row of `x`, padded with zeros to the product of the radices.

    Each radix gets an axis. A stage transforms one of them, and turns the result by twiddle factors.
    """
    builder, rank = x.builder, len(radices) + 2
    part, row, *digits = index = loops("i", rank)
    position = sum(digit * product(tuple(radices[n + 1 :])) for n, digit in enumerate(digits))
    x = x.view([*x.shape[:2], *radices], [part, row, position])
    for axis, radix in enumerate(radices, 2):
        later = tuple(radices[axis - 1 :])
        bins = radix if later else ceiling_quotient(count, product(tuple(radices[:-1])))
        frequencies = (builder.iota(bins) * sign).along(0, 2)
        roots = _roots_of_unity(frequencies * builder.iota(radix), radix, x.dtype)
        matrix = builder.stack([roots, _times_i(roots)])
        reads = [
            x.at(Loop("k0"), *index[1:axis], Loop("k1"), *index[axis + 1 :]),
            matrix.at(Loop("k0"), part, index[axis], Loop("k1")),
        ]
        x = builder.contract([2, *x.shape[1:axis], bins, *later], reads, [x.shape[0], radix])
        if later:
            twiddles = _roots_of_unity(frequencies * builder.iota(product(later)), radix * product(later), x.dtype)
            x = _times(x, twiddles.reshape([2, *[1] * (axis - 1), radix, *later]))
    # The first stage gave the lowest digit of each bin's number.
    in_order = x.transpose([0, 1, *reversed(range(2, rank))]).reshape([*x.shape[:2], product(x.shape[2:])])
    return cut(in_order, {2: (0, count, 1)})


def _bluestein(x: Value, length: Size, sign: int, count: Size) -> Value:
    """A transform of any length is a convolution with a chirp, which longer transforms of a good length compute."""
    builder, radices = x.builder, _radices_covering(length + count)
    padded = product(tuple(radices))

    def chirp(positions: Value, sign: int) -> Value:
        return _roots_of_unity((positions * positions * sign).reshape([1, *positions.shape]), 2 * length, x.dtype)

    cells, period = builder.iota(padded), builder.scalar(padded, DType.I64)
    lags = (cells < builder.scalar(count, DType.I64)).where(cells, cells - period)
    response = _cooley_tukey(chirp(lags, -sign), radices, -1, padded) / period.cast(x.dtype)
    spectrum = _cooley_tukey(_times(x, chirp(builder.iota(x.shape[2]), sign)), radices, -1, padded)
    return _times(_cooley_tukey(_times(spectrum, response), radices, 1, count), chirp(builder.iota(count), sign))


def _transformed(x: Value, length: Size, *, inverse: bool, onesided: bool) -> Value:
    """Transforms the last axis but one. Both `x` and the result have their parts along the last axis, as in ONNX."""
    builder, (*outer, given, parts) = x.builder, x.shape
    parts = parts if isinstance(parts, int) else calc("same", parts, 2)
    if isinstance(parts, int) and parts not in (1, 2):
        raise ShapeError(f"its last axis has size {parts}, and must have 1 for real numbers or 2 for complex ones")
    if onesided and not inverse and parts != 1:
        raise ShapeError("a one-sided transform needs a real signal")
    if isinstance(length, int) and length < 1:
        raise ShapeError(f"the length of its transform is {length}, and must be at least 1")
    # As with a window, a call must then bring at least one cell.
    length, half = calc("windows", length), length // 2 + 1
    used, count = (half, length) if onesided and inverse else (length, half if onesided else length)
    rows = x.reshape([product(tuple(outer)), given, parts]).moved(2, 0)
    rows = cut(rows, {0: (0, 1 if parts == 1 else 2, 1), 2: (0, calc("min", given, used), 1)})
    if onesided and inverse:
        # Each bin stands for its mirror image too, unless it is its own.
        is_own_mirror = (builder.iota(rows.shape[2]) * 2).apply("rem", builder.scalar(length, DType.I64)).apply("eq", 0)
        rows = is_own_mirror.where(rows, rows * 2)
    sign = 1 if inverse else -1
    if not isinstance(length, int):
        # The three long transforms would add errors to a short one that it does not have at a fixed length.
        bins = _bluestein(rows.cast(DType.F64), length, sign, count).cast(x.dtype)
    elif radices := _radices(length):
        bins = _cooley_tukey(rows, radices, sign, count)
    else:
        bins = _bluestein(rows, length, sign, count)
    if inverse:
        bins = cut(bins, {0: (0, 1 if onesided else 2, 1)}) / builder.scalar(length, x.dtype)
    return bins.moved(0, 2).reshape([*outer, count, bins.shape[0]])


def _size(value: Value, what: str) -> Size:
    return value.reshape(()).sizes(what)[0]


@operator("DFT")
def dft(x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Value:
    if (axis := x.axis(axis)) == x.rank - 1:
        raise ShapeError("its last axis holds the parts of complex numbers, and cannot be transformed")
    own = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    size = own if length is None else _size(length, "its length")
    result = _transformed(x.moved(axis, x.rank - 2), size, inverse=bool(inverse), onesided=bool(onesided))
    return result.moved(x.rank - 2, axis)


@operator("DFT", since=20)
def dft_along(
    x: Value, length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, length, axis=-2 if axis is None else axis.integer("its axis"), inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    # PyTorch leaves out the last axis of a real signal, and ONNX Runtime accepts that.
    signal = signal.along(0, 3) if signal.rank == 2 else signal.of_rank(3)
    (batch, samples, parts), hop = signal.shape, _size(step, "its step")
    if isinstance(hop, int) and hop < 1:
        raise ShapeError("its step must be at least 1")
    size = _size(length, "its frames' length") if length else window.of_rank(1).shape[0] if window else samples
    shape = [batch, calc("windows", (samples - size) // hop + 1), size, parts]
    frames = signal.view(shape, [Loop("i0"), Loop("i1") * hop + Loop("i2"), Loop("i3")])
    frames = frames * window.of_shape([size]).along(0, 2) if window else frames
    return _transformed(frames, size, inverse=False, onesided=bool(onesided))


@operator("MelWeightMatrix")
def mel_weights(
    bands: Value,
    length: Value,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    builder: Builder,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners are evenly spaced in log(1 + hertz / 700), and are then moved down to whole bins."""
    count, size = _size(bands, "its number of bands"), _size(length, "its length")
    low, high = ((hertz.reshape(()).cast(DType.F64) / 700).apply("log1p") for hertz in (lowest, highest))
    mels = builder.iota(count + 2, DType.F64) * ((high - low) / builder.scalar(count + 2, DType.F64)) + low
    corners = expm1(mels) * 700 * builder.scalar(size + 1, DType.F64) / rate.reshape(()).cast(DType.F64)
    left, peak, right = (cut(corners.apply("floor"), {0: (first, count, 1)}) for first in range(3))
    bins = builder.iota(size // 2 + 1, DType.F64).along(0, 2)
    slopes = (bins < peak).where((bins - left) / (peak - left), (right - bins) / (right - peak))
    return bins.apply("eq", peak).where(1, slopes.apply("max", 0)).cast(element_type(output_datatype))
