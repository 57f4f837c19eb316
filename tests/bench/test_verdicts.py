"""The statistics of `compare`, on seeded samples."""

import math
from collections import Counter
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from ocannlc.bench import yardsticks
from ocannlc.bench.compare.interleaved import Bout, settled
from ocannlc.bench.compare.pairing import moved_kernels
from ocannlc.bench.compare.verdicts import Change, change_between, quantile_of
from ocannlc.bench.rounds import has_timed_enough
from ocannlc.bench.yardsticks import Yardsticks, undisturbed
from ocannlc.formats.results.bench_rows import KernelRow
from tests.bench.support import synthetic


def verdicts(pairs, old, new, slowdown=1.0):
    rows = ((synthetic(2 * n, **old), synthetic(2 * n + 1, slowdown, **new)) for n in range(pairs))
    return Counter(change_between(*pair).verdict(0.05) for pair in rows)


@pytest.mark.parametrize("feels", [1.0, 1.16, 1.6])
def test_rows_meet_the_criterion_on_a_machine_that_drifts(feels):
    old, new = ({"busy": busy, "feels": feels, "contended": 0.2} for busy in (0.3, 0.7))
    itself = verdicts(40, old, new)
    assert itself["slower"] + itself["faster"] <= 1 and itself["inconclusive"] <= 4
    assert verdicts(10, new, old, 1.15)["slower"] >= 9
    assert verdicts(10, old, new, 1 / 1.15)["faster"] >= 9


@pytest.mark.parametrize("feels", [1.0, 1.16, 1.6, 2.0])
@pytest.mark.parametrize(("old", "new"), [(0, 1), (1, 0)])
def test_drift_with_no_common_ground_is_neither_an_alarm_nor_a_pass(feels, old, new):
    machines = [{"busy": busy, "feels": feels} for busy in (old, new)]
    assert verdicts(4, *machines) == {"inconclusive": 4}
    assert verdicts(4, *machines, 3.0) == {"slower": 4}


def test_a_slower_clock_is_no_slowdown_and_a_faster_one_hides_none():
    def clocked(row, factor):
        yardsticks = {name: tuple(factor * np.array(ms)) for name, ms in row.yardsticks_ms.items()}
        samples = tuple(factor * np.array(row.samples_ms))
        return replace(row, samples_ms=samples, yardsticks_ms=yardsticks, best_pace=factor * row.best_pace)

    assert change_between(synthetic(0), clocked(synthetic(1), 1.5)).verdict(0.05) == "same"
    assert change_between(clocked(synthetic(0), 1.5), synthetic(1, 1.15)).verdict(0.05) == "slower"


def test_steady_samples_leave_room_for_what_differs_between_processes():
    change = change_between(row := synthetic(0, noise=0, yardsticks_ms={}), row)
    assert change.low < -0.02 and change.high > 0.02


def test_a_machine_that_is_never_calm_widens_the_interval():
    calm, busy = (change_between(synthetic(0, busy=busy), synthetic(1, busy=busy)) for busy in (0, 1))
    assert busy.high - busy.low > 2 * (calm.high - calm.low)
    assert "not calm" in busy.note and not calm.note


def test_drift_of_shared_memory_excuses_only_kernels_that_wait_for_it():
    old, new = synthetic(0), synthetic(1, 1.3)
    new = replace(new, yardsticks_ms=new.yardsticks_ms | {"stream": tuple(1.4 * np.array(new.yardsticks_ms["stream"]))})
    assert change_between(old, new).verdict(0.05) == "slower"
    streaming = replace(new, kernels=tuple(replace(kernel, bound="memory") for kernel in new.kernels))
    assert change_between(old, streaming).verdict(0.05) == "inconclusive"


