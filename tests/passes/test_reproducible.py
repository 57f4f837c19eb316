"""With `numerics.reorder: false`, the bits depend on neither the schedule, the threads, the target nor the batch."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import CASTS, FUNCTIONS
from ocannlc.lang.tensor import pointwise
from tests.support import shell, write
from tests.support.machines import run_scheduled
from tests.support.schedules import schedules

WITH_FMA = ("x86-64-v3", "x86-64-v4", "aarch64")
KINDS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def uneven(seed, shape, kind="f32"):
    """Of such different sizes that nearly any change of order changes a sum."""
    draw = np.random.default_rng(seed)
    return (draw.standard_normal(shape) * 2.0 ** draw.integers(-6, 7, shape)).astype(KINDS[kind])


def tensors(arrays):
    return [oc.input(name, ",".join(map(str, array.shape)), array.dtype.name) for name, array in arrays.items()]


def assert_same_bits(got, expected):
    for name, values in expected.items():
        assert got[name].dtype == values.dtype
        unsigned = f"u{values.itemsize}"
        np.testing.assert_array_equal(got[name].view(unsigned), values.view(unsigned), err_msg=name)


def every_run(model, inputs, count, keys=None, calls=1, seed=0):
    for unit, settings in schedules(model, {"numerics.reorder": False, **(keys or {})}, count, WITH_FMA, seed):
        yield run_scheduled(unit, settings, inputs, calls)


def in_turn(terms):
    """Along the last axis. A product is exact in f64, so each step there stands for a fused multiply-add."""
    total = np.zeros(terms.shape[:-1], "f4")
    for term in np.moveaxis(terms, -1, 0):
        total = (total + term.astype("f8")).astype("f4")
    return total


def in_lanes(terms):
    padded = np.pad(terms.astype("f8"), [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % 16)])
    lanes = in_turn(padded.reshape(*terms.shape[:-1], -1, 16).swapaxes(-1, -2))
    while half := lanes.shape[-1] // 2:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]


@pytest.mark.parametrize("kind", KINDS)
def test_every_schedule_sums_in_the_canonical_order_and_in_f32(kind):
    inputs = {"x": uneven(0, (5, 2100), kind), "w": uneven(1, (2100, 19), kind), "v": uneven(2, (2, 9000), kind)}
    x, w, v = tensors(inputs)
    model = {
        "product": oc.einsum("ik;kj=>ij", x, w),
        "squares": oc.einsum("ik;ik=>i", x, x),
        "columns": oc.einsum("kj=>j", w * 1.0),
        "rows": oc.einsum("ik=>i", v * 1.0),
    }
    x, w, v = (array.astype("f8") for array in inputs.values())
    expected = {
        "product": in_turn(in_turn((x[:, None] * w.T).reshape(5, 19, 3, 700))),
        "squares": in_lanes(x * x),
        "columns": in_turn(in_turn(w.T.reshape(19, 3, 700))),
        "rows": in_turn(in_lanes(v.reshape(2, 3, 3000))),
    }
    assert np.mean(expected["product"] != in_turn(x[:, None] * w.T)) > 0.5
    for got in every_run(model, inputs, 6, seed=kind):
        assert_same_bits(got, expected)


@np.errstate(all="ignore")
def test_functions_and_casts_give_the_same_bits_even_for_nans_and_signed_zeros():
    nans = np.uint32([0x7FC00001, 0xFFC12345, 0x7F800001]).view("f4")
    edges = [*np.float32([0.0, -0.0, 1, -1, 2.5, -3.5, 1e-40, 88.5, -100, 3e9, 1e38, np.inf, -np.inf]), *nans]
    a, b = np.concatenate([np.array(list(itertools.product(edges, repeat=2))).T, uneven(0, (2, 1024))], axis=1)
    inputs = {"a": a, "b": b, "zeros": np.where(uneven(1, (16, 48)) < 0, np.float32(-0.0), np.float32(0))}
    x, y, zeros = tensors(inputs)
    skipped = (*CASTS, "where", "second", "detach", "unless_evaluating", "unless_training", "eq", "ne", "lt", "le")
    model = {
        name: pointwise(name, *(x, y)[:arity])
        for name, (arity, allowed) in FUNCTIONS.items()
        if DType.F32 in allowed and name not in skipped
    }
    model |= {kind: oc.cast(x, kind) for kind in ("f16", "bf16", "f64", "i32", "u8", "u64")}
    model |= {spec: oc.einmax(spec, zeros) for spec in ("ij=>i", "ij=>j")}
    first, *others = every_run(model, inputs, 3)
    assert set(first["sub"][np.isnan(first["sub"])].view("u4")) == {0x7FC00000}
    for other in others:
        assert_same_bits(other, first)


def test_training_steps_leave_the_same_weights():
    tokens, wanted = (oc.input(name, "3,7|", "i64") for name in ("tokens", "wanted"))
    hidden = nn.embedding(tokens, oc.param("table", input=20, output=11))
    loss = nn.cross_entropy(nn.linear(oc.tanh(nn.layer_norm(hidden, "norm")), "head", 11), wanted)
    inputs = dict(zip(("tokens", "wanted"), np.random.default_rng(0).integers(0, 11, (2, 3, 7)), strict=True))
    keys = {"train.optimizer": "sgd", "train.lr": 0.1, "train.clip_norm": 0.5}
    first, *others = every_run({"loss": loss}, inputs, 3, keys, calls=3)
    assert first["loss"] < oc.compile({"loss": loss}, reference=True)(**inputs)["loss"]
    for other in others:
        assert_same_bits(other, first)


def by_rows(batch, kind):
    """Sums that a batch of one makes look like others, and a product whose cheapest order depends on the batch."""
    x, turned = oc.input("x", f"{batch},40", kind), oc.input("turned", f"40,{batch}", kind)
    one, square, tall = (oc.constant(uneven(2, shape)) for shape in [(1, 40), (40, 40), (40, 20)])
    return {
        "one output": oc.einsum("bk;jk=>bj", x, one),
        "row by row": oc.einsum("bk;bk=>b", x, x + 1),
        "batch last": oc.einsum("kb=>b", turned * 1.0),
        "chain": oc.einsum("bi;ij;jk=>bk", x, square, tall),
        "three alike": oc.einsum("bk;bk;bk=>b", x, x, x),
    }


def onnx_by_rows(batch, kind):
    nodes = [
        helper.make_node("Gemm", ["x", "one"], ["gemm"], transB=1),
        helper.make_node("Einsum", ["x", "x"], ["einsum"], equation="bk,bk->b"),
        helper.make_node("MatMul", ["x", "vector"], ["matmul"]),
        helper.make_node("Softmax", ["turned"], ["columns"], axis=0),
        helper.make_node("Transpose", ["columns"], ["softmax"]),
        helper.make_node("LayerNormalization", ["x", "vector"], ["norm"]),
    ]
    code = {"f32": TensorProto.FLOAT, "f16": TensorProto.FLOAT16}[kind]
    inputs = [helper.make_tensor_value_info(n, code, s) for n, s in (("x", [batch, 40]), ("turned", [40, batch]))]
    weights = [helper.make_tensor(n, code, s, uneven(3, 40, kind)) for n, s in (("one", [1, 40]), ("vector", [40]))]
    names = ("gemm", "einsum", "matmul", "softmax", "norm")
    graph = helper.make_graph(
        nodes, "rows", inputs, [helper.make_tensor_value_info(n, code, None) for n in names], weights
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


@pytest.mark.parametrize(("model", "kind"), [(by_rows, "f32"), (by_rows, "bf16"), (onnx_by_rows, "f32")])
def test_a_row_has_the_same_bits_in_any_batch(model, kind):
    x = uneven(0, (70, 40), kind)
    whole = oc.compile(model(70, kind), profile="reproducible")(x=x, turned=x.T)
    for batch in (1, 3):
        program = oc.compile(model(batch, kind), profile="reproducible")
        for rows in (slice(start, start + batch) for start in range(0, 30, batch)):
            assert_same_bits(program(x=x[rows], turned=x[rows].T), {name: got[rows] for name, got in whole.items()})


def test_a_schedule_that_would_reorder_a_sum_is_refused():
    shell("ocannlc frontend --einsum 'ik=>i' --operand 64,256 | ocannlc shapes | ocannlc lower -o sums.ocir")
    text = shell("ocannlc schedule sums.ocir --profile reproducible | ocannlc show").stdout
    assert 'across=["k0"]' in text
    write("edited.txt", text.replace('across=["k0"]', "across=[]"))
    assert "numerics.reorder is false, and its terms are dealt to 16" in shell("ocannlc codegen edited.txt", 2).stderr
