"""`precision.storage=int8` and `int4`. The same model in f32, given the decoded weights, is the reference."""

import json
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.ir.words import Grouping
from ocannlc.formats.tensors.grouping import decoded, encoded
from tests.support import FIXTURES, assert_close, inputs_for, opencl, shell
from tests.support.quantized import model_of, node, relative_error

STORAGES = ["int8", "int4"]


def perceptron():
    return nn.mlp(oc.input("x", "rows|192"), "mlp", [160, 128, 96])


def types_of(program):
    return {w.name: f"int{w.grouping.bits}" if w.grouping else str(w.dtype) for w in program.declared_weights if w.name}


def assert_as_with_decoded_weights(model, program, inputs):
    plain = oc.compile(model, reference=True)
    plain.weights.assign({name: values for name, values in program.weights.items() if name in plain.weights})
    got = program(**inputs)
    for name, expected in plain(**inputs).items():
        assert_close(got[name], expected)


@pytest.mark.parametrize(("part", "most"), [("byte", 0.0052), ("nibble", 0.086)])
def test_codes_are_closer_than_plain_rounding_and_stay_when_encoded_again(part, most):
    draw, grouping = np.random.default_rng(0), Grouping(part, 0, 32)
    values = draw.standard_normal((96, 700), "f4") * np.logspace(-30, 30, 700, dtype="f4")
    values[:32, 0] = 0
    once = decoded(*encoded(values, grouping), grouping)
    assert relative_error(once / np.logspace(-30, 30, 700), values / np.logspace(-30, 30, 700)) < most
    np.testing.assert_array_equal(decoded(*encoded(once, grouping), grouping), once)
    assert not once[:32, 0].any()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_weights_are_decoded_where_they_are_read(storage, backend):
    backend == "cpu" or opencl()
    program = oc.compile(perceptron(), dims={"rows": 5}, set={"precision.storage": storage, "backend": backend})
    assert list(types_of(program).values()) == [storage, "f32", storage, "f32", "int8", "f32"]
    assert_as_with_decoded_weights(perceptron(), program, inputs_for(program))
    assert program.unit.program.weight_bytes < {"int8": 0.3, "int4": 0.19}[storage] * 4 * (
        192 * 160 + 160 * 128 + 128 * 96
    )
    assert program.unit.program.plans[0].constant_bytes < 200


@pytest.mark.parametrize("compute", ["f32", "native"])
def test_a_convolution_a_transposed_weight_and_a_table(compute):
    draw = np.random.default_rng(0)
    shapes = {"table": (200, 48), "k": (80, 48, 3, 3), "w": (64, 80), "odd": (64, 70), "last": (70, 64)}
    nodes = [
        node("Gather", "table, ids", "a"),
        node("Transpose", "a", "b", perm=[0, 3, 1, 2]),
        node("Conv", "b, k", "c", pads=[1] * 4),
        node("ReduceMax", "c, axes", "d", keepdims=0),
        node("Gemm", "d, w", "e", transB=1),
        node("MatMul", "e, odd", "f"),
        node("MatMul", "f, last"),
    ]
    inputs, weights = (
        {"ids": draw.integers(200, size=(2, 6, 7))},
        {k: draw.random(s, "f4") - 0.5 for k, s in shapes.items()},
    )
    model = model_of(nodes, inputs, weights | {"axes": np.array([2, 3])})
    program = oc.compile(model, set={"precision.storage": "int4", "precision.compute": compute})
    assert types_of(program) == {"table": "int8", "k": "int4", "w": "int8", "odd": "int8", "last": "f32"}
    plain = oc.compile(model)
    plain.weights.assign(program.weights)
    assert relative_error(program(**inputs)["out"], plain(**inputs)["out"]) < (0.02 if compute == "native" else 1e-5)


def test_a_weight_is_quantized_again_when_it_is_assigned():
    program = oc.compile(perceptron(), set={"precision.storage": "int4"})
    values = np.random.default_rng(0).standard_normal((160, 192))
    program.weights["mlp.0.weight"] = values
    assert 0.05 < relative_error(program.weights["mlp.0.weight"], values) < 0.1
    program.save("model.ocir")
    assert_as_with_decoded_weights(perceptron(), oc.load("model.ocir"), inputs_for(program))
    with pytest.raises(oc.InputError, match=r"mlp\.0\.weight is not finite.*precision\.weights=mlp\.0\.weight=f32"):
        program.weights["mlp.0.weight"] = values * np.inf


