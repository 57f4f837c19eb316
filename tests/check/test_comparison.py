"""The default tolerance passes rounding and fails faults, whatever the output's values look like."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ocannlc as oc
from ocannlc.check.comparison import Tolerance, check_outputs, mismatch
from ocannlc.check.tolerances import default_tolerance, output_tolerances
from ocannlc.check.updates import update_problem
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import CheckError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import Weight
from tests.support import inputs_for, shell, write

SHAPE = (48, 40)
RANDOM = np.random.default_rng(0).random(SHAPE)
EVERY, COLUMN = np.ones(SHAPE, bool), np.broadcast_to(np.arange(SHAPE[1]), SHAPE)


def softmax(x):
    return (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


def filled(value, share):
    return lambda x: np.where(share > RANDOM, x.dtype.type(value), x), share <= RANDOM


def added(value):
    return lambda x: x + np.where(RANDOM < 0.7, value, 0).astype(x.dtype), RANDOM >= 0.7


def scaled(scales):
    return lambda x: x * np.asarray(scales, x.dtype)


# What is done to a product's cells, and the cells where a fault is planted.
FAMILIES = {
    "ordinary": (lambda x: x, EVERY),
    "-1e9": filled(-1e9, 0.7),
    "-1e4": filled(-1e4, 0.7),
    "-100": filled(-100, 0.7),
    "-inf": filled(-np.inf, 0.7),
    "lowest": filled(np.finfo(np.float32).min, 0.7),
    "a tenth masked": filled(-1e4, 0.1),
    "99% lowest": filled(np.finfo(np.float32).min, 0.99),
    "nearly all masked": filled(-1e9, 0.997),
    "plus -1e9": added(-1e9),
    "plus -1e4": added(-1e4),
    "two masks": (lambda x: added(-1e4)[0](x) - (RANDOM < 0.4).astype(x.dtype) * 1e4, RANDOM >= 0.7),
    "sparse": (lambda x: np.maximum(x - 1.5, 0), EVERY),
    "gelu far below zero": (lambda x: (2 * x - 5) * (1 + np.tanh(2 * x - 5)) / 2, EVERY),
    "softmax": (lambda x: softmax(4 * x), EVERY),
    "exp": (lambda x: np.exp(3 * x), RANDOM < 0.1),
    "a few huge": (lambda x: np.where(RANDOM < 0.01, 1e7 * (x + 9), x), RANDOM >= 0.01),
    "many boxes": (scaled(np.where(COLUMN < 32, 300, 1)), COLUMN >= 32),
    "many huge": (lambda x: np.where(RANDOM < 0.7, 1e6 * (x + 9), x), RANDOM >= 0.7),
    "many boxes, interleaved": (lambda x: np.where(COLUMN % 5 < 4, 1e5 * (x + 9), x).ravel(), COLUMN.ravel() % 5 == 4),
    "many scores": (lambda x: np.where(COLUMN < 4, 300 * x, 1 / (1 + np.exp(4 - x))), COLUMN >= 4),
    "many scores, flat": (lambda x: np.concatenate([300 * x[:8].ravel(), x[8:].ravel() ** 2]), np.arange(1920) >= 320),
    "rows of all scales": (scaled(np.logspace(-2, 2, SHAPE[0])[:, None]), COLUMN == 3),
    "tiny": (scaled(1e-12), EVERY),
    "tiny and masked": (lambda x: filled(-1e9, 0.7)[0](x * 1e-9), RANDOM >= 0.7),
    "tiny and sparse": (lambda x: np.maximum(x - 1, 0) * 1e-9, EVERY),
    "large": (scaled(1e12), EVERY),
    "scalar": (lambda x: np.asarray((x * x).mean()), np.True_),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kind", "least"), [("float32", 1.001), ("float16", 1.01), ("bfloat16", 1.1)])
def test_rounding_passes_and_faults_fail(family, kind, least):
    finish, faulty = FAMILIES[family]
    tolerance = default_tolerance([{"float16": "f16", "bfloat16": "bf16"}.get(kind, "f32")])
    for seed in range(4):
        draw = np.random.default_rng(seed)
        a, b = draw.standard_normal((SHAPE[0], 256), np.float32), draw.standard_normal((256, SHAPE[1]), np.float32) / 16
        narrow = getattr(ml_dtypes, kind, kind)
        got = finish(a.astype(narrow).astype(np.float32) @ b.astype(narrow).astype(np.float32))
        exact, other_order = finish(a.astype(float) @ b), finish(a[:, ::-1].copy() @ b[::-1].copy())
        for expected in (exact, other_order):
            assert mismatch("y", got, expected, tolerance) is None
            # A narrow type's rounding of the boxes is as large as the scores.
            is_hidden = kind != "float32" and family.startswith("many")
            for factor in () if is_hidden else (-1000, -1, 0, least if faulty.mean() > 0.25 else 10 * least - 9):
                with np.errstate(all="ignore"):
                    assert mismatch("y", np.where(faulty, got * np.float32(factor), got), expected, tolerance), factor


@pytest.mark.parametrize(
    ("got", "expected", "is_right"),
    [
        ([1.3e-7, 0, 0], [0, 0, 0], True),
        ([1e-5, 0, 0], [0, 0, 0], False),
        ([1.3e-7, 2e-9, 0.91], [0, 1e-9, 0.91], True),
        ([1.3e-7, 4e-8, 1.1e-6], [0, 2**-25, 2**-20], True),
        ([0, 0, 0], [1e-8, 3e-8, 0], False),
        ([310, 220, 95, 61, 0.909], [310, 220, 95, 61, 0.9], False),
        ([-np.inf, 1], [-7e38, 1], True),
        ([0, 0], [1e-50, 1e-60], True),
        ([np.nan, 1], [np.nan, 1], True),
        ([np.nan, 1], [1, 1], False),
        ([1, 1], [np.nan, 1], False),
        ([np.inf, 1], [-np.inf, 1], False),
        ([np.inf, 1], [1e30, 1], False),
    ],
)
def test_single_cells(got, expected, is_right):
    assert (mismatch("y", np.array(got, np.float32), np.array(expected, float), Tolerance()) is None) == is_right


@pytest.mark.parametrize(("channels", "bright"), [(1, np.s_[5:17, 9:23]), (32, np.s_[5:17, 9:23]), (64, np.s_[9, 9])])
def test_cells_that_cancel_in_a_bright_region_pass(channels, bright):
    for seed in range(6):
        draw = np.random.default_rng(seed)
        x, w = draw.standard_normal((34, 34, 8), np.float32), draw.standard_normal((channels, 8, 3, 3), np.float32)
        x[bright] *= 1e5
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (0, 1))
        got, exact = (np.einsum("hwcij,ocij->ohw", windows.astype(kind), w) for kind in (np.float32, float))
        assert mismatch("y", got, exact, Tolerance()) is None
        assert mismatch("y", np.where(abs(exact) < 20, got * 1.001, got), exact, Tolerance())


@pytest.mark.parametrize("scales", [[640, 640, 1] * 3, [640] * 5 + [1]])
def test_the_rounding_of_boxes_excuses_no_score_between_them(scales):
    draw = np.random.default_rng(0)
    exact = draw.uniform(0.1, 1, (1, len(scales), 200)) * np.array(scales)[:, None]
    got = (exact * draw.normal(1, 1e-6, exact.shape)).astype(np.float32)
    assert mismatch("y", got, exact, Tolerance()) is None
    got[0, 5, 77] *= 1.003
    assert mismatch("y", got, exact, Tolerance())


def test_a_part_that_cancels_to_nothing_passes():
    """As the keys' third of a fused bias's gradient does."""
    draw = np.random.default_rng(0)
    exact = draw.normal(0, 100, (3, 64)) * [[1], [1e-16], [1]]
    got, other = ((exact + draw.normal(0, 1e-5, exact.shape)).astype(np.float32) for _ in range(2))
    assert mismatch("y", got, exact, Tolerance()) is None
    assert mismatch("y", got, other, Tolerance()) is None
    assert mismatch("y", got + np.float32([[0], [1e-2], [0]]), exact, Tolerance())


def test_many_axes_take_no_more_memory():
    draw = np.random.default_rng(0)
    exact = np.exp(draw.normal(0, 4, (2,) * 14))
    got = (exact * draw.normal(1, 1e-6, exact.shape)).astype(np.float32)
    got.flat[np.abs(exact - 1).argmin()] = 1.5
    tracemalloc.start()
    problem, (_, peak) = mismatch("y", got, exact, Tolerance()), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "1 of 16384 cells differ" in problem
    assert peak < 16 * exact.nbytes


def test_a_program_in_f64_is_held_to_f64():
    x = oc.input("x", "200", dtype="f64")
    model = {name: getattr(oc, name)(abs(x) * 0.3) for name in ("exp", "log", "tanh", "erf", "sin", "sigmoid", "sqrt")}
    native, reference = oc.compile(model), oc.compile(model, reference=True)
    tolerances, inputs = output_tolerances(native, native.entries[0], resolve(Request())), inputs_for(native)
    check_outputs(native(**inputs), wanted := reference(**inputs), tolerances)
    assert mismatch("exp", wanted["exp"].astype(np.float32), wanted["exp"], tolerances["exp"])


def test_large_integers_must_be_equal():
    assert mismatch("y", np.array([2**60]), np.array([2**60 + 1]), Tolerance())


def test_a_gradient_that_cancels_carries_the_rounding_of_the_others():
    expected = {"grad.w": np.array([0.3, -2.0]), "grad.b": np.array([1e-17, -3e-18])}
    check_outputs(expected | {"grad.b": np.array([2e-7, 1e-8], np.float32)}, expected, Tolerance())
    with pytest.raises(CheckError):
        check_outputs(expected | {"grad.b": np.array([1e-3, 0], np.float32)}, expected, Tolerance())


def test_a_large_weight_does_not_hide_the_update_of_a_small_one():
    weights = [Weight(name, name, DType.F32, (size,), "", None, True) for name, size in (("w", 10**6), ("b", 4))]
    before, wanted = ({weight: np.full(weight.shape, value, np.float32) for weight in weights} for value in (0, 1e-3))
    assert not update_problem(before, wanted, wanted, Tolerance())
    assert "update of b" in update_problem(before, wanted | {weights[1]: before[weights[1]]}, wanted, Tolerance())


def test_a_mask_hides_nothing_from_any_command():
    write(
        "m.py",
        "import ocannlc as oc\ndef main():\n    x = oc.input('x', 99)\n    return oc.where(x < 0.5, -1e9, x * -1e3)",
    )
    write("fixture.yaml", "source: m.py\ninputs: a.npz\nexpect: a.npz")
    np.savez("a.npz", x=(x := RANDOM.ravel()[:99] * 0.7), out=np.where(x < 0.5, -1e9, x))
    for command in ("run m.py --inputs a.npz --expect a.npz", "bench m.py --inputs a.npz --expect a.npz", "check ."):
        assert "cells differ" in shell(f"ocannlc {command}", 1).stderr
