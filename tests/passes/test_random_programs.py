"""Every stage, every target and any legal schedule must compute what ONNX Runtime does."""

import io
import random

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.ir.text.document import show_text
from tests.support import TARGETS, assert_close, seeds, stages
from tests.support.programs import random_model, run_onnxruntime
from tests.support.schedules import drawn_schedule, edited


def assert_runs_right(unit, settings, inputs, expected):
    got = driver.runnable(unit, settings)(**inputs)
    for name, values in expected.items():
        assert_close(got[name], values, 3e-5)


@pytest.mark.parametrize("seed", seeds(0, quick=24, slow=16))
def test_every_stage_matches_onnxruntime(seed):
    model, inputs = random_model(seed)
    units, settings = stages(model, threads=1 + seed % 3, cpu_target=TARGETS[seed % len(TARGETS)])
    expected = run_onnxruntime(model, inputs)
    for unit in [*units[1:], driver.codegen(units[-1], settings)]:
        assert_runs_right(unit, settings, inputs, expected)


@pytest.mark.parametrize("seed", seeds(100, quick=12, slow=13))
def test_both_forms_read_back_the_same(seed):
    for unit in stages(random_model(seed)[0])[0]:
        packed = binary.header(unit)
        assert binary.header(read_unit(io.BytesIO(packed), "binary")) == packed
        assert binary.header(read_unit(io.BytesIO(show_text(unit).encode()), "text")) == packed


@pytest.mark.parametrize("seed", range(200, 212))
def test_any_tiling_that_the_verifier_allows_is_right(seed):
    choose, (model, inputs) = random.Random(seed), random_model(seed, steps=6)
    (_, _, affine, _), settings = stages(model, threads=3, cpu_target=choose.choice(TARGETS))
    unit = edited(drawn_schedule(affine, settings, seed), choose)
    assert_runs_right(driver.codegen(unit, settings), settings, inputs, run_onnxruntime(model, inputs))


@pytest.mark.parametrize("seed", seeds(400, quick=7, slow=5))
def test_drawn_schedules_agree_with_the_reference_however_much_is_inlined(seed):
    model, inputs = random_model(seed, steps=7)
    keys = {"threads": 3, "cpu_target": TARGETS[seed % len(TARGETS)], "numerics_reorder": seed % 4 > 0}
    (_, shaped, affine, _), settings = stages(model, **keys)
    expected, counts = driver.runnable(shaped, settings)(**inputs), []
    for inlining in (True, None, False):
        unit = drawn_schedule(affine, settings, seed, inlining)
        counts.append(
            sum("_pack" not in n.stage.name and "_rows" not in n.stage.name for _, n in unit.program.entries[0].nests())
        )
        assert_runs_right(driver.codegen(unit, settings), settings, inputs, expected)
    assert counts[0] <= counts[2]


@pytest.mark.parametrize("seed", range(300, 306))
def test_reproducible_bits_depend_on_neither_threads_nor_vector_width(seed):
    model, inputs = random_model(seed)
    machines = [(target, threads) for target in TARGETS if target != "x86-64-v2" for threads in (1, 5)]
    first, *others = (
        oc.compile(model, profile="reproducible", set={"cpu.target": target, "threads": threads})(**inputs)
        for target, threads in machines
    )
    for other in others:
        np.testing.assert_equal(other, first)
