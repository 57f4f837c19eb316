"""Whatever the blocking and the dialect, a kernel computes what its stages say."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.scheduled import Kernel, Tiling
from ocannlc.formats.ir.unit import verify
from ocannlc.passes.codegen.gpu.dialects import DIALECTS
from tests.passes.test_hazards import CASES, array
from tests.support import FIXTURES, assert_close, shell, slow_unless
from tests.support.gpu.dialects import ARCHS, loaded, scheduled_for, with_reference
from tests.support.programs import random_model, run_onnxruntime
from tests.support.schedules import with_kernels

BACKENDS = list(ARCHS)


def assert_all_close(got, expected, tolerance=3e-5):
    assert got.keys() == expected.keys()
    for name in expected:
        assert_close(got[name], expected[name], tolerance)


# A key-value cache has a size that data decides, which only a CPU takes.
NAMES = sorted({path.parent.name for path in FIXTURES.glob("*/fixture.yaml")} - {"llama"})
SLOW_FIXTURES = ("char_gpt", "digits", "adam", "adamw", "gpt2", "gpt2_mini", "cifar_conv", "mlp_wide", "lenet", "sgd")


@pytest.mark.parametrize("name", [slow_unless(name not in SLOW_FIXTURES, name) for name in NAMES])
def test_fixture(name):
    assert "1 passed" in shell(f"ocannlc check '{FIXTURES / name}' --backend opencl").stderr


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.parametrize(
    "backend", [slow_unless(backend == "opencl", backend) for backend in ("opencl", "cuda", "hip")]
)
def test_hazard(backend, case):
    program, _ = with_reference(backend, onnx.parser.parse_model(case["model"]))
    got = program(**{name: array(described) for name, described in case["inputs"].items()})
    assert got.keys() == case["outputs"].keys()
    for name, described in case["outputs"].items():
        np.testing.assert_allclose(got[name], array(described), case["rtol"], case["atol"], strict=True, err_msg=name)


@pytest.mark.parametrize("seed", [slow_unless(seed < 8, seed) for seed in range(160)])
def test_random_programs_under_any_blocking_match_onnxruntime(seed):
    model, inputs = random_model(seed, steps=6)
    program, _ = with_reference(BACKENDS[seed % 4], model, {"numerics.reorder": seed % 5 > 0}, seed)
    assert_all_close(program(**inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize("seed", [slow_unless(seed < 1, seed) for seed in range(30)])
def test_random_programs_as_the_search_schedules_them(seed):
    model, inputs = random_model(500 + seed, steps=6)
    assert_all_close(oc.compile(model, set={"backend": "opencl"})(**inputs), run_onnxruntime(model, inputs))


def language_model():
    tokens, wanted = (oc.input(name, "3,7|", "i64") for name in ("tokens", "wanted"))
    hidden = nn.embedding(tokens, oc.param("table", input=20, output=11))
    return {"loss": nn.cross_entropy(nn.linear(oc.tanh(nn.layer_norm(hidden, "norm")), "head", 11), wanted)}


def tokens(seed):
    return dict(zip(("tokens", "wanted"), np.random.default_rng(seed).integers(0, 11, (2, 3, 7)), strict=True))


@pytest.mark.parametrize(
    ("backend", "optimizer", "seed"),
    [
        ("opencl", "adamw", None),
        ("metal", "adamw", 2),
        slow_unless(False, "cuda", "adamw", 1),
        slow_unless(False, "hip", "sgd", 3),
    ],
)
def test_training_steps_follow_the_reference_and_a_fault_changes_no_weight(backend, optimizer, seed):
    keys = {"train.optimizer": optimizer, "train.lr": 0.01, "train.scalars": "f32" if backend == "metal" else "f64"}
    keys |= {"train.clip_norm": 0.5, "train.accumulate": 2} if backend == "opencl" else {}
    program, reference = with_reference(backend, language_model(), keys, seed)
    for step in range(3):
        assert_all_close(program(**tokens(step)), reference(**tokens(step)))
        with pytest.raises(oc.InputError, match="40"):
            program(**tokens(step) | {"wanted": np.full((3, 7), 40)})
    assert_all_close(dict(program.weights), dict(reference.weights), 1e-4)


@pytest.mark.parametrize("seed", [slow_unless(seed < 4, seed) for seed in range(24)])
def test_a_limit_keeps_the_terms_beyond_it_out(seed):
    x, w, filled = oc.input("x", "5,37"), oc.input("w", "37,6"), oc.input("filled", "", "i64")
    model = {
        "terms": oc.einsum("st;td=>sd", x, w, below={"t": filled}),
        "cells": oc.einsum("sd;td=>st", oc.input("q", "5,6"), w, below={"t": filled}),
        "lanes": oc.einsum("st;st=>s", x, x, below={"t": filled}),
    }
    program, _ = with_reference(BACKENDS[seed % 4], model, seed=seed)
    draw = np.random.default_rng(seed)
    for count in (-(1 << 63), 0, 1, 17, 36, 37, (1 << 63) - 1):
        x, w, q = (draw.integers(-4, 5, shape).astype("f4") for shape in [(5, 37), (37, 6), (5, 6)])
        n = min(max(count, 0), 37)
        expected = {
            "terms": x[:, :n] @ w[:n],
            "cells": np.pad(q @ w[:n].T, [(0, 0), (0, 37 - n)]),
            "lanes": (x[:, :n] ** 2).sum(1),
        }
        x[:, n:], w[n:] = np.nan, np.nan
        np.testing.assert_equal(program(x=x, w=w, q=q, filled=count), expected)


@pytest.mark.parametrize("seed", [slow_unless(seed < 4, seed) for seed in range(24)])
def test_a_scatter_brings_its_rows_in_order(seed):
    base, rows, places = oc.input("base", "9,22"), oc.input("rows", "30,22"), oc.input("places", "30", "i64")
    program, _ = with_reference(BACKENDS[seed % 4], oc.scatter("vc;sc;s=>vc", base, rows, places, along="v"), seed=seed)
    draw = np.random.default_rng(seed)
    inputs = {
        "base": draw.random((9, 22), "f4"),
        "rows": draw.random((30, 22), "f4"),
        "places": draw.integers(0, 8, 30),
    }
    expected = inputs["base"].copy()
    for place, row in zip(inputs["places"], inputs["rows"], strict=True):
        expected[place] = row
    np.testing.assert_array_equal(program(**inputs)["out"], expected)


@pytest.mark.parametrize(("backend", "dtype"), [("cuda", "i64"), ("hip", "f64"), ("metal", "i8"), ("opencl", "i64")])
def test_threads_share_a_reduction_of_any_type(backend, dtype):
    x = oc.input("x", "3,900", dtype)
    values = (
        np.random.default_rng(0).integers(-(1 << 40), 1 << 40, (3, 900)).astype(oc.compile(x + x).inputs["x"].dtype)
    )
    for seed in (None, 3):
        program, _ = with_reference(backend, oc.einmax("ij=>i", x), seed=seed)
        np.testing.assert_array_equal(program(x=values)["out"], values.max(1))


@pytest.mark.parametrize("backend", ["opencl", "metal"])
def test_empty_tensors_launch_nothing_and_sum_to_zero(backend):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 20]> g (float[0,3] x) => (float[0,3] none, float[3] zeros)
        <int64[1] first = {0}> { none = Neg(x) zeros = ReduceSum<keepdims=0>(x, first) }"""
    )
    got = with_reference(backend, model)[0](x=np.zeros((0, 3)))
    np.testing.assert_equal(got, {"none": np.zeros((0, 3)), "zeros": np.zeros(3)})


