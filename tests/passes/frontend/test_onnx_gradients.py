"""Gradients of ONNX operators, where a plain composition would differ from PyTorch."""

import numpy as np
import pytest

import ocannlc as oc
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close


@pytest.mark.parametrize(
    ("node", "p"), [("ReduceL2<axes=[2]>", 2), ("GlobalLpPool", 2), ("LpPool<kernel_shape=[3], p=3>", 3)]
)
def test_a_norm_of_zeros_has_a_gradient_of_zero(node, p):
    row = np.float32([3, -4, 0])
    model = parse(f"g (float[1,2,3] x) => (float[1,2,1] y) {{ y = {node}(x) }}", 13)
    got = oc.compile(model, wrt=["x"])(x=[[row * 0, row]])["grad.x"]
    assert_close(got, np.float32([[row * 0, np.sign(row) * (abs(row) / np.linalg.norm(row, p)) ** (p - 1)]]))


def test_batch_norm_passes_no_gradient_to_its_statistics():
    text = """g (float[1,2] x) => (float[1,1] y) { mean = Identity(m)  variance = Identity(v)
        normed = BatchNormalization(x, scale, bias, mean, variance)  y = ReduceSum(normed) }"""
    weights = {"scale": [2, 3], "bias": [0, 0], "m": [1, 1], "v": [4, 16]}
    model = parse(text, **{name: np.float32(values) for name, values in weights.items()})
    program = oc.compile(model, optimizer="sgd")
    program(x=[[5, 7]])
    assert [name for name, values in weights.items() if program.weights[name].tolist() != values] == ["scale", "bias"]
