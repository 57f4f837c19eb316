"""The matrices that give m cells of a window of r taps in m + r - 1 multiplications, and their rows as expressions.

Taps and cells are polynomials, evaluated at a few points and at infinity. The points come in opposite pairs, whose
rows share their even and their odd terms. Each point is exact in binary.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import groupby, pairwise
from math import prod

from ocannlc.formats.ir.body import BodyBuilder

Matrix = list[list[Fraction]]

# By the number of multiplications. 3/4 and 3/2 have under a third of the worst error of the customary 1 and 2.
_POSITIVE_POINTS = {4: ("1",), 6: ("3/4", "3/2"), 8: ("1/2", "1", "2")}
SIZES = tuple(_POSITIVE_POINTS)


def _with_roots(roots: Sequence[Fraction], length: int) -> list[Fraction]:
    coefficients = [Fraction(1)] + [Fraction(0)] * (length - 1)
    for root in roots:
        coefficients = [lower - root * own for lower, own in pairwise([Fraction(0), *coefficients])]
    return coefficients


@cache
def matrices(cells: int, taps: int, *, scale_taps: bool) -> tuple[Matrix, Matrix, Matrix]:
    """The transforms of the signal, the taps and the products. `scale_taps` puts the divisions in the taps' own."""
    size = cells + taps - 1
    points = [Fraction(0), *(sign * Fraction(point) for point in _POSITIVE_POINTS[size] for sign in (1, -1))]
    others = [[other for other in points if other != point] for point in points]
    divisors = [prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]

    def powers(count: int, scaled: bool) -> Matrix:
        finite = [[p**n / (d if scaled else 1) for n in range(count)] for p, d in zip(points, divisors, strict=True)]
        return [*finite, [Fraction(n == count - 1) for n in range(count)]]

    gathering = [list(row) for row in zip(*powers(cells, not scale_taps), strict=True)]
    return [_with_roots(roots, size) for roots in (*others, points)], powers(taps, scale_taps), gathering


def _signed_sum(builder: BodyBuilder, terms: Sequence[tuple[bool, int]]) -> tuple[bool, int]:
    """Terms and the sum are each a step, and whether it is to be negated. Negating all terms gives the same step."""
    (negated, total), *rest = terms
    for is_negative, term in rest:
        total = builder.apply("add" if is_negative == negated else "sub", total, term)
    return negated, total


def _weighted(builder: BodyBuilder, terms: Sequence[tuple[Fraction, int]]) -> tuple[bool, int]:
    """Terms of equal weight are added before they are multiplied."""
    parts = []
    for size, group in groupby(sorted(terms, key=lambda term: abs(term[0])), key=lambda term: abs(term[0])):
        negated, total = _signed_sum(builder, [(weight < 0, step) for weight, step in group])
        factor = builder.const(builder.steps[total].dtype, float(size))
        parts.append((negated, total if size == 1 else builder.apply("mul", total, factor)))
    return _signed_sum(builder, parts)


def rows_times(builder: BodyBuilder, matrix: Matrix, values: Sequence[int]) -> list[int]:
    """A step for each row. The builder shares what they have in common."""
    # Opposite points are two rows, or else two columns, which have equal weights and so stay together.
    phases = 2 if len(matrix) >= len(values) else 1
    found = []
    for row in matrix:
        terms = list(zip(row, values, strict=True))
        groups = ([term for term in terms[phase::phases] if term[0]] for phase in range(phases))
        parts = sorted((_weighted(builder, group) for group in groups if group), key=lambda part: part[0])
        negated, total = _signed_sum(builder, parts)
        found.append(builder.apply("neg", total) if negated else total)
    return found
