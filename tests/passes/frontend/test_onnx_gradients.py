"""Gradients of ONNX operators, where a plain composition would differ from PyTorch."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import ocannlc as oc
from tests.passes.frontend.test_onnx_import import parse
from tests.passes.frontend.test_onnx_training import note_call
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


def assert_gradients(model, twin, **inputs):
    """The gradients of a weighted sum of `y`, by every float input, are PyTorch's."""
    floats = [name for name, values in inputs.items() if values.dtype.kind == "f"]
    tensors = {name: torch.tensor(values, requires_grad=name in floats) for name, values in inputs.items()}
    want = twin(**tensors)
    weights = np.random.default_rng(0).uniform(1, 2, want.shape).astype(np.float32)
    (want * torch.tensor(weights)).sum().backward()
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["y", "weights"], ["loss"]))
    model.graph.output.add(name="loss")
    got = oc.compile(model, wrt=floats, reference=True)(**inputs)
    np.testing.assert_allclose(got["y"], want.detach(), rtol=1e-4, atol=1e-5)
    for name in floats:
        np.testing.assert_allclose(got[f"grad.{name}"], tensors[name].grad, rtol=1e-4, atol=1e-4, equal_nan=False)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("nodes", "aten", "twin"),
    [
        ("y = Clip(x, lo, hi)", "", lambda x: x.clamp(0, 6)),
        ("y = Clip(x, , hi)", "", lambda x: x.clamp(max=6)),
        ("y = Clip(x, lo, hi)", "relu6.default", F.relu6),
        ("y = Clip(x, lo, hi)", "hardtanh.default", lambda x: F.hardtanh(x, 0, 6)),
        ("t = Max(x, lo)  y = Min(t, hi)", "clamp.Tensor", lambda x: x.clamp(0, 6)),
        ("y = Max(x, lo)", "", lambda x: x.maximum(torch.zeros(()))),
        ("y = HardSwish(x)", "", F.hardswish),
        ("y = HardSigmoid<alpha=0.16666667>(x)", "", F.hardsigmoid),
        ("t = Sign(x)  y = Add(t, x)", "", lambda x: x.sign() + x),
        ("y = Mod(x, hi)", "", lambda x: x % 6),
        ("y = ReduceMax(x)", "", lambda x: x.amax(0, keepdim=True)),
        ("y = ReduceMin<keepdims=0>(x)", "", lambda x: x.min()),
        ("y = ReduceMax(x)", "max.dim", lambda x: x.max(0, keepdim=True).values),
        ("y = LeakyRelu(x)", "", F.leaky_relu),
        ("y = Elu<alpha=2.0>(x)", "", lambda x: F.elu(x, 2)),
        ("y = Softplus(x)", "", F.softplus),
        ("y = Shrink<lambd=3.0>(x)", "", lambda x: F.hardshrink(x, 3)),
    ],
)
def test_kinks_and_ties(nodes, aten, twin):
    model = parse(f"g (float[8] x) => (float y) <float lo = {{0}}, float hi = {{6}}> {{ {nodes} }}", 18)
    for node in model.graph.node if aten else ():
        note_call(node, aten, "%x,")
    assert_gradients(model, lambda x: twin(x), x=np.float32([-4, -3, 0, 1, 3, 6, 6, -4]))


def test_clip_passes_the_gradient_at_its_bounds():
    program = oc.compile({"y": oc.clip(oc.input("x", "5"), 0, 6)}, wrt=["x"], reference=True)
    assert program(x=[-1, 0, 1, 6, 7])["grad.x"].tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_grid_sample_on_pixels_and_edges(mode, padding, corners):
    size = 4 + corners
    node = f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, p)'
    model = parse(f"g (float[1,2,{size},{size}] x, float[1,15,15,2] p) => (float y) {{ y = {node} }}", 20)
    points = np.stack(np.meshgrid(*[np.arange(-7, 8, dtype=np.float32) / 4] * 2), -1)[None]
    assert_gradients(
        model,
        lambda x, p: F.grid_sample(x, p, f"bi{mode}", padding, bool(corners)),
        x=normal(1, 2, size, size),
        p=points,
    )


SEEN = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 1]], bool)
# As PyTorch's exporter writes it below opset 23.
SPELT_OUT = """t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  masked = Add(s, m)  p = Softmax<axis=-1>(masked)
    lost = IsNaN(p)  kept = Where(lost, zero, p)  y = MatMul(kept, v)"""


