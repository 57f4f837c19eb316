"""Winograd's convolution multiplies less, and each cell still depends on its own window alone."""

import random
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import cycle
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import yaml

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.ir.verifiers.legality import verify
from ocannlc.passes.common.stages import renamed
from ocannlc.passes.schedule.rewrites.winograd.guards import _Placer
from ocannlc.passes.schedule.rewrites.winograd.matrices import SIZES, matrices
from tests.passes.schedule.test_near_lanes import model_of
from tests.support import assert_close, shell, stages, write
from tests.support.programs import run_onnxruntime
from tests.support.schedules import with_kernels


@pytest.mark.parametrize(("size", "scale_taps"), [(size, scale) for size in SIZES for scale in (False, True)])
def test_the_matrices_correlate_exactly(size, scale_taps):
    choose = random.Random(size)
    for taps in range(2, size):
        signal, kernel = ([Fraction(choose.randint(-99, 99)) for _ in range(count)] for count in (size, taps))
        spread, spread_taps, gather = map(np.array, matrices(size + 1 - taps, taps, scale_taps=scale_taps))
        assert list(gather @ ((spread @ signal) * (spread_taps @ kernel))) == list(np.correlate(signal, kernel))


# The spec, the shapes of the signal and the result, and the taps.
CONVOLUTIONS = {
    "padded 3x3": ("n, y=+p, x=+q, i; p, q, i -> o => n, y, x, o", "2,23,18,43", "2,23,18,52", {"p": 3, "q": 3}),
    "valid 5x5": ("n, y<+p, x<+q, i; p, q, i -> o => n, y, x, o", "3,15,21,50", "3,11,17,48", {"p": 5, "q": 5}),
    "one window of 5": ("n, t=+p, i; p, i -> o => n, t, o", "2,301,130", "2,301,96", {"p": 5}),
    "3x3x3": (
        "z=+p, y=+q, x=+r, i; p, q, r, i -> o => z, y, x, o",
        "8,11,10,32",
        "8,11,10,32",
        {"p": 3, "q": 3, "r": 3},
    ),
}


@cache
def compiled(name, **options):
    """It gives `y`, and for the result's gradient `g` those of `x` and `w`."""
    spec, signal, result, taps = CONVOLUTIONS[name]
    y = oc.einsum(spec, oc.input("x", f"|{signal}"), oc.param("w", output=int(result.split(",")[-1])), dims=taps)
    loss = oc.einsum("...|...->... =>", y * oc.input("g", f"|{result}"))
    return oc.compile({"y": y, "loss": loss}, of="loss", wrt=["x", "w"], set={"threads": 2}, **options)


def normal_operands(program, draw):
    shapes = {"x": program.inputs["x"].shape, "g": program.inputs["g"].shape, "w": program.weights["w"].shape}
    operands = {name: draw.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return operands | {"w": operands["w"] / np.sqrt(operands["w"][0].size, dtype=np.float32)}


def results(program, operands):
    program.weights["w"] = operands["w"]
    found = program(x=operands["x"], g=operands["g"])
    return {name: found[name] for name in ("y", "grad.x", "grad.w")}


def assert_as_direct_sum(name, operands):
    got, expected = results(compiled(name), operands), results(compiled(name, reference=True), operands)
    if not np.isfinite(operands["w"]).all():
        # The direct sum multiplies the kernel by the zeros around `g`, and the reference evaluator does not.
        del expected["grad.x"]
    for output, wanted in expected.items():
        typical = np.median(np.abs(wanted[np.isfinite(wanted)]))
        np.testing.assert_allclose(got[output], wanted, rtol=1e-4, atol=1e-4 * typical, err_msg=output)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients_multiply_less(name):
    program = compiled(name)
    direct = 3 * 2 * np.prod(program.outputs["y"].shape) * np.prod(program.weights["w"].shape[1:])
    assert sum(kernel.flops for kernel in program.unit.program.plans[0].kernels) < 0.6 * direct
    assert_as_direct_sum(name, normal_operands(program, np.random.default_rng(0)))


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("operand", ["x", "w", "g"])
def test_an_outlier_or_a_value_that_is_not_finite_stays_in_its_windows(name, operand):
    draw = np.random.default_rng(1)
    for value in (np.nan, -np.inf, 1e36, 1e6, 1e3):
        operands = normal_operands(compiled(name), draw)
        # With zeros in the other operands, an outlier is missing even from some cells whose windows hold it.
        operands |= {other: np.maximum(operands[other], 0) for other in ("x", "g")}
        operands[operand].flat[draw.integers(operands[operand].size)] = value
        assert_as_direct_sum(name, operands)


@pytest.mark.parametrize("name", ["padded 3x3", "valid 5x5"])
def test_an_overflow_inside_a_transform_does_not_reach_the_result(name):
    operands = normal_operands(compiled(name), np.random.default_rng(2))
    operands["x"][0, 6, 6, 0], operands["g"] = 3e38, operands["g"] / 16
    assert_as_direct_sum(name, operands)


@pytest.mark.parametrize("dim", [0, 1e-4])
@pytest.mark.parametrize("scale", [1, 1e-28])
def test_a_dim_region_keeps_its_digits_beside_a_bright_one(dim, scale):
    operands = normal_operands(compiled("padded 3x3"), np.random.default_rng(3))
    operands["x"] *= scale
    operands["x"][:, :, 7:] *= dim
    got, wanted = (results(compiled("padded 3x3", **x), operands)["y"][:, :, 8:] for x in ({}, {"reference": True}))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * dim * scale)


