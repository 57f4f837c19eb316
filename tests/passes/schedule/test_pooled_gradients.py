"""The backward pass through a max pool: what it keeps of the forward pass, and how its tensors lie."""

import numpy as np
import onnx
import pytest

from ocannlc import driver
from tests.passes.schedule.test_near_lanes import model_of
from tests.support import assert_close, both_ways, stages
from tests.support.torch_twin import torch_gradients

HALVING = "kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 0, 0]"
OVERLAPPING = "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]"
CONVOLUTION = "Conv<group=1, strides=[1, 1], pads=[0, 0, 0, 0]>"
POOLINGS = {
    "relu first": f"r = Relu(c) p = MaxPool<{HALVING}>(r)",
    "pool first": f"m = MaxPool<{HALVING}>(c) p = Relu(m)",
}


@pytest.mark.parametrize("window", [HALVING, OVERLAPPING])
@pytest.mark.parametrize("other", ["x", "r"])
def test_a_pooled_relu_has_the_gradient_of_pytorch(window, other):
    """Small whole numbers give ties, zeros, and windows with nothing above zero."""
    nodes = f"r = Relu(x) p = MaxPool<{window}>(r) q = Sigmoid(p) a = ReduceSum<keepdims=0>(q)"
    nodes += f" t = Tanh({other}) b = ReduceSum<keepdims=0>(t) y = Add(a, b)"
    model = model_of("(float[2, 9, 7, 10] x) => (float y)", nodes)
    inputs = {"x": np.random.default_rng(0).integers(-6, 3, (2, 9, 7, 10)).astype("f4")}
    for got in both_ways(model, inputs, wrt="x"):
        assert_close(got["grad.x"], torch_gradients(model, inputs, ["x"])["x"])


def classifier(pooling):
    """Two convolutions, a pooling, and a dense layer behind a Flatten."""
    nodes = f"h = {CONVOLUTION}(x, first) c = {CONVOLUTION}(h, second) {POOLINGS[pooling]} f = Reshape(p, rows)"
    model = model_of(
        "(float[8, 3, 24, 24] x) => (float y)", f"{nodes} d = MatMul(f, dense) y = ReduceSum<keepdims=0>(d)"
    )
    draw, shapes = np.random.default_rng(0), {"first": (32, 3, 5, 5), "second": (32, 32, 5, 5), "dense": (2048, 40)}
    arrays = {name: draw.standard_normal(shape, "f4") / 16 for name, shape in shapes.items()}
    for name, array in (arrays | {"rows": np.array([8, 2048])}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model, arrays


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_step_keeps_only_pooled_tensors_and_turns_the_gradient_before_it_grows(pooling):
    model, weights = classifier(pooling)
    (_, shaped, *_), settings = stages(model, threads=2, train_optimizer="sgd", train_lr=1.0)
    unit = driver.schedule(driver.lower(driver.grad(shaped, settings, list(weights)), settings), settings)
    nests = [nest for _, nest in unit.program.entries[0].nests()]
    (maxima,) = (
        n
        for n, x in enumerate(nests)
        if x.stage.reduce and x.stage.name.startswith("maxpool_") and "grad" not in x.stage.name
    )
    unpooled = {load.tensor for load in nests[maxima].stage.loads}
    assert not any(load.tensor in unpooled for nest in nests[maxima + 2 :] for load in nest.stage.loads)
    gradients = [x for x in nests if x.stage.name.startswith("maxpool_") and x.stage.type.cells >= 8 * 32 * 16 * 16]
    assert {nest.storage.layout.axes[-1] for nest in gradients} == {1}
    assert not any("padded" in nest.stage.name for nest in nests)

    image = np.random.default_rng(1).standard_normal((8, 3, 24, 24), "f4")
    program, inputs = driver.native(driver.codegen(unit, settings), settings), {"x": image}
    program(**inputs)
    for name, gradient in torch_gradients(model, inputs, list(weights)).items():
        assert_close(weights[name] - program.weights[name], gradient, 1e-4)
