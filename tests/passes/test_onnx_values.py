"""Values that depend on the width of a type: arithmetic on sizes, and integer operators."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from tests.passes.test_onnx_import import parse
from tests.programs import run_onnxruntime
from tests.support import shell


@pytest.mark.parametrize(
    "steps",
    [
        "f = Cast<to=1>(s)  m = Mul(f, most)  k = Cast<to=7>(m)",
        "f = Cast<to=1>(s)  m = Mul(f, tenth)  c = Ceil(m)  k = Cast<to=7>(c)",
        "f = Cast<to=1>(s)  m = Div(f, tenth)  r = Mod<fmod=1>(m, most)  p = Mul(r, f)  k = Cast<to=7>(p)",
        "b = Cast<to=2>(s)  k = Cast<to=7>(b)",
        "b = Cast<to=3>(s)  m = Mul(b, b)  k = Cast<to=7>(m)",
        "b = Cast<to=2>(s)  m = BitwiseNot(b)  k = Cast<to=7>(m)",
        "m = Mul(s, huge)  k = Div(m, huge)",
    ],
)
def test_arithmetic_on_a_named_size_keeps_its_type(steps):
    model = parse(f"""g (float[n] x) => (float[?] y, int64[1] k)
        <float most = {{0.9}}, float tenth = {{0.1}}, int64 huge = {{{1 << 60}}}, int64[1] zero = {{0}}>
        {{ s = Shape(x)  {steps}  y = Slice(x, zero, k) }}""")
    program = oc.compile(model, dims={"n": [10, 30, 300]})
    for x in (np.arange(n, dtype=np.float32) for n in (10, 30, 300)):
        np.testing.assert_equal(program(x=x), run_onnxruntime(model, {"x": x}))


def test_typed_sizes_survive_the_text_form():
    text = "g (float[n] x) => (int64[1] y) { s = Shape(x)  b = Cast<to=2>(s)  t = Cast<to=9>(b)  y = Cast<to=7>(t) }"
    onnx.save(parse(text), "m.onnx")
    shell("ocannlc frontend m.onnx | ocannlc show | ocannlc shapes --dim n=256 | ocannlc run --random-inputs -o y.npy")
    assert np.load("y.npy") == [0]


@pytest.mark.parametrize(("limit", "step"), [(0.9, 0.3), (1.1, 0.1), (-1.0, -0.1)])
def test_a_range_of_floats_counts_with_a_rounded_quotient(limit, step):
    bounds = {"a": np.array(0.0), "b": np.array(limit), "c": np.array(step)}
    model = parse("g () => (double[?] y) { y = Range(a, b, c) }", **bounds)
    np.testing.assert_allclose(oc.compile(model, reference=True)()["y"], run_onnxruntime(model, {})["y"])
