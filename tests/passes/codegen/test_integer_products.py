"""Integer products are exact on every target and under every schedule. `support.machines` says what really runs."""

import io
import re

import numpy as np
import pytest
import torch

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.ir.text.document import show_text
from ocannlc.formats.targets.machine import LEVELS
from ocannlc.passes.codegen import listing
from ocannlc.show.summary import summarise
from tests.support import assert_close, stages
from tests.support.machines import inner_loops, run_scheduled
from tests.support.quantized import codes, model_of, node
from tests.support.schedules import schedules

# target: its label, and its instruction
TARGETS = {
    "icelake-server": ("dpbusd.i32x16", r"vpdpbusd.*zmm"),
    "alderlake": ("dpbusd.i32x8", r"\{vex\}\s+vpdpbusd.*ymm"),
    "x86-64-v4": ("madd16.i32x16", r"vpmaddwd.*zmm"),
    "x86-64-v3": ("madd16.i32x8", r"vpmaddwd.*ymm"),
    "x86-64-v2": ("madd16.i32x4", r"pmaddwd"),
    "neoverse-v1": ("usdot.i32x4", r"usdot"),
    "neoverse-n1": ("sdot.i32x4", r"\bsdot"),
    "aarch64": ("madd16.i32x4", r"sad[ad]lp"),
}


def random_matmul(draw):
    rows, terms, columns = draw.integers(1, 30), draw.choice([3, 7, 64, 131, 1540]), draw.integers(22, 70)
    left, right = draw.choice(["i1", "u1"], 2)
    a, b = codes(draw, left, rows, terms), codes(draw, right, terms, columns)
    zeros = {"za": codes(draw, left) * draw.integers(2, dtype=left), "zb": codes(draw, right, columns)}
    inputs, weights = ({"a": a, "b": b}, zeros) if draw.random() < 0.3 else ({"a": a}, {"b": b, **zeros})
    model = model_of([node("MatMulInteger", "a, b, za, zb")], inputs, weights, free=None if "b" in inputs else "rows")
    return model, inputs, (a.astype("i8") - zeros["za"]) @ (b.astype("i8") - zeros["zb"])


def random_convolution(draw):
    groups, each, kernel = [(1, 3, 7), (1, 8, 3), (1, 9, 1), (2, 12, 3), (20, 1, 3), (1, 132, 3)][draw.integers(6)]
    filters, (stride, dilation), pad = groups * (1 if each == 1 else 9), draw.integers(1, 3, 2), draw.integers(3)
    left, right = draw.choice(["i1", "u1"], 2)
    x, w = codes(draw, left, 2, groups * each, 13, 14), codes(draw, right, filters, each, kernel, kernel)
    zx, zw = (codes(draw, kind) * draw.integers(2, dtype=kind) for kind in (left, right))
    window = {"group": groups, "strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad] * 4}
    model = model_of([node("ConvInteger", "x, w, zx, zw", **window)], {"x": x}, {"w": w, "zx": zx, "zw": zw})
    operands = (torch.tensor(values.astype("f8") - zero) for values, zero in ((x, zx), (w, zw)))
    return model, {"x": x}, torch.conv2d(*operands, None, int(stride), int(pad), int(dilation), groups).numpy()


def assert_exact(target, seed):
    for make in (random_matmul, random_convolution):
        model, inputs, expected = make(np.random.default_rng([seed, *target.encode()]))
        for unit, settings in schedules(model, {}, 2, [target], seed):
            assert unit.program.compute == "i8"
            np.testing.assert_array_equal(run_scheduled(unit, settings, inputs)["out"], expected)


@pytest.mark.parametrize("target", TARGETS)
def test_sums_are_exact(target):
    assert_exact(target, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 13))
@pytest.mark.parametrize("target", TARGETS)
def test_many_sums_are_exact(target, seed):
    assert_exact(target, seed)


def test_a_sum_wraps_as_an_i32_does():
    a, b = np.full((2, 70000), 255, "u1"), np.full((70000, 3), -128, "i1")
    got = oc.compile(model_of([node("MatMulInteger", "a, b")], {"a": a}, {"b": b}))(a=a)["out"]
    np.testing.assert_array_equal(got, np.full((2, 3), 70000 * 255 * -128).astype("i4"))


