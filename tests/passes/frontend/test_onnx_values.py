"""Values that depend on the width of a type: arithmetic on sizes, and integer operators."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from tests.passes.frontend.test_onnx_import import parse
from tests.support import both_ways, shell
from tests.support.programs import run_onnxruntime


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


def check(text, wanted, **inputs):
    for got in both_ways(parse(text), inputs):
        assert got["y"].tolist() == wanted


@pytest.mark.parametrize("exponent", ["value_int=0", "value_int=2", "value_float=2.0", "value_ints=[1]"])
def test_a_constant_power_of_integers_is_exact(exponent):
    x, whole = [94906267, -3037000499, 0], int(float(exponent.partition("=")[2].strip("[]")))
    check(f"g (int64[3] x) => (int64[3] y) {{ e = Constant<{exponent}>()  y = Pow(x, e) }}", [b**whole for b in x], x=x)


def test_a_varying_power_of_integers_is_exact():
    x, e = [3, -2, 94906267, 0, 0, -1, -1, 2], [39, 63, 2, 0, 64, (1 << 60) + 1, -3, -1]
    wanted = [int(base**exponent) for base, exponent in zip(x, e, strict=True)]
    check("g (int64[8] x, int64[8] e) => (int64[8] y) { y = Pow(x, e) }", wanted, x=x, e=e)
    check("g (int64[2] x, float[2] e) => (int64[2] y) { y = Pow(x, e) }", [3**39, 3], x=[3, 10], e=[39, 0.5])


@pytest.mark.parametrize("kind", ["int8", "int32", "int64", "uint32", "uint64"])
def test_a_mean_of_integers_is_exact(kind):
    limits = np.iinfo(kind)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (20, 131), kind)
    x[0], x[1] = limits.max, limits.min
    wanted = [abs(total) // 131 * (1 if total > 0 else -1) for total in map(sum, x.tolist())]
    check(
        f"g ({kind}[20,131] x) => ({kind}[20] y) <int64[1] a = {{1}}> {{ y = ReduceMean<keepdims=0>(x, a) }}",
        wanted,
        x=x,
    )


def test_norms_and_logarithms_of_integers_do_not_overflow_midway():
    check("g (int32[2] x) => (int32[1] y) { y = ReduceL2(x) }", [500000], x=[300000, 400000])
    check("g (int32[2] x) => (int32[1] y) { y = ReduceLogSum(x) }", [22], x=[2 * 10**9] * 2)


def test_gemm_scales_integers_only_by_whole_numbers():
    text = "g (int32[1,1] x) => (int32[1,1] y) {{ y = Gemm<{}>(x, x, x) }}"
    check(text.format("alpha=2.0, beta=-1.0"), [[15]], x=[[3]])
    for attribute in ("alpha=0.5", "beta=0.5"):
        with pytest.raises(oc.UnsupportedError, match=r"0\.5, which is not a value of i32"):
            oc.compile(parse(text.format(attribute)))


@pytest.mark.parametrize(("kind", "code"), [("float16", 10), ("bfloat16", 16)])
def test_a_16_bit_result_equals_its_copy_through_f32(kind, code):
    body = (
        f"m = Mul(x, x)  wide = Cast<to=1>(m)  top = ReduceMax(wide)  back = Cast<to={code}>(top)  y = Equal(m, back)"
    )
    check(f"g ({kind}[3] x) => (bool[3] y) {{ {body} }}", [False, True, False], x=[1.1, 3.3, 2.7])


def test_an_overflow_of_f16_is_infinite():
    check("g (float16[2] x) => (bool[2] y) { m = Mul(x, x)  y = IsInf(m) }", [False, True], x=[255, 256])
