"""The simplifier against plain integer arithmetic."""

import itertools
import operator
import random

import pytest

from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import ZERO, axes, axis, flatten, unflatten

EXTENTS = {"a": 4, "b": 6, "c": 8}


def random_expression(choose, depth):
    """A function that builds the same expression from integers and from indices."""
    if depth == 0:
        name = choose.choice(list(EXTENTS))
        return lambda values: values[name]
    left, right = random_expression(choose, depth - 1), random_expression(choose, choose.randrange(depth))
    number, scale = choose.choice((2, 3, 4, 6, 8, 12, 24)), choose.choice((1, 1, -1, 2, 4, 6, 8))
    if choose.random() < 0.5:
        return lambda values: left(values) * scale + right(values) + number % 5 - 2
    apply = choose.choice((operator.floordiv, operator.mod))
    return lambda values: apply(left(values), number)


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_every_value_within_the_bounds(seed):
    choose = random.Random(seed)
    for _ in range(40):
        build = random_expression(choose, 4)
        index = build({name: axis(name, extent) for name, extent in EXTENTS.items()})
        low, high = index.bounds()
        for point in itertools.product(*map(range, EXTENTS.values())):
            values = dict(zip(EXTENTS, point, strict=True))
            assert index.substitute({name: ZERO + value for name, value in values.items()}) == ZERO + build(values)
            assert low <= build(values) <= high


def test_splitting_heads_needs_no_division():
    split = unflatten(flatten(axes(RESULT, (2, 5, 8, 32)), (2, 5, 8, 32)), (10, 256))
    assert list(map(str, split)) == ["5*i0 + i1", "32*i2 + i3"]


@pytest.mark.parametrize("shape", [(6, 10), (3, 4, 5), (2, 3, 2, 5)])
def test_digits_join_up_again(shape):
    position = flatten(axes(RESULT, (4, 15)), (4, 15))
    assert flatten(unflatten(position, shape), shape) == position