@pytest.mark.parametrize("backend", ["metal", "opencl"])
def test_a_kernel_may_read_more_tensors_than_it_can_have_parameters(backend, monkeypatch):
    monkeypatch.setitem(DIALECTS, backend, replace(DIALECTS[backend], most_parameters=31))
    total = sum((oc.param(f"w{number}", np.full(5, number, "f4")) for number in range(36)), oc.input("x", "5"))
    _, scheduled, settings = scheduled_for(backend, total)
    assert max(len(nest.stage.loads) for _, nest in scheduled.program.entries[0].nests()) > 31
    assert loaded(scheduled, settings)(x=np.ones(5))["out"].tolist() == [1 + sum(range(36))] * 5


def test_equal_kernels_are_written_once():
    x = oc.input("x", "512|512")
    for layer in range(6):
        x = oc.relu(oc.param(f"w{layer}", output=512) @ x)
    made = driver.codegen(*scheduled_for("cuda", x)[1:]).program
    symbols = [launch.symbol for launch in made.plans[0].launches]
    assert made.code[0].count(b"__global__") == len(set(symbols)) < len(symbols)


def test_a_short_last_task_keeps_every_threads_work():
    """Only some threads store, just after a barrier. PoCL gets that wrong if whole and short tasks branch."""
    x = oc.input("x", "2,3|68")
    model = oc.cast(oc.einsum("j=>", x - oc.einmax("j=>", x)), "f16")
    _, unit, settings = scheduled_for("opencl", model, {"numerics.reorder": False})
    shared = {
        "bound": (0, 1),
        "tiling": Tiling((REDUCED.axis(0),), down=(RESULT.axis(0), RESULT.axis(1))),
        "blocking": Blocking(16, 16),
    }
    first, last = (replace(nest, **shared) for _, nest in unit.program.entries[0].nests())
    first = replace(first, storage=replace(first.storage, space="scratch", offset=0))
    verify(unit := with_kernels(unit, [Kernel("sums", ((2, 1), (3, 2)), (first, last), threads=256)]))
    values = np.random.default_rng(0).integers(0, 9, (2, 3, 68))
    assert loaded(unit, settings)(x=values)["out"].tolist() == (values - values.max(2, keepdims=True)).sum(2).tolist()