@pytest.mark.parametrize(
    ("nodes", "mask"),
    [
        ("y = Attention<scale=1.0>(q, k, v, m)", SEEN),
        ("y = Attention<scale=1.0>(q, k, v, m)", np.where(SEEN, normal(3, 4), -np.inf)),
        (SPELT_OUT, np.where(SEEN, normal(3, 4), -np.inf)),
    ],
)
def test_a_query_that_sees_no_key_adds_nothing_to_the_gradients(nodes, mask):
    ports = f"float[1,2,3,2] q, float[1,2,4,2] k, float[1,2,4,3] v, {'bool' if mask is SEEN else 'float'}[3,4] m"
    model = parse(f"g ({ports}) => (float y) <float zero = {{0}}> {{ {nodes} }}", 23)
    arrays = {"q": normal(1, 2, 3, 2), "k": normal(1, 2, 4, 2), "v": normal(1, 2, 4, 3), "m": mask}
    assert_gradients(model, lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m, scale=1.0), **arrays)


def test_nn_attention_gives_zeros_to_a_query_that_sees_no_key():
    x, memory, mask = oc.input("x", "3|4"), oc.input("memory", "4|4"), oc.input("mask", "3|4->", dtype="bool")
    y = oc.nn.cross_attention(x, memory, "a", 2, 2, mask=mask, bias=False)
    got = oc.compile({"y": y}, wrt=["a.*", "x", "memory"], reference=True)(
        x=normal(3, 4), memory=normal(4, 4), mask=SEEN
    )
    assert all(np.isfinite(values).all() for values in got.values())
    assert got["y"].any(axis=1).tolist() == [True, False, True]
    assert not got["grad.x"][1].any()


@pytest.mark.parametrize(("reduction", "in_torch"), [("max", "amax"), ("min", "amin"), ("mul", "prod")])
def test_scatters_by_extremes_and_products(reduction, in_torch):
    # Whole numbers, so that terms tie, and products hold no zero, one, or several.
    x, updates = normal(6, 9).round(), (2 * normal(11, 9)).round()
    rows = np.random.default_rng(0).integers(0, 5, (11, 9))
    ports = "g (float[6,9] x, int64[{}] rows, float[11,9] updates) => (float[6,9] y)"

    def twin(x, rows, updates):
        return x.scatter_reduce(0, rows.expand(11, 9), updates, in_torch)

    for operator, indices in (("ScatterElements", rows), ("ScatterND", rows[:, :1])):
        node = f'{{ y = {operator}<reduction="{reduction}">(x, rows, updates) }}'
        assert_gradients(parse(ports.format(f"11,{indices.shape[1]}") + node), twin, x=x, rows=indices, updates=updates)
    model = parse(ports.format("11,1").replace("11,", "n,") + node)
    native, wanted = (oc.compile(model, wrt=["x", "updates"], reference=on) for on in (False, True))
    for given in ({"x": x, "rows": rows[:count, :1], "updates": updates[:count]} for count in (11, 0)):
        for got, want in zip(native(**given).values(), wanted(**given).values(), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_determinants(size):
    model = parse(f"g (float[n,{size},{size}] x) => (float[n] y) {{ y = Det(x) }}")
    assert_gradients(model, lambda x: x.det(), x=normal(4, size, size))


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    got = oc.compile(parse("g (float[2,2] x) => (float y) { y = Det(x) }"), wrt=["x"])(x=[[0, 2], [0, 3]])
    assert got["y"] == 0
    assert_close(got["grad.x"], np.float32([[3, 0], [-2, 0]]))


@pytest.mark.parametrize(
    ("opset", "outputs", "mode"), [(15, "y, m1, v1", ", training_mode=1"), (11, "y, m1, v1, a, b", "")]
)
def test_batch_norm_in_training_mode(opset, outputs, mode):
    node = f"{outputs} = BatchNormalization<momentum=0.75{mode}>(x, scale, bias, m, v)"
    text = f"g (float[n,3,2] x) => (float[] y, float[3] m1, float[3] v1) {{ {node}  total = ReduceSum(y) }}"
    weights = {"scale": normal(3), "bias": normal(3)[::-1], "m": np.float32([1, 2, 3]), "v": np.float32([4, 5, 6])}
    model, x = parse(text, opset, **weights), normal(4, 3, 2)
    running = {"m": 0.75 * weights["m"] + 0.25 * x.mean((0, 2)), "v": 0.75 * weights["v"] + 0.25 * x.var((0, 2))}
    program = oc.compile(model, reference=True)
    step = oc.compile(model, outputs=["total"], optimizer="sgd", reference=True)
    got = program(x=x)
    step(x=x)
    for name, want in running.items():
        assert_close(got[f"{name}1"], want)
        assert_close(program.weights[name], weights[name])
        assert_close(step.weights[name], want)
    affine = [torch.tensor(weights[name].copy()) for name in ("scale", "bias")]
    assert_gradients(model, lambda x: F.batch_norm(x, None, None, *affine, training=True), x=x)