def test_a_float_product_that_an_i32_could_not_hold_stays_in_floats():
    a, weights = np.full((2, 70000), 255, "u1"), {"b": np.full((70000, 3), -128, "i1"), "s": np.float32(0.5)}
    nodes = [node("DequantizeLinear", "a, s", "x"), node("DequantizeLinear", "b, s", "w"), node("MatMul", "x, w")]
    assert_close(oc.compile(model_of(nodes, {"a": a}, weights))(a=a)["out"], np.full((2, 3), 70000 * 255 * -32.0))


@pytest.mark.parametrize("target", TARGETS)
def test_the_label_is_the_instruction_in_the_assembly_and_an_object_asks_for_no_other(target):
    a, b = np.zeros((96, 256), "u1"), codes(np.random.default_rng(0), "i1", 256, 128)
    unit = stages(model_of([node("MatMulInteger", "a, b")], {"a": a}, {"b": b}), cpu_target=target, threads=1)[0][-1]
    (label, instruction), cpu = TARGETS[target], unit.program.target
    ((rows, vectors),) = re.findall(rf"{label} (\d+)x(\d+)", str(summarise(unit)["kernels"]))
    loops = inner_loops("".join(listing(unit.program, cpu, assembly=True)))
    assert max(len(re.findall(instruction, loop)) for loop in loops) >= int(rows) * int(vectors) >= 4
    assert len(cpu.features) - len(cpu.with_extensions(()).features) == (target not in LEVELS)


def rounded_in_groups(x, size):
    groups = x.reshape(len(x), -1, size)
    steps = np.abs(groups).max(-1, keepdims=True) * np.float32(1 / 127)
    return (np.rint(groups * (1 / steps)) * steps.astype("f8")).reshape(x.shape)


@pytest.mark.parametrize(("storage", "size"), [("int8", 16), ("int4", 32)])
@pytest.mark.parametrize("target", TARGETS)
def test_sums_in_groups_are_those_of_the_rounded_operands(target, storage, size):
    draw = np.random.default_rng(0)
    x, w = (
        draw.standard_normal((7, 1120), "f4") * np.logspace(-2, 2, 1120, dtype="f4"),
        draw.standard_normal((21, 1120)),
    )
    model, keys = oc.param("w", w, input=1120) @ oc.input("x", "rows|1120"), {"precision.weights": f"w={storage}"}
    stored = oc.compile(model, set=keys, reference=True).weights["w"]
    # Elsewhere floats are quicker.
    gains = target not in LEVELS or (storage == "int4" and target != "aarch64")
    for compute, rounds in (("native", gains), ("f32", False)):
        operand = rounded_in_groups(x, size) if rounds else x
        *_, (unit, settings) = schedules(model, keys | {"precision.compute": compute}, 1 + len(target) % 2, [target])
        assert unit.program.compute == ("i8" if rounds else "f32")
        assert_close(run_scheduled(unit, settings, {"x": x})["out"], operand.astype("f8") @ stored.T, 3e-6)


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_quads_and_groups_pass_through_text_and_run_on_the_reference_evaluator(storage):
    x, model = (
        np.random.default_rng(0).standard_normal((3, 128), "f4"),
        oc.param("w", output=40) @ oc.input("x", "3|128"),
    )
    units, settings = stages(model, precision_weights=f"w={storage}", precision_compute="native", cpu_target="znver4")
    reread = read_unit(io.BytesIO((text := show_text(units[-1])).encode()), "text")
    assert "quads=True, groups=[" in text
    assert binary.header(reread) == binary.header(units[-1])
    assert_close(
        driver.runnable(reread, settings, reference=True)(x=x)["out"], run_scheduled(reread, settings, {"x": x})["out"]
    )
    with pytest.raises(oc.FormatError, match="only a dot of quads has groups"):
        read_unit(io.BytesIO(text.replace("quads=True, ", "").encode()), "text")
