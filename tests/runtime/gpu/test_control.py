"""A GPU unrolls loops and expands sorts, and refuses what only the data can decide."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import ConfigWarning, Request, resolve
from tests.passes.frontend.test_onnx_control import floats
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close, opencl
from tests.support.control import assert_all_give
from tests.support.gpu.dialects import with_reference
from tests.support.programs import run_onnxruntime

LSTM = """g (float[t,2,3] x) => (float[t,2,2,4] y, float[2,2,4] h) {
    y, h = LSTM<hidden_size=4, direction="bidirectional">(x, w, r)
}"""
GROWING = """g (float[3] x) => (float[?] y, float[?,?] sums) <int64 most = {%d}, int64 two = {2}, bool go = {1}> {
    y, sums = Loop(most, go, x) <body = step (int64 i, bool c, float[?] v) => (bool c2, float[?] w, float[1] sum) {
        limit = Constant<value_int=9>()  c2 = Less(i, limit)
        rest = Mod(i, two)  is_odd = Cast<to=9>(rest)  sum = ReduceSum(v)
        w = If(is_odd) <then_branch = t () => (float[?] longer) { longer = Concat<axis=0>(v, sum) },
                        else_branch = e () => (float[?] bent) { bent = Sin(v) }>
    }>
}"""


def lstm():
    return parse(LSTM, 17, w=floats(2, 16, 3), r=floats(2, 16, 4, seed=1))


def on_opencl(model, **options):
    opencl()
    return oc.compile(model, set={"backend": "opencl"}, **options)


def flat(model):
    """The stages that a GPU is given, on the reference evaluator."""
    settings = resolve(Request({"backend": "opencl"}))
    shaped = driver.shapes(driver.frontend(model, settings, {}, None), settings, {})
    return driver.runnable(driver._for_backend(driver.lower(shaped, settings), settings), settings)


def test_a_recurrent_layer_compiles_for_each_length():
    with pytest.warns(ConfigWarning, match="each new value of t"):
        program = on_opencl(model := lstm())
    for steps in (1, 3):
        assert_all_give([program], given := {"x": floats(steps, 2, 3)}, run_onnxruntime(model, given))


def test_sizes_and_conditions_may_follow_from_the_trip():
    for most, build in [(1, flat), (3, on_opencl), (1 << 40, flat)]:
        program = build(model := parse(GROWING % most, 17))
        assert_all_give([program], given := {"x": floats(3)}, run_onnxruntime(model, given))
    assert flat(parse(GROWING % 0, 17))(x=floats(3))["sums"].size == 0


@pytest.mark.parametrize(
    ("length", "count", "largest", "build"),
    [(1, 1, 1, flat), (37, 5, 1, on_opencl), (300, 300, 0, flat), (1500, 1500, 1, flat), (2048, 7, 0, flat),
     pytest.param(1100, 9, 1, on_opencl, marks=pytest.mark.slow)],
)  # fmt: skip
def test_a_sort_keeps_ties_in_order_and_takes_nan_for_the_largest(length, count, largest, build):
    text = f"""g (float[2,{length}] x) => (int64[2,{count}] at) <int64[1] k = {{{count}}}> {{
        values, at = TopK<largest={largest}>(x, k)
    }}"""
    x = np.round(floats(2, length) * 3)
    x[0, 1::7], x[1, 2::9] = np.nan, -np.inf
    keys = np.where(np.isnan(x), np.inf, x)
    expected = np.argsort(-keys if largest else keys, kind="stable")[:, :count]
    np.testing.assert_array_equal(build(parse(text, 17))(x=x)["at"], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[4] x) => (int64[1,?] y) { y = NonZero(x) }", "NonZero node y: on a GPU, a size cannot depend"),
        (
            """g (float[4] x, bool c) => (float[4] y) { y = If(c) <
            then_branch = t () => (float[4] a) { a = Sin(x) }, else_branch = e () => (float[4] b) { b = Cos(x) }> }""",
            "If node y: on a GPU, a branch's condition cannot depend on the data",
        ),
        (LSTM.replace("[t,", "[1025,"), "LSTM node y: on a GPU, a loop is unrolled, so it can make at most 1024 trips"),
    ],
)
def test_what_cannot_be_unrolled_is_refused_by_name(text, message):
    weights = {"w": floats(2, 16, 3), "r": floats(2, 16, 4)} if "LSTM" in text else {}
    with pytest.raises(oc.UnsupportedError, match=message):
        flat(parse(text, 17, **weights))


@pytest.mark.slow
def test_a_recurrent_layer_has_the_gradients_that_it_has_on_a_cpu():
    outputs, given = oc.from_onnx(lstm()), {"x": floats(3, 2, 3)}
    model, options = {"loss": nn.mean(outputs["y"] ** 2) + nn.mean(outputs["h"])}, {"dims": {"t": 3}, "wrt": ["*"]}
    assert_all_give([on_opencl(model, **options)], given, oc.compile(model, reference=True, **options)(**given))


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_integer_weights_give_what_they_give_on_the_reference(storage):
    model = nn.linear(oc.tanh(nn.linear(oc.input("x", "3|256"), "first", 256)), "second", 256)
    program, reference = with_reference("cuda", {"y": model}, {"precision.storage": storage})
    assert program.unit.program.weight_bytes < 2 * 256 * 256 * 2
    x = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    assert_close(program(x=x)["y"], reference(x=x)["y"], 1e-5)
