"""Between a weight's values and its integer codes, of which each group shares a scale."""

import numpy as np

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import PARTS_OF_WORDS
from ocannlc.formats.ir.words import Grouping, place_in_word, terms_per_word
from ocannlc.formats.tensors.weights import Array

# The codes that are tried for a group's largest value. With every whole one that can result among them, values that
# have been decoded get the same codes again.
_PEAK_CODES = {"nibble": np.arange(7, 9.25, 0.25, dtype=np.float32), "byte": np.arange(121, 129, dtype=np.float32)}
_BF16_BITS = np.uint32(0xFFFF0000)
# So many cells at a time stay in the cache.
_BLOCK = 1 << 15


def _shifts(part: str) -> Array:
    return np.array([place_in_word(part, term) * PARTS_OF_WORDS[part] for term in range(terms_per_word(part))], "u4")


def _fitted(groups: Array, grouping: Grouping) -> tuple[Array, Array]:
    """Each column's signed codes, and the bf16 scale that leaves the least squared error.

    The largest value goes on the negative side, which has one code more. An error counts by its value's square plus the
    group's mean square, because clipping a large weight harms a model more than rounding a small one.
    """
    highest, lowest = groups.max(0), groups.min(0)
    peaks = np.where(highest > -lowest, highest, lowest)
    scales = (peaks / -_PEAK_CODES[grouping.part][:, np.newaxis]).view(np.uint32) & _BF16_BITS
    scales, errors = scales.view(np.float32), np.empty(scales.shape, np.float32)

    def codes_of(steps: Array) -> Array:
        return np.asarray(np.rint(steps).clip(-grouping.zero, grouping.zero - 1))

    importance = np.square(groups / np.where(peaks == 0, np.float32(1), peaks))
    importance += importance.mean(0)
    divisors = np.where(scales == 0, np.float32(np.inf), scales)
    for error, divisor, peak_code in zip(errors, divisors, _PEAK_CODES[grouping.part], strict=True):
        steps = groups / divisor
        steps -= codes_of(steps)
        error[:] = np.einsum("ij,ij,ij->j", steps, steps, importance) / peak_code**2
    best = errors.argmin(0), np.arange(len(peaks))
    return codes_of(groups / divisors[best]), scales[best]


def encoded(values: Array, grouping: Grouping) -> tuple[Array, Array]:
    """The words and the scales of finite f32 values."""
    rows = np.moveaxis(values, grouping.axis, -1)
    groups, shifts = rows.reshape(-1, grouping.size), _shifts(grouping.part)[:, np.newaxis]
    words, scales = np.empty((len(groups), grouping.size // len(shifts)), "u4"), np.empty(len(groups), np.float32)
    for start in range(0, len(groups), count := _BLOCK // grouping.size):
        block = slice(start, start + count)
        codes, scales[block] = _fitted(np.ascontiguousarray(groups[block].T), grouping)
        parts = (codes + grouping.zero).astype("u4").reshape(words.shape[1], len(shifts), -1)
        words[block] = np.bitwise_or.reduce(parts << shifts, 1).T
    words, scales = (np.moveaxis(x.reshape(*rows.shape[:-1], -1), -1, grouping.axis) for x in (words, scales))
    return words, scales.astype(DType.BF16.numpy)


def decoded(words: Array, scales: Array, grouping: Grouping) -> Array:
    words, scales = (np.moveaxis(x, grouping.axis, -1) for x in (words, scales))
    codes = words[..., np.newaxis] >> _shifts(grouping.part) & 2 * grouping.zero - 1
    values = codes.reshape(*scales.shape, grouping.size).astype(np.float32) - grouping.zero
    values *= scales.astype(np.float32)[..., np.newaxis]
    return np.ascontiguousarray(np.moveaxis(values.reshape(*words.shape[:-1], -1), -1, grouping.axis))
