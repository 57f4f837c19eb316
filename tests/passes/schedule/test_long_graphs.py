"""Compiling takes work in proportion to the graph. Work is counted in calls of Python functions, never in time."""

import cProfile
import random

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.ir.affine import indices
from ocannlc.passes.schedule.memory import arena
from ocannlc.passes.schedule.search.planning import Planner
from tests.support import stages
from tests.support.long_graphs import FAMILIES


def calls_of(function, *arguments):
    with cProfile.Profile(builtins=False) as profile:
        function(*arguments)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "family",
    [family if family == "concat_chain" else pytest.param(family, marks=pytest.mark.slow) for family in FAMILIES],
)
def test_four_times_the_graph_takes_about_four_times_the_work(family):
    short, long = (calls_of(stages, FAMILIES[family](count)) for count in (20, 80))
    assert long < 6 * short


def test_a_chain_of_shuffles_keeps_its_indices_small_and_its_cells_in_order():
    (*_, scheduled), _ = stages(model := FAMILIES["shuffles"](7))
    steps = (step for _, nest in scheduled.program.entries[0].nests() for step in nest.stage.body)
    assert max(index.size() for step in steps for index in indices(step)) <= 32
    expected = x = np.arange(840, dtype=np.float32).reshape(6, 10, 14)
    for _ in range(7):
        expected = expected.transpose(2, 0, 1).reshape(x.shape)
    (got,) = oc.compile(model)(x=x, u=x).values()
    np.testing.assert_array_equal(got, expected)


def test_the_search_tries_few_of_the_sites_of_a_long_chain_of_assignments(monkeypatch):
    tried = []
    monkeypatch.setattr(Planner, "_revisited", lambda planner, current, site: tried.append(site) or current)
    stages(FAMILIES["row_updates"](30))
    assert 0 < len(tried) < 30


def test_the_arena_takes_the_best_gap_without_visiting_every_block():
    draw = random.Random(0)
    blocks = [(n, n + draw.choice([1, 5, 300]), 64 * draw.randrange(1, 9), f"t{n}") for n in range(400)]
    offsets = arena._by_time(blocks)
    for born, _, size, name in blocks:
        live = sorted((offsets[n], offsets[n] + s) for first, last, s, n in blocks if first < born <= last)
        ends = [0, *(end for _, end in live)]
        gaps = [(start - end, end) for (start, _), end in zip(live, ends, strict=False) if start - end >= size]
        assert offsets[name] == (min(gaps)[1] if gaps else ends[-1])
    assert calls_of(arena._by_time, [(n, 1000, 64, f"t{n}") for n in range(1000)]) < 30 * 1000


def test_a_chain_of_window_sums_after_a_product_is_looked_through_only_so_far():
    def calls(count):
        x = oc.einsum("ik; kj => ij", oc.input("a", "200,8"), oc.input("b", "8,8"))
        for _ in range(count):
            x = oc.einsum("i<+p, j => i, j", x, dims={"p": 2})
        return calls_of(stages, x)

    assert calls(80) < 3 * calls(40)