def placed(seed, slowdown, far, *, alone=None):
    """`far` is the share of the rounds, from the first, in which the cores share no cache. That costs 12%."""
    row = synthetic(seed, slowdown)
    is_far = np.arange(len(row.waiting) + 1) < far * (len(row.waiting) + 1)
    handoffs = np.where(is_far, 0.055, 0.02) * np.random.default_rng(seed).lognormal(0, 0.1, len(is_far))
    return replace(
        row,
        samples_ms=tuple(np.array(row.samples_ms) * np.repeat(np.where(is_far[1:], 1.12, 1), 2)),
        yardsticks_ms=row.yardsticks_ms | {"handoff": tuple(handoffs)},
        one_thread=alone and synthetic(seed + 9, 2 * alone).series,
    )


@pytest.mark.parametrize(
    ("old_far", "new_far", "slowdown", "alone", "verdict"),
    [
        (1, 1, 1.0, 1.0, "same"),
        (0.5, 1, 1.0, 1.0, "same"),
        (1, 0.5, 1.15, 1.0, "slower"),
        (0, 1, 1.0, 1.0, "inconclusive"),
        # The better placement hides a loss of parallelism, which one thread cannot see.
        (1, 0, 1.12, 1.0, "inconclusive"),
        (1, 0, 1.15, 1.15, "slower"),
        (0, 1, 1.15, 1.15, "slower"),
        (1, 0, 0.8, 0.8, "inconclusive"),
        # More work in all, but better shared out.
        (0, 0, 1.0, 1.3, "same"),
        (0, 1, 0.5, 1.5, "inconclusive"),
    ],
)
def test_where_the_host_puts_the_cores_is_neither_an_alarm_nor_a_pass(old_far, new_far, slowdown, alone, verdict):
    change = change_between(placed(0, 1, old_far, alone=1), placed(1, slowdown, new_far, alone=alone))
    assert change.verdict(0.05) == verdict
    assert ("judged on one thread" in change.note) == (verdict == "slower" and alone > 1)


@pytest.mark.parametrize(("tasks", "verdict"), [(8, "inconclusive"), (1, "slower")])
def test_two_cores_that_act_as_one_are_no_alarm_but_a_serial_schedule_is(tasks, verdict):
    def of_kernel(row, tasks):
        kernel = KernelRow(name="k0", instructions="", tasks=tasks, ms=1.0, gflops=1.0)
        return replace(row, threads=2, kernels=(kernel,))

    old, new = of_kernel(placed(0, 1, 0, alone=1), 8), of_kernel(placed(1, 2, 0, alone=1), tasks)
    assert change_between(old, new).verdict(0.05) == verdict


def test_one_thread_does_not_speak_for_another_number_of_threads():
    old, new = placed(0, 1, 1, alone=1), replace(placed(1, 1.15, 0, alone=1.15), threads=4)
    assert change_between(old, new).verdict(0.05) == "inconclusive"


def test_noise_that_no_yardstick_sees_is_passed_over_but_a_slowdown_of_most_calls_is_not():
    def slowed_in(share):
        samples = np.array((row := synthetic(1)).samples_ms)
        samples[: round(share * len(samples))] *= 1.5
        return change_between(synthetic(0), replace(row, samples_ms=tuple(samples))).verdict(0.05)

    assert (slowed_in(0.5), slowed_in(0.95)) == ("same", "slower")


def test_contention_and_noise_are_inconclusive():
    assert verdicts(5, {}, {"contended": 1.0}) == {"inconclusive": 5}
    assert verdicts(5, {}, {"contended": 0.7}) == {"same": 5}
    assert verdicts(20, *[{"noise": 0.6, "rounds": 12}] * 2)["inconclusive"] >= 19


def test_yardsticks_of_another_version_are_not_used_and_it_says_so():
    old, new = synthetic(0), synthetic(1, 1.15, busy=1, feels=1, yardstick_version="2")
    change = change_between(old, new)
    assert change.verdict(0.05) == "slower" and "no yardsticks" in change.note


@pytest.mark.parametrize(("share", "sizes"), [(0.5, (7, 11, 33)), (0.25, (17, 40, 3000))])
def test_the_interval_holds_the_quantile_of_any_distribution(share, sizes):
    draw = np.random.default_rng(0)
    for size in sizes:
        found = [quantile_of(draw.standard_cauchy(size), share) for _ in range(500)]
        assert 0.96 < np.mean([change.low < math.tan(math.pi * (share - 0.5)) < change.high for change in found]) < 1
    assert quantile_of([1.0] * 6, 0.5).high == math.inf


