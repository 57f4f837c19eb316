"""Forks: every algorithm gives the same result, a lock file can name one, and a measured search finds the quickest."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.results.lock_files import read_lock
from ocannlc.passes import schedule as scheduling
from ocannlc.passes.schedule.tuning import measure, timing
from tests.passes.schedule.test_measure import Pretence
from tests.support import assert_close, inputs_for, stages

LOCK = Path("team.lock")


def convolution():
    return nn.conv2d(oc.input("x", "2|18,18,32"), "conv", 32)


def long_product():
    return nn.linear(oc.input("x", "24|2048"), "dense", 48)


def attention():
    return nn.multi_head_attention(oc.input("x", "200|32"), "a", 2, 16, causal=True)


def scheduled(model, locked=False, **keys):
    (*_, affine, _), _ = stages(model, schedule_search="none", threads=2)
    settings = stages(oc.input("x", "1"), threads=2, **keys)[1]
    return driver.schedule(affine, settings, driver.ScheduleOptions(LOCK, locked)), settings


def use(name):
    LOCK.write_text(re.sub(r"use: .*", f"use: {name}", LOCK.read_text()))


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (convolution, "direct winograd-2x2 winograd-2x4 winograd-4x2 winograd-4x4"),
        (long_product, "chunks whole"),
        (attention, "bands stored"),
    ],
)
def test_each_algorithm_that_a_lock_names_is_taken_and_is_right(model, names):
    scheduled(model())
    assert [key.layouts for key in read_lock(LOCK).algorithms] == [names]
    reference, entries = oc.compile(model(), reference=True), []
    wanted = reference(**(inputs := inputs_for(reference)))["out"]
    for name in names.split():
        use(name)
        unit, settings = scheduled(model())
        assert unit.program.entries not in entries
        entries.append(unit.program.entries)
        assert_close(driver.native(driver.codegen(unit, settings), settings)(**inputs)["out"], wanted)
    assert scheduled(model(), locked=True)[0].program.entries == entries[-1]


def test_a_lock_with_no_algorithms_replays_those_of_the_estimates():
    first = scheduled(convolution())[0].program
    LOCK.write_text(LOCK.read_text().partition("algorithms:")[0])
    assert scheduled(convolution(), locked=True)[0].program.entries == first.entries


def test_an_unknown_algorithm_is_refused_with_the_known_ones():
    scheduled(long_product())
    use("strassen")
    with pytest.raises(oc.ConfigError, match=r"line \d+: use is 'strassen', and must be one of chunks, whole"):
        scheduled(long_product())


@pytest.mark.parametrize(("slowdown", "winner"), [(3, "whole"), (0.3, "chunks")])
def test_a_measured_search_takes_the_quicker_algorithm_and_locks_it(monkeypatch, slowdown, winner):
    machine = Pretence(lambda kernel: slowdown if any("chunks" in nest.stage.name for nest in kernel.nests) else 1)
    for module in (scheduling, measure, timing):
        monkeypatch.setattr(module, "time", machine)
    monkeypatch.setattr(driver, "_measuring", lambda *_: nullcontext(machine))
    best = scheduled(long_product(), schedule_search="measure")[0].program
    assert [(each.name, each.chosen_by) for each in read_lock(LOCK).algorithms.values()] == [(winner, "measure")]
    assert any("chunks" in nest.stage.name for _, nest in best.entries[0].nests()) == (winner == "chunks")
    assert scheduled(long_product(), locked=True)[0].program.entries == best.entries