def test_ordinary_values_are_not_summed_twice():
    """The direct sum rounds differently, so equal bits show that no tile was redone."""
    with mock.patch.object(_Placer, "guard"):
        unguarded = compiled.__wrapped__("valid 5x5")
    draw = np.random.default_rng(4)
    operands = normal_operands(unguarded, draw)
    operands["x"] = np.maximum(operands["x"], 0)
    operands["g"] *= draw.random(operands["g"].shape) < 1 / 8
    np.testing.assert_equal(results(compiled("valid 5x5"), operands), results(unguarded, operands))


def test_a_redone_gradient_reads_its_kernel_as_it_was_before_the_update():
    y = nn.conv2d(oc.tanh(nn.conv2d(oc.input("x", "8|12,12,3"), "first", 32, 1)), "second", 32, 5)
    model, draw = {"loss": oc.einsum("n|y,x,c => |", y * oc.input("g", "8|12,12,32"))}, np.random.default_rng(5)
    x, g = draw.standard_normal((8, 12, 12, 3)), draw.standard_normal((8, 12, 12, 32))
    g[:, :, 5:] = 0
    options = {"of": "loss", "optimizer": "sgd", "set": {"threads": 2, "train.lr": 1}}
    native, reference = (oc.compile(model, reference=each, **options) for each in (False, True))
    assert any(name.endswith("_old") for kernel in native.unit.program.plans[0].kernels for name in kernel.stages)
    for program in (native, reference):
        program(x=x, g=g)
    for name, wanted in reference.weights.items():
        np.testing.assert_allclose(native.weights[name], wanted, rtol=1e-4, atol=1e-4 * np.abs(wanted).mean())


def test_a_stage_is_stored_only_over_one_that_it_fits_and_that_is_no_longer_needed():
    (*_, unit), _ = stages(nn.conv2d(oc.input("x", "1|24,24,64"), "conv", 64), threads=2)
    kernels = unit.program.entries[0].kernels
    *nests, reader = (nest for kernel in kernels for nest in kernel.nests)
    (repair,) = (nest for nest in nests if nest.storage.over)
    late = renamed(reader.stage, {repair.stage.name: repair.storage.over})
    for old, new, problem in (
        (repair, replace(repair, storage=replace(repair.storage, offset=repair.storage.offset + 64)), "and offset"),
        (repair, replace(repair, storage=replace(repair.storage, over=reader.stage.name)), "does not qualify"),
        (reader, replace(reader, stage=late), "has been overwritten"),
        (reader, replace(reader, tiling=replace(reader.tiling, conditional=True)), "ends in a `where`"),
    ):
        edited = [replace(k, nests=tuple(new if nest is old else nest for nest in k.nests)) for k in kernels]
        with pytest.raises(oc.Error, match=problem):
            verify(with_kernels(unit, edited).program)


