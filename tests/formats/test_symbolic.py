"""Formulas and indices over free sizes, against Python's own arithmetic."""

import operator
import random
from itertools import count, product

import pytest

from ocannlc.formats.ir.indexing import symbolic
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import ZERO, axis, flatten, unflatten
from ocannlc.formats.ir.indexing.symbolic import Symbol, Undecided, formula, largest, smallest, surely, value_at

A, B = formula(Symbol("a", 0, 40, 7)), formula(Symbol("b", 1, typical=5))
POINTS = [{"a": a, "b": b} for a, b in product((0, 1, 2, 3, 8, 17, 40), (1, 2, 3, 6, 31, 1000))]
# Each function of formulas, and the same of numbers.
FUNCTIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul)] + [(largest, max), (smallest, min)]


def drawn(draw, depth):
    """A formula, and its value at each of the points."""
    if not depth:
        leaf = draw.choice([A, B, draw.randint(-4, 9)])
        return leaf, [value_at(leaf, point) for point in POINTS]
    left, lefts = drawn(draw, depth - 1)
    if draw.random() < 0.35:
        function = exact = draw.choice([operator.floordiv, operator.mod])
        right = draw.choice([2, 3, 4, 8, B])
        rights = [value_at(right, point) for point in POINTS]
    else:
        (function, exact), (right, rights) = draw.choice(FUNCTIONS), drawn(draw, draw.randrange(depth))
    return function(left, right), list(map(exact, lefts, rights))


def test_formulas_keep_their_values_and_prove_only_what_holds():
    draw, proved = random.Random(0), 0
    for _ in range(400):
        size, values = drawn(draw, 3)
        assert [value_at(size, point) for point in POINTS] == values, size
        for bound in (min(values), min(values) + 1):
            if surely(bound, size):
                assert bound <= min(values), size
                proved += 1
    assert proved > 100


def test_an_index_keeps_its_values_and_its_bounds():
    draw, rows, columns = random.Random(0), axis("r", A), axis("c", B)
    for _ in range(150):
        by, function = draw.choice([2, 4, B, 2 * B]), draw.choice([operator.floordiv, operator.mod])
        scale, step, offset = draw.choice([1, 3, B, 4 * B]), draw.choice([1, 2, -1]), draw.choice([0, -1, 2, A, B - 1])
        index = function(rows * scale + columns * step + offset, by)
        for point in (point for point in POINTS if point["a"] < 9 and point["b"] < 7):
            fixed = index.with_sizes(lambda size, point=point: value_at(size, point))
            low, high, *numbers = (value_at(size, point) for size in (*index.bounds(), scale, offset, by))
            for r, c in product(range(point["a"]), range(point["b"])):
                value = fixed.substitute({AxisName("r"): ZERO + r, AxisName("c"): ZERO + c}).offset
                assert low <= value <= high and value == function(r * numbers[0] + c * step + numbers[1], numbers[2])


def test_a_reshape_and_its_inverse_leave_no_division():
    cell, shape = (axis("i0", A), axis("i1", B), axis("i2", 8)), (A, B, 8)
    assert unflatten(flatten(unflatten(flatten(cell, shape), (A * B, 2, 4)), (A * B, 2, 4)), shape) == cell


def test_a_comparison_is_answered_only_if_every_call_agrees():
    assert A < 41 and B >= 1 and not A + B < 1
    with pytest.raises(Undecided, match="--dim a=N --dim b=N"):
        min(A, B)


@pytest.mark.parametrize("seed", range(6))
def test_a_bound_of_long_formulas_holds_and_takes_few_proofs(seed, monkeypatch):
    """They are like the ends of an arena's blocks, in a pyramid of images with free sides."""
    draw, prove, proofs = random.Random(seed), symbolic._is_natural, count()
    height, width, batch = (formula(Symbol(name, typical=257)) for name in "hwn")

    def counted(size):
        assert next(proofs) < 20_000
        return prove(size)

    def block():
        step = draw.choice([4, 8, 16, 32])
        cells = (height + draw.choice([3, step - 1])) // step * ((width + step - 1) // step)
        return draw.choice([4 * cells * batch, 64 * ((cells + 15) // 16) * batch, 64 * ((cells * batch + 15) // 16)])

    first, second = sum(block() for _ in range(60)), 4 * batch * (height + 1)
    monkeypatch.setattr(symbolic, "_is_natural", counted)
    bound = symbolic.upper_bound(first, second)
    for point in (dict(zip("hwn", sizes, strict=True)) for sizes in product((0, 1, 33, 500), repeat=3)):
        assert value_at(bound, point) >= max(value_at(first, point), value_at(second, point))


def test_the_steps_of_a_vector_are_known_only_if_they_are_the_same_in_every_call():
    lane, known = axis("lane", 8), 0
    for start, width in product([0, 5, 20, A, 8 * A + 16, 24 * B + 20], [4, 24, B]):
        address = (lane + start) // width * 1000 + (lane + start) % width
        if (steps := address.steps_along(AxisName("lane"), 8)) is None:
            continue
        known += 1
        for point in POINTS:
            first, by = value_at(start, point), value_at(width, point)
            cells = [(first + n) // by * 1000 + (first + n) % by for n in range(8)]
            assert steps == tuple(cell - cells[0] for cell in cells), (address, point)
    assert known >= 6
