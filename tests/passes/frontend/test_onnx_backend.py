"""The standard back-end API: what it binds, and when it compiles again."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import api, onnx_backend
from tests.passes.frontend.test_onnx_import import parse

RESHAPE = "g (float[n] x, float[n] b, int64[2] shape) => (float[?,?] y) { s = Add(x, b)  y = Reshape(s, shape) }"


def test_it_compiles_again_only_for_new_shapes(monkeypatch):
    compiled, compile_ = [], api.compile
    monkeypatch.setattr(api, "compile", lambda graph: compiled.append(graph) or compile_(graph))
    prepared = onnx_backend.prepare(parse(RESHAPE))
    for n, shape, bias, count in [
        (6, [2, 3], 1, 1),
        (6, [2, 3], 2, 1),
        (6, [3, 2], 1, 2),
        (4, [2, 2], 1, 3),
        (6, [2, 3], 5, 3),
    ]:
        outputs = prepared.run([np.arange(n), np.full(n, bias), shape])
        np.testing.assert_array_equal(outputs["y"], np.arange(n).reshape(shape) + bias)
        assert outputs[0] is outputs["y"]
        assert len(compiled) == count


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


def test_a_shape_that_large_data_decides_is_refused():
    model = parse("g (int64[100] x) => (float[?] y) { most = ReduceMax(x)  y = ConstantOfShape(most) }")
    with pytest.raises(oc.UnsupportedError, match="known only at run time"):
        onnx_backend.run_model(model, [np.arange(100)])


def test_a_node_runs_in_its_opset():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert (onnx_backend.run_node(node, [x])[0] == 1 / 4).all()
    assert (onnx_backend.run_node(node, [x], opset_version=11)[0] == 1 / 8).all()


def test_what_it_cannot_serve():
    assert onnx_backend.is_compatible(parse(RESHAPE))
    assert not onnx_backend.is_compatible(parse(RESHAPE), "CUDA")
    assert not onnx_backend.is_compatible(parse("g (float[3] x) => (int64[1,?] y) { y = NonZero(x) }"))
    with pytest.raises(oc.InputError, match="did you mean 'profile'"):
        onnx_backend.prepare(parse(RESHAPE), profil="fast")