def test_single_weights_can_be_chosen_beside_another_storage():
    keys = {"precision.storage": "bf16", "precision.weights": "*.[12].weight=int4", "precision.compute": "native"}
    program = oc.compile(perceptron(), set=keys)
    assert list(types_of(program).values())[::2] == ["bf16", "int4", "int4"]
    assert "i8" in program.unit.program.compute
    assert max(plan.constant_bytes for plan in program.unit.program.plans) <= 2 * 160 * 192
    with pytest.raises(oc.ConfigError, match=r"w has the shape \[4, 70\], and int8 needs"):
        oc.compile(oc.param("w", output=4) @ oc.input("x", "70"), set={"precision.weights": "w=int8"})


def test_a_nan_stays_in_its_row_when_operands_are_quantized():
    program = oc.compile(perceptron(), set={"precision.storage": "int8", "precision.compute": "native"})
    x = np.zeros((4, 192), "f4")
    x[0, 5], x[1, 100], x[2] = np.nan, np.inf, 1e-42
    assert np.isnan(program(x=x)["out"]).all(1).tolist() == [True, True, False, False]


def test_an_adapter_trains_through_frozen_integer_weights():
    x, frozen = oc.input("x", "8|64"), oc.param("frozen", output=80, trainable=False)
    error = oc.param("head", output=64, trainable=False) @ oc.tanh(frozen @ (oc.param("adapter", output=64) @ x)) - x
    model, training = {"loss": nn.mean(error * error)}, {"train.optimizer": "sgd", "train.lr": 0.5}
    step, plain = oc.compile(model, set=training | {"precision.storage": "int4"}), oc.compile(model, set=training)
    assert types_of(step).items() >= {"frozen": "int4", "adapter": "f32"}.items()
    plain.weights.assign(step.weights)
    for program in (step, plain, step, plain):
        program(**inputs_for(step))
    assert_close(step.weights["adapter"], plain.weights["adapter"])


def test_every_stage_passes_through_text():
    model, keys = f"{FIXTURES}/llama/model.py", "--set precision.storage=int4"
    shell(
        f"ocannlc frontend {model} | ocannlc shapes --dim length=3 | ocannlc lower {keys} | ocannlc show > affine.txt"
    )
    assert "nibble(" in Path("affine.txt").read_text()
    shell("ocannlc schedule affine.txt --set precision.compute=native | ocannlc codegen -o model.ocir")
    summary = json.loads(shell("ocannlc show model.ocir --json").stdout)
    assert summary["compute"] == "i8"
    weight = summary["parameters"]["model.layers.0.mlp.up_proj.weight"]
    assert (weight["dtype"], weight["shape"]) == ("int4", [128, 96])


def test_gathered_masks_and_angles_stay_exact():
    draw, ids = np.random.default_rng(0), oc.input("ids", "5|", "i64")
    masks = np.where(draw.random((128, 64)) < 0.3, -np.inf, draw.standard_normal((128, 64)))
    tables = {"masks": masks, "angles": 500 * draw.random((128, 64)), "plain": draw.random((128, 64))}
    rows = {
        name: oc.gather(
            "|vc; s| => s|c", oc.param(name, table.astype("f4"), input=(), output=(128, 64)), ids, along="v"
        )
        for name, table in tables.items()
    }
    model = {"shares": oc.nn.softmax(rows["masks"]), "cos": oc.cos(rows["angles"]), "plain": rows["plain"]}
    program = oc.compile(model, set={"precision.storage": "int8"})
    assert [weight.name for weight in program.declared_weights if weight.grouping] == ["plain"]


def test_a_weight_that_is_trained_cannot_be_named_for_integers():
    loss = oc.nn.mean(oc.param("w", output=64) @ oc.input("x", "96"))
    with pytest.raises(oc.ConfigError, match="w is trained or is state, so it cannot be int4"):
        oc.compile(loss, optimizer="sgd", set={"precision.weights": "w=int4"})


def test_a_tiny_operand_is_rounded_as_well_as_any():
    keys = {"precision.weights": "w=int4", "precision.compute": "native"}
    program = oc.compile(oc.param("w", oc.normal(std=1e6), output=64) @ oc.input("x", "96"), set=keys)
    x = np.random.default_rng(0).standard_normal(96).astype("f4") * np.float32(1e-37)
    expected = program.weights["w"].astype("f8") @ x
    assert np.linalg.norm(program(x=x)["out"] - expected) < 0.1 * np.linalg.norm(expected)
