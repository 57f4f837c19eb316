"""`memory.budget`: the arena fits, the results stay, and a budget that cannot be met names one that can."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import CheckError
from ocannlc.formats.targets.description import Machine
from ocannlc.formats.targets.machine import LEVELS
from ocannlc.passes.schedule.memory.rematerialization import rematerializations
from ocannlc.passes.schedule.model import CpuModel
from ocannlc.passes.schedule.search.entries import most_bytes
from tests.support import FIXTURES, assert_close, inputs_for, shell, stages, write
from tests.support.machines import run_scheduled
from tests.support.schedules import scheduler_of

KEYS = {"threads": 2, "train.optimizer": "sgd", "train.lr": 0.1}


def deep():
    x = oc.input("x", "256|16")
    for layer in range(6):
        x = x + nn.linear(
            nn.dropout(oc.tanh(nn.linear(x, f"up{layer}", 64)), f"drop{layer}", 0.1, training=True), f"down{layer}", 16
        )
    return {"loss": oc.einsum("b|c; b|c => ", x, x) / 4096}


def lowered(model, keys=KEYS):
    settings = resolve(Request(keys))
    shaped = driver.shapes(driver.frontend(model, settings, {}, None), settings, {})
    return driver.lower(driver.grad(shaped, settings, ()), settings)


def under(affine, budget, options=None, **keys):
    settings = resolve(Request({"memory.budget": budget} | keys), affine.settings)
    return driver.schedule(affine, settings, options), settings


def size(unit):
    return max(entry.transient_bytes(unit.program.threads) for entry in unit.program.entries)


def trained(unit, settings):
    program = driver.runnable(driver.codegen(unit, settings), settings)
    return [program(**inputs_for(program, step))["loss"] for step in range(3)], dict(program.weights)


@pytest.fixture(scope="module")
def step():
    affine = lowered(deep())
    return affine, *under(affine, "none")


def test_half_the_arena_trains_the_same(step):
    affine, free, settings = step
    tight, _ = under(affine, size(free) // 2)
    assert size(tight) <= size(free) // 2
    (losses, weights), (wanted_losses, wanted_weights) = trained(tight, settings), trained(free, settings)
    assert_close(losses, np.array(wanted_losses))
    for name, values in wanted_weights.items():
        assert_close(weights[name], values)


def test_recomputing_keeps_reproducible_bits():
    affine = lowered(deep(), KEYS | {"numerics.reorder": False})
    np.testing.assert_equal(trained(*under(affine, "minimize")), trained(*under(affine, "none")))


def test_a_budget_that_is_met_anyway_changes_nothing(step):
    affine, free, _ = step
    assert under(affine, size(free))[0].program == free.program


@pytest.mark.slow
def test_the_least_that_is_named_can_be_had_and_no_less(step):
    affine, free, _ = step
    with pytest.raises(oc.ConfigError, match="the least that this program can run in") as refusal:
        under(affine, "1K")
    least = int(re.search(r"is (\d+) bytes; set", str(refusal.value))[1])
    assert size(under(affine, "minimize")[0]) == size(under(affine, least)[0]) == least < size(free) // 2
    with pytest.raises(oc.ConfigError, match=f"is {least} bytes; set"):
        under(affine, least - 1)


def test_the_cheapest_tensors_are_recomputed_first():
    affine = driver.lower(*_gpt_step())
    steps = rematerializations(
        scheduler_of(affine.program, CpuModel(Machine(LEVELS["x86-64-v3"]), 2, reorder=True)).flows[0]
    )
    whole, first = next(steps), next(steps)
    assert first.estimate < whole.estimate
    assert not [stage.name for stage in first.flow.stages if "_again" in stage.name and stage.reduce]


def _gpt_step():
    settings = resolve(Request(KEYS))
    graph = driver.frontend(FIXTURES / "gpt2_mini/model.py", settings, {}, None)
    return driver.grad(driver.shapes(graph, settings, {}), settings, ()), settings


@pytest.mark.slow
def test_the_gpt_step_needs_at_most_128_mib_and_runs_in_half():
    affine = driver.lower(*_gpt_step())
    free = size(under(affine, "none")[0])
    assert free <= 128 << 20
    assert size(under(affine, free // 2)[0]) <= free // 2


def test_a_lock_holds_the_recomputation(step):
    affine, free, _ = step
    first, _ = under(affine, size(free) // 2, driver.ScheduleOptions("team.lock"))
    again, _ = under(affine, size(free) // 2, driver.ScheduleOptions("team.lock", locked=True))
    assert replace(again.program, search=None) == replace(first.program, search=None)
    assert again.program.search.scored == 0
    with pytest.raises(CheckError, match="under another budget"):
        under(affine, size(free) // 2 + 1, driver.ScheduleOptions("team.lock", locked=True))


def test_a_locked_recomputation_is_checked_and_gives_way_to_a_search():
    (*_, affine, _), _ = stages(nn.softmax(nn.linear(oc.input("x", "512|64"), "dense", 256)), schedule_search="none")
    affine, options = replace(affine, settings=()), driver.ScheduleOptions("team.lock")
    by_rule, _ = under(affine, "minimize", options, **{"schedule.search": "none"})
    assert size(under(affine, "minimize", options)[0]) == size(under(affine, "minimize")[0]) < size(by_rule)
    shell("sed -i 's/recomputed: 0/recomputed: 999/' team.lock")
    with pytest.raises(oc.ConfigError, match=r"line \d+: .*recomputed is 999, and must be one of 0"):
        under(affine, "minimize", options)


def test_inference_gives_up_speed_for_memory():
    def model():
        return nn.linear(nn.gelu(nn.linear(oc.input("x", "512|64"), "up", 2048)), "down", 64)

    free, least = (stages(model(), threads=2, memory_budget=budget)[0][-1] for budget in ("none", "minimize"))
    assert size(least) < size(free) // 2


@pytest.mark.parametrize(("text", "value"), [("64M", 64 << 20), ("1.5 GiB", 3 << 29), ("2k", 2048), ("0", 0)])
def test_budgets_as_people_write_them(text, value):
    assert resolve(Request({"memory.budget": text})).whole("memory.budget") == value


def test_the_command_line():
    write(
        "model.py", "import ocannlc as oc\nfrom ocannlc import nn\ndef main(): return nn.softmax(oc.input('x', '9|99'))"
    )
    assert "such as 64M" in shell("ocannlc compile model.py --set memory.budget=lots", 2).stderr
    least = re.search(r"=(\d+) or more", shell("ocannlc compile model.py --set memory.budget=1", 2).stderr)[1]
    summary = json.loads(shell(f"ocannlc compile model.py --set memory.budget={least} | ocannlc show --json").stdout)
    assert summary["arena_bytes"] == int(least)


@pytest.mark.parametrize(
    ("has_small", "budget", "kept"),
    [(True, 640 << 10, {"first", "second", "small"}), (True, 400 << 10, {"small"}), (False, 250 << 10, set())],
)
def test_a_budget_keeps_those_of_winograds_convolutions_that_it_can(has_small, budget, kept):
    """The transformed tensors of the first take 648 KiB, of which only a part is held at once."""
    x = oc.input("x", "2|24,24,32")
    y = nn.conv2d(oc.relu(nn.conv2d(x, "first", 32)), "second", 32)
    y = nn.conv2d(nn.max_pool2d(y), "small", 48) if has_small else y
    units, settings = stages(y, memory_budget=budget, cpu_target="x86-64-v3", threads=2)
    assert most_bytes(units[-1].program) <= budget
    names = (nest.stage.name for _, nest in units[-1].program.entries[0].nests())
    assert {name.partition("_")[0] for name in names if name.endswith("_points")} == kept
    image = {"x": np.random.default_rng(0).standard_normal((2, 24, 24, 32), np.float32)}
    assert_close(run_scheduled(units[-1], settings, image)["out"], oc.compile(y, reference=True)(**image)["out"], 1e-4)