def test_guards_and_margins_pass_through_text_and_leave_the_keys_of_a_lock_alone():
    write(
        "model.py",
        """
        import ocannlc as oc
        from ocannlc import nn

        def main():
            return nn.depthwise_separable_conv2d(oc.relu(nn.conv2d(oc.input("x", "1|19,22,60"), "a", 60)), "b", 7)
        """,
    )
    x = np.random.default_rng(6).standard_normal((1, 19, 22, 60), np.float32)
    x[0, 5, 6, 7] = np.nan
    np.savez("x.npz", x=x)
    shell(
        """
        ocannlc frontend model.py | ocannlc shapes | ocannlc lower -o affine.ocir
        ocannlc schedule affine.ocir --set cpu.target=x86-64-v3 --lock model.lock > /dev/null
        ocannlc schedule affine.ocir | ocannlc show > scheduled.txt
        grep -q conditional= scheduled.txt
        grep -q margins= scheduled.txt
        ocannlc run affine.ocir --reference --inputs x.npz -o wanted.npz
        ocannlc run scheduled.txt --reference --inputs x.npz --expect wanted.npz
        ocannlc codegen scheduled.txt | ocannlc run --inputs x.npz --expect wanted.npz
        """
    )
    # Lock files of format version 1 have these keys.
    assert [each["content"] for each in yaml.safe_load(Path("model.lock").read_text())["subgraphs"]] == [
        "1fa4ceeec9648647"
    ]


@pytest.mark.parametrize(
    ("shape", "nodes", "weights"),
    [
        (
            [258, 64],
            "h = MatMul(x, u) t = Transpose<perm = [0, 2, 1]>(h) y = Conv(t, w) z = Relu(x)",
            {"u": (64, 128), "w": (128, 128, 3)},
        ),
        (
            [3, 100, 100],
            "h = Conv<strides = [2, 2]>(x, v) y = Conv(h, w) t = Transpose<perm = [0, 2, 3, 1]>(h) z = MatMul(t, u)",
            {"u": (50, 64), "v": (50, 3, 2, 2), "w": (48, 50, 3, 3)},
        ),
    ],
    ids=["merged with the batch", "reordered"],
)
def test_a_redone_tile_reads_a_signal_whose_axes_have_changed_for_a_product(shape, nodes, weights):
    draw = np.random.default_rng(7)
    signature = f"(float[batch, {', '.join(map(str, shape))}] x) => (float[] y, float[] z)"
    model = model_of(signature, nodes)
    for name, sizes in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(draw.standard_normal(sizes, "f4") / 8, name))
    x = draw.standard_normal((2, *shape), np.float32)
    x.ravel()[::2003] = 1000
    program = oc.compile(model, set={"threads": 2})
    assert any(name.endswith("_window") for kernel in program.unit.program.plans[0].kernels for name in kernel.stages)
    assert_close(program(x=x)["y"], run_onnxruntime(model, {"x": x})["y"], 1e-5)


@pytest.mark.parametrize(("taps", "pad"), [(3, 1), (3, 0), (5, 2)])
def test_free_sides_are_cut_into_tiles_and_guarded_at_every_size(taps, pad):
    draw, nodes = np.random.default_rng(8), f"h = Relu(x) y = Conv<pads = {[pad] * 4}>(h, w)"
    model = model_of("(float[batch, 48, rows, columns] x) => (float[] y)", nodes)
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(draw.standard_normal((64, 48, taps, taps), "f4") / 20, "w")
    )
    program, direct = oc.compile(model, set={"threads": 2}), oc.compile(model, reference=True)
    assert any(name.endswith("_window") for kernel in program.unit.program.plans[0].kernels for name in kernel.stages)
    least = taps - 2 * pad
    for rows, columns, outlier in zip((0, 1, 2, 3, 4, 13, 30), (0, 6, 3, 16, 9, 1, 75), cycle((1e6, 1, np.inf, 1e3))):
        x = draw.standard_normal((2, 48, least + rows, least + columns), np.float32)
        # In the last tile, which is mostly short, and anywhere.
        x[0, 5, -1, -1] = x.flat[draw.integers(x.size)] = outlier
        got, wanted = program(x=x)["y"], direct(x=x)["y"]
        # Each pixel is judged by its own channels, so that no outlier excuses a neighbour.
        scale = np.median(np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)), axis=1, keepdims=True) + 1e-3
        np.testing.assert_allclose(got / scale, wanted / scale, rtol=0, atol=2e-4)
