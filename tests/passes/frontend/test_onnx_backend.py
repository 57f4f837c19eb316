"""The standard back-end API: what it binds, and when it compiles again."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import api, onnx_backend
from ocannlc.passes.frontend.selection import inputs_behind_sizes
from tests.passes.frontend.test_onnx_import import parse

RESHAPE = "g (float[n] x, float[n] b, int64[2] shape) => (float[?,?] y) { s = Add(x, b)  y = Reshape(s, shape) }"


@pytest.fixture
def compiled(monkeypatch):
    graphs, compile_ = [], api.compile
    monkeypatch.setattr(api, "compile", lambda graph: graphs.append(graph) or compile_(graph, reference=True))
    return graphs


def test_a_second_shape_compiles_one_program_for_all(compiled):
    prepared = onnx_backend.prepare(parse(RESHAPE))
    for n, shape, bias, count in [
        (6, [2, 3], 1, 1),
        (6, [2, 3], 2, 1),
        (6, [3, 2], 1, 2),
        (4, [2, 2], 1, 2),
        (6, [2, 3], 5, 2),
    ]:
        outputs = prepared.run([np.arange(n), np.full(n, bias), shape])
        np.testing.assert_array_equal(outputs["y"], np.arange(n).reshape(shape) + bias)
        assert outputs[0] is outputs["y"]
        assert len(compiled) == count
    assert list(map(inputs_behind_sizes, compiled)) == [[], ["shape"]]


def test_each_axis_compiles_once(compiled):
    prepared = onnx_backend.prepare(parse("g (float[2] x, int64[1] axes) => (float[?,?] y) { y = Unsqueeze(x, axes) }"))
    assert [prepared.run([[1, 2], [axis]]).y.shape for axis in (0, 1, 0)] == [(1, 2), (2, 1), (1, 2)]
    assert len(compiled) == 2


def test_a_shape_that_must_broadcast_is_a_constant():
    text = "g (float[n] x, int64[2] shape, float[2,2] z) => (float[2,2] y) { r = Reshape(x, shape)  y = Add(r, z) }"
    prepared = onnx_backend.prepare(parse(text), reference=True)
    for shape in ([2, 2], [1, 2], [2, 1]):
        x = np.arange(np.prod(shape))
        np.testing.assert_array_equal(prepared.run([x, shape, np.eye(2)]).y, x.reshape(shape) + np.eye(2))


def test_an_input_overrides_its_initializer_for_one_run():
    prepared = onnx_backend.prepare(parse(RESHAPE, b=np.ones(2, np.float32), shape=np.array([1, 2])))
    assert prepared.run(np.zeros(2)).y.tolist() == [[1, 1]]
    assert prepared.run({"x": [0, 0], "b": [3, 4], "shape": [2, 1]}).y.tolist() == [[3], [4]]
    assert prepared.run({"x": [0, 0]}).y.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([[1, 2], [1], [1, 2]], r"the input b has the shape \[1\], and must have \[2\]"),
        ([[1], [1], [1, 1, 1]], r"the input shape has the shape \[3\]"),
        ([[[1]], [1], [1, 1]], r"the input x has the shape \[1, 1\]"),
        ([[1]], "the input b, shape is missing"),
        ([[1]] * 4, "has 3 inputs, and was given 4"),
        ({"shap": [1]}, "did you mean 'shape'"),
    ],
)
def test_inputs_that_do_not_fit_are_named(inputs, message):
    with pytest.raises(oc.InputError, match=message):
        onnx_backend.run_model(parse(RESHAPE), inputs)


def test_large_data_may_decide_a_shape_and_not_an_axis():
    text = "g (int64[100] x) => (float[?] y) {{ most = ReduceMax(x)  y = {} }}"
    assert onnx_backend.run_model(parse(text.format("ConstantOfShape(most)")), [np.arange(100)]).y.shape == (99,)
    with pytest.raises(oc.UnsupportedError, match="known only at run time"):
        onnx_backend.run_model(parse(text.format("Unsqueeze(x, most)")), [np.zeros(100)])


def test_a_node_runs_in_its_opset():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert (onnx_backend.run_node(node, [x])[0] == 1 / 4).all()
    assert (onnx_backend.run_node(node, [x], opset_version=11)[0] == 1 / 8).all()


def test_what_it_cannot_serve():
    assert onnx_backend.is_compatible(parse(RESHAPE))
    assert not onnx_backend.is_compatible(parse(RESHAPE), "CUDA")
    assert not onnx_backend.is_compatible(parse("g (float[3] x) => (string[3] y) { y = Cast<to=8>(x) }"))
    with pytest.raises(oc.InputError, match="did you mean 'profile'"):
        onnx_backend.prepare(parse(RESHAPE), profil="fast")