@pytest.mark.parametrize(
    ("percents", "verdict"),
    [
        ((0, -4, 4), "same"),
        ((4, 2, 6), "same"),
        ((4, -3, 11), "inconclusive"),
        ((0, -30, 4), "inconclusive"),
        ((6, 1, 11), "slower"),
        ((30, -1, 60), "inconclusive"),
        ((-6, -11, -1), "faster"),
        ((-30, -60, 1), "inconclusive"),
    ],
)
def test_verdicts(percents, verdict):
    assert Change(*(math.log1p(percent / 100) for percent in percents)).verdict(0.05) == verdict


def duels(trials, slowdown, noise):
    draw = np.random.default_rng(0)
    for _ in range(trials):
        yield settled(lambda: Bout(math.log(slowdown) + noise * draw.standard_t(3), (), ()), 0.05)


def test_bouts_meet_the_criterion_and_go_on_only_while_undecided():
    assert Counter(change.verdict(0.05) for _, change in duels(200, 1.0, 0.04))["same"] >= 195
    assert Counter(change.verdict(0.05) for _, change in duels(100, 1.15, 0.04))["slower"] >= 98
    assert {len(bouts) for bouts, _ in duels(10, 1.0, 0.002)} == {8}
    sign = count()
    bouts, change = settled(lambda: Bout(0.5 * (-1) ** next(sign), (), ()), 0.05)
    assert (len(bouts), change.verdict(0.05)) == (32, "inconclusive")


def test_kernels_move_by_their_shares_whatever_the_drift_and_their_numbers():
    old = [("k0_a", 6), ("k1_b", 3), ("k2_tiny", 0.001), ("k3_gone", 1)]
    new = [(name, 1.5 * ms) for name, ms in [("k0_new", 0.5), ("k1_a", 6), ("k2_b", 5), ("k3_tiny", 0.003)]]
    moves = moved_kernels(old, new, math.log(1.15), 0.05)
    assert [(move.name, round(move.gain, 2)) for move in moves] == [("k2_b", 2), ("k0_new", 0.5), ("k3_gone", -1)]


def test_timing_goes_on_for_a_while_until_the_machine_has_been_calm():
    assert has_timed_enough(1.0, 1.0, 4.0, rounds=30, calm_rounds=16)
    assert not has_timed_enough(3.9, 1.0, 4.0, rounds=99, calm_rounds=15)
    assert has_timed_enough(4.0, 1.0, 4.0, rounds=99, calm_rounds=0)
    assert not has_timed_enough(9.0, 0.0, 0.0, rounds=9, calm_rounds=9)


def test_calm_is_judged_by_the_best_pace_that_earlier_runs_kept_up_whatever_the_clock(tmp_path, monkeypatch):
    def is_calm(*readings):
        machine = Yardsticks(1, tmp_path)
        for clock, work in readings:
            monkeypatch.setattr(machine, "_read_here", {"clock": clock, "scalar": work}.copy)
            monkeypatch.setattr(yardsticks, "_together_ms", lambda cores, work=work: work)
            machine.read()
        machine.remember()
        return machine.was_calm(len(readings) - 2, len(readings) - 1)

    # Neither two lucky readings nor three of a slowed clock set the standard.
    assert is_calm((1, 0.1), (1, 0.1), *[(2, 1)] * 3, *[(1, 1)] * 3)
    assert is_calm(*[(2, 2)] * 4) and not is_calm(*[(1, 1.3)] * 4)
    next(tmp_path.glob("machines/*")).write_text("damaged")
    assert is_calm(*[(1, 1.3)] * 4)


def test_timings_that_waited_for_a_core_count_only_if_there_are_no_others():
    assert undisturbed([(9, 0.5), (4, 0.0), (5, 0.05)]) == [4, 5]
    assert undisturbed([(9, 0.5), (8, 0.4)]) == [9, 8]
