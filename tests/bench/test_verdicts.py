"""The statistics of `compare`, on seeded samples."""

from collections import Counter
from dataclasses import replace
from math import comb

import numpy as np
import pytest

from ocannlc.bench.compare.kernels import changed_kernels
from ocannlc.bench.compare.verdicts import judged, paired_change, row_change
from ocannlc.bench.sign_test import is_faster, quantile_interval
from tests.bench.support import kernel, synthetic


def verdicts(slowdown, old_busy, new_busy, **fields):
    pairs = (
        (synthetic(n, busy=old_busy, **fields), synthetic(50 + n, slowdown, busy=new_busy, **fields)) for n in range(40)
    )
    return Counter(row_change(old, new, 0.05).verdict for old, new in pairs)


@pytest.mark.parametrize("old_busy", [0, 0.6, 1])
@pytest.mark.parametrize("new_busy", [0, 0.6, 1])
def test_rows_on_a_machine_that_drifts(old_busy, new_busy):
    assert verdicts(1, old_busy, new_busy, program_sha256="a") == {"same": 40}
    equal_work = verdicts(1, old_busy, new_busy)
    assert equal_work.keys() <= {"same", "inconclusive"}
    assert equal_work["same"] >= 38 or 1 in (old_busy, new_busy)
    assert verdicts(1.67, old_busy, new_busy) == verdicts(1.67, old_busy, new_busy, samples=10) == {"slower": 40}


def test_a_small_slowdown_shows_in_steady_rows_and_is_no_pass_in_others():
    assert verdicts(1.15, 0, 0) == {"slower": 40}
    assert verdicts(1 / 1.15, 0, 0) == {"faster": 40}
    assert verdicts(1.15, 0.6, 0.6) == {"inconclusive": 40}


def test_one_program_is_never_slower_unless_it_lost_threads():
    old, new = synthetic(0), synthetic(0, 2.5)
    assert row_change(old, new, 0.05).verdict == "inconclusive"
    assert row_change(old, synthetic(0, 1.67), 0.05).verdict == "inconclusive"
    assert row_change(old, synthetic(0, 1.2), 0.05).verdict == row_change(new, old, 0.05).verdict == "same"
    assert row_change(old, replace(new, threads=1), 0.05).verdict == "slower"


def test_rows_with_nearly_equal_medians_are_never_slower():
    old = synthetic(0, samples_ms=(0.05,) * 30 + (0.09859,) * 50)
    assert row_change(old, synthetic(1, samples_ms=(0.09806,) * 80), 0.05).verdict == "inconclusive"


def test_rows_whose_quickest_calls_are_equal_and_the_rest_slower_are_no_pass():
    old, new = synthetic(0, samples_ms=(1.0,) * 80), synthetic(1, samples_ms=(1.0,) * 16 + (2.0,) * 64)
    assert row_change(old, new, 0.05).verdict == "inconclusive"


@pytest.mark.parametrize(("slowdown", "verdict"), [(1, "same"), (1.15, "slower"), (1.67, "slower")])
def test_eight_paired_trials_decide(slowdown, verdict):
    trials = slowdown * np.random.default_rng(0).lognormal(0, 0.025, (100, 8))
    assert {paired_change(ratios.tolist(), 0.05).verdict for ratios in trials} == {verdict}


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize("size", [7, 40, 2000])
def test_the_interval_holds_the_quantile(share, size):
    intervals = [
        quantile_interval(samples, share, 0.05) for samples in np.random.default_rng(0).random((200, size)).tolist()
    ]
    misses = sum(not low <= share <= high for low, high in intervals)
    assert misses <= 30 and (size < 2000 or misses >= 10)


def test_a_win_is_the_binomial_tail():
    for count in range(13):
        for wins in range(count + 1):
            by_luck = sum(comb(count, more) for more in range(wins, count + 1)) / 2**count
            assert is_faster([0.9] * wins + [1.0] * (count - wins), 0.02) == (by_luck <= 0.02)


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ((1.06, 1.01, 1.3), "slower"),
        ((1.06, 0.99, 1.3), "inconclusive"),
        ((1.04, 1.03, 1.09), "same"),
        ((1.0, 0.95, 1.11), "inconclusive"),
        ((0.9, 0.5, 0.99), "faster"),
    ],
)
def test_verdicts(ratios, verdict):
    assert judged(*ratios, 0.05).verdict == verdict


def changes(old, new, ratio):
    return [(each.name, each.old_ms, each.new_ms) for each in changed_kernels(old, new, ratio, 0.05)]


def test_kernels_move_by_their_shares_whatever_the_drift_and_their_numbers():
    old = [kernel("k0_a", 4), kernel("k1_b", 4), kernel("k2_c", 2)]
    new = [kernel("k0_d", 2, gflops=0), kernel("k1_a", 8), kernel("k2_b", 14)]
    assert changes(old, new, 1.2) == [("k2_b", 4, 7), ("k0_d", None, 1), ("k2_c", 2, None)]
    assert changes([kernel("k0_add7", 2)], [kernel("up_matmul", 4, gflops=25)], 2) == [("up_matmul", 2, 4)]


def test_renamed_and_split_kernels_pair_by_their_weights_and_origins():
    old = [kernel("a", 4, weights=("w1", "w2"), origins=("m.py:3", "m.py:4")), kernel("b", 4, origins=("m.py:7",))]
    new = [kernel("c", 3, weights=("w1",)), kernel("d", 3, weights=("w2",)), kernel("e", 10, origins=("m.py:7",))]
    assert changes(old, new, 2) == [("e", 4, 10), ("c + d", 4, 6)]
