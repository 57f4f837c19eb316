"""What lies in Constant nodes, subgraphs and functions: weights, and things to refuse."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import onnx_backend
from tests.passes.frontend.test_onnx_import import parse

LAYER = """g (float[1,2,1] x) => (float loss) {
    w = Constant<value=float[1,2,1] {2,3}>()  b = Constant<value=float[1] {1}>()
    half = Constant<value=float[1] {0.5}>()
    mean = Constant<value=float[2] {0,0}>()  variance = Constant<value=float[2] {1,1}>()
    gain = Constant<value=float[2] {1,1}>()  shift = Constant<value=float[2] {0,0}>()
    scales = Constant<value=float[3] {1,1,2}>()
    n = BatchNormalization<epsilon=0.0>(x, gain, shift, mean, variance)  c = Conv(n, w, b)
    r = Resize(c, "", scales)  h = Mul(r, half)  loss = ReduceSum<keepdims=0>(h) }"""
X = np.float32([[[1], [10]]])


def test_constant_nodes_are_parameters_unless_they_are_scalars():
    program = oc.compile(parse(LAYER))
    assert {"w", "b", "gain", "shift", "mean", "variance"} <= set(program.weights)
    assert "half" not in program.weights
    assert program(x=X)["loss"] == 33
    program.weights["w"] = np.float32([[[1], [1]]])
    assert program(x=X)["loss"] == 12
    got = oc.compile(parse(LAYER), of="loss", reference=True)(x=X)
    assert set(got) == {"loss", "grad.w", "grad.b", "grad.gain", "grad.shift"}
    assert got["grad.w"].tolist() == X.tolist()


def test_the_constant_nodes_of_pytorch_are_no_parameters():
    model = parse(LAYER)
    model.producer_name = "pytorch"
    assert not oc.compile(model, reference=True).weights


def test_subgraphs_have_parameters_whose_names_do_not_depend_on_the_branch():
    model = parse("""g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) <float[2] w = {1,2}> { a = Mul(x, w) },
        else_branch = e () => (float[2] b) { w = Constant<value=float[2] {3,4}>()  b = Mul(x, w) }> }""")
    for condition, name, wanted in ((True, "w", [1, 2]), (False, "w.2", [3, 4])):
        program = oc.compile(model, fix={"c": condition}, reference=True)
        assert list(program.weights) == [name]
        assert program(x=[1, 1])["y"].tolist() == wanted


def test_the_steps_of_a_loop_share_its_weight():
    model = parse("""g (float[2] x) => (float loss) <int64 n = {3}> {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) <float[2] w = {1,2}> {
            d = Identity(c)  t = Mul(s, w) }>
        loss = ReduceSum<keepdims=0>(y) }""")
    assert oc.compile(model, of="loss", reference=True)(x=[1, 1])["grad.w"].tolist() == [3, 12]


BLOCKED = """g (float[2,2] x, bool c) => (float[2,2] y) <bool always = {1}> {
    a = my.First(x)
    b = If(c) <then_branch = t () => (float[2,2] p) { p = my.Then(x) },
               else_branch = e () => (float[2,2] q) { r = Cast<to=8>(a)  q = my.Else(r) }>
    d = If(always) <then_branch = t () => (float[2,2] s) { s = my.Taken(b) },
                    else_branch = e () => (float[2,2] u) { u = my.Never(b) }>
    f = com.microsoft.Attention<num_heads=1, do_rotary=1, colour=2>(d, d)
    y = local.F(f) }
<domain: "local", opset_import: ["" : 20]> F (x) => (y) { a = my.Inner(x)  y = my.Inner(a) }"""


def test_a_refusal_looks_behind_refused_nodes_and_into_subgraphs_and_functions():
    with pytest.raises(oc.UnsupportedError) as raised:
        oc.compile(parse(BLOCKED))
    assert set(str(raised.value).split("; ")) >= {
        "the model uses operators that are not supported: my.Else, my.First, my.Inner (2 nodes), my.Taken, my.Then",
        "the Cast node r in the If node b: the element type STRING is not supported",
        "the Attention node f: do_rotary=1 is not supported",
        "the Attention node f: its attribute colour is not supported",
    }
    with pytest.raises(oc.UnsupportedError, match=r"my.First, my.Inner \(2 nodes\);"):
        onnx_backend.prepare(parse(BLOCKED))
