"""Operands that must fail the call, NaNs that must stay where they are, and ordinary files with odd spellings."""

import shlex

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import ocannlc as oc
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close, shell


@pytest.mark.parametrize("node", ["Div", "Mod", "Mod<fmod=1>"])
def test_an_integer_divisor_of_zero_fails_the_call(node):
    model = parse(f"g (int32[2,2] a, int32[2] b) => (int32 y) {{ y = {node}(a, b) }}")
    for program in (oc.compile(model), oc.compile(model, reference=True)):
        assert program(a=[[7, 8], [9, 10]], b=[2, 3])["y"][0].tolist() == ([3, 2] if node == "Div" else [1, 2])
        with pytest.raises(oc.InputError, match="node y divides an integer by zero"):
            program(a=[[7, 8], [9, 10]], b=[2, 0])
    constant = parse(f"g () => (int64 y) <int64 a = {{1}}, int64 b = {{0}}> {{ y = {node}(a, b) }}")
    with pytest.raises(oc.InputError, match="by zero"):
        oc.compile(constant, reference=True)()


@pytest.mark.parametrize("node", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_label_that_is_no_class_fails_the_call(node):
    program = oc.compile(parse(f"g (float[2,3] x, int64[2] t) => (float y) {{ y = {node}<ignore_index=-1>(x, t) }}"))
    assert np.isfinite(program(x=np.ones((2, 3)), t=[2, -1])["y"])
    for label in (-2, -3, -100, 3):
        with pytest.raises(oc.InputError, match=f"index {label} is out of range.*takes 0 to 2"):
            program(x=np.ones((2, 3)), t=[0, label])


@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_range_with_no_step_is_refused(kind):
    model = parse(f"g () => ({kind} y) <{kind} zero = {{0}}, {kind} four = {{4}}> {{ y = Range(zero, four, zero) }}")
    with pytest.raises(oc.ShapeError, match="delta must not be 0"):
        oc.compile(model, reference=True)


def test_the_sign_of_a_remainder_of_zero():
    model = parse("g (float[8] a, float[8] b) => (float y, float z) { y = Mod(a, b)  z = Mod<fmod=1>(a, b) }")
    a, b = np.float32([4, -4, 0, -0.0] * 2), np.repeat(np.float32([2, -2]), 4)
    for got in (oc.compile(model)(a=a, b=b), oc.compile(model, reference=True)(a=a, b=b)):
        assert (got["y"].tobytes(), got["z"].tobytes()) == (np.mod(a, b).tobytes(), np.fmod(a, b).tobytes())


@pytest.mark.parametrize(("size", "taps", "stride", "pad", "extra"), [(4, 3, 2, 1, 1), (2, 5, 3, 0, 0)])
def test_a_transposed_convolution_keeps_a_nan_inside_its_kernel(size, taps, stride, pad, extra):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 2, size, size), np.float32), rng.standard_normal((2, 3, taps, taps), np.float32)
    x[0, 1, size // 2, 0] = np.nan
    attributes = f"strides={[stride] * 2}, pads={[pad] * 4}, output_padding={[extra] * 2}"
    model = parse(f"g (float[1,2,{size},{size}] x) => (float y) {{ y = ConvTranspose<{attributes}>(x, w) }}", w=w)
    want = F.conv_transpose2d(torch.tensor(x).double(), torch.tensor(w).double(), None, stride, pad, extra)
    np.testing.assert_allclose(oc.compile(model)(x=x)["y"], want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("taps", "stride", "pad"), [(3, 2, 0), (4, 2, 1), (3, 1, 1)])
def test_a_weight_that_is_not_finite_reaches_only_the_cells_of_its_tap(taps, stride, pad):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 16, 6, 6), np.float32), rng.standard_normal((16, 16, taps, taps), np.float32)
    w[1, 2, 0, 0], w[3, 4, -1, 1] = np.nan, np.inf
    want = F.conv_transpose2d(torch.tensor(x).double(), torch.tensor(w).double(), None, stride, pad)
    window, shape = f"<strides={[stride] * 2}, pads={[pad] * 4}>", list(want.shape)
    forward = parse(f"g (float[1,16,6,6] x) => (float y) {{ y = ConvTranspose{window}(x, w) }}", w=w)
    np.testing.assert_allclose(oc.compile(forward)(x=x)["y"], want, rtol=1e-4, atol=1e-4)
    back = parse(f"g (float{shape} z, float[1,16,6,6] x) => (float y) {{ c = Conv{window}(z, w)  y = Mul(c, x) }}", w=w)
    np.testing.assert_allclose(oc.compile(back, wrt=["z"])(z=np.ones(shape), x=x)["grad.z"], want, rtol=1e-4, atol=1e-4)


def test_a_strided_convolutions_gradient_keeps_a_nan_inside_its_window():
    rng = np.random.default_rng(0)
    w, g = rng.standard_normal((4, 1, 3), np.float32), rng.standard_normal((1, 4, 5), np.float32)
    g[0, 1, 2] = np.nan
    nodes = "c = Conv<strides=[2], pads=[1,1], group=2>(x, w)  y = Mul(c, g)"
    model = parse(f"g (float[1,2,10] x, float[1,4,5] g) => (float y) {{ {nodes} }}", w=w)
    want = F.conv_transpose1d(torch.tensor(g).double(), torch.tensor(w).double(), None, 2, 1, 1, 2)
    got = oc.compile(model, wrt=["x"])(x=np.ones((1, 2, 10)), g=g)["grad.x"]
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("length", "2000", "needs 2048 bytes"),
        ("length", "4096", "needs 2048 bytes"),
        ("length", "x", "no count of bytes"),
        ("offset", "-4", "no count of bytes"),
        ("offset", "4", "overlap"),
        ("offset", "4000", "too short"),
    ],
)
def test_external_data_with_a_wrong_length_or_offset(key, value, message):
    weights = {name: np.ones(512, np.float32) for name in "ab"}
    onnx.save(parse("g () => (float y) { y = Add(a, b) }", **weights), "m.onnx", save_as_external_data=True)
    model = onnx.load("m.onnx", load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    onnx.save(model, "m.onnx")
    with pytest.raises(oc.FormatError, match=message):
        oc.compile("m.onnx")


def with_sizes(*names):
    model = parse(f"g (float[{','.join('1' * len(names))}] x) => (float y) {{ y = Relu(x) }}")
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        dim.dim_param = name
    return model


@pytest.mark.parametrize("name", ["?", "-1", "None", "*", " "])
def test_axes_with_no_real_name_each_have_their_own_size(name):
    program = oc.compile(with_sizes(name, name), dims={"x.0": 2, "x.1": 3}, reference=True)
    assert program(x=np.ones((2, 3)))["y"].shape == (2, 3)


def test_any_name_of_a_size_reads_back_and_its_hint_can_be_pasted():
    onnx.save(with_sizes("max(a, b)", "it's=$2", "7", "?"), "m.onnx")
    shell("ocannlc frontend m.onnx | ocannlc show > graph.txt")
    refusal = shell("ocannlc compile m.onnx --backend cuda --set gpu.arch=sm_80 -o m.ocobj", status=3).stderr
    hint = refusal[refusal.index("--dim") :].strip()
    assert shlex.split(hint)[1::2] == ["7=N", "it's=$2=N", "max(a, b)=N", "x.3=N"]
    assert "f32[2, 2, 2, 2]" in shell(f"ocannlc shapes graph.txt {hint.replace('=N', '=2')} | ocannlc show").stdout


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [(1, 1, 3, 4), (2, 1, 1, 3), (1, 2, 2, 1, 3)])
def test_affine_grid_with_sizes_of_one(size, corners):
    theta = np.random.default_rng(0).standard_normal((size[0], len(size) - 2, len(size) - 1), np.float32)
    node = f"AffineGrid<align_corners={corners}>(t, s)"
    text = f"g (float[n,{theta.shape[1]},{theta.shape[2]}] t) => (float y) {{ y = {node} }}"
    got = oc.compile(parse(text, s=np.int64(size)), dims={"n": size[0]}, reference=True)(t=theta)["y"]
    assert_close(got, F.affine_grid(torch.tensor(theta), size, bool(corners)).numpy())


def test_an_empty_attribute_is_its_default():
    nodes = 'c = MaxPool<auto_pad="", kernel_shape=[2]>(x)  g = Gelu<approximate="">(c)  y = Transpose(g)'
    model = parse(f"g (float[1,1,3] x) => (float y) {{ {nodes} }}")
    model.graph.node[2].attribute.add(name="perm", type=onnx.AttributeProto.INTS)
    assert_close(oc.compile(model, reference=True)(x=[[[9, 8, 7]]])["y"], np.float32([[[9]], [[8]]]))


@pytest.mark.parametrize(("kind", "width"), [("FLOAT16", 16), ("BFLOAT16", 16), ("FLOAT", 32), ("DOUBLE", 64)])
def test_a_bit_cast_keeps_every_bit(kind, width):
    real, whole = getattr(onnx.TensorProto, kind), getattr(onnx.TensorProto, f"INT{width}")
    text = f"""g (int{width}[n] bits, {kind.lower()}[n] x) => ({kind.lower()}[n] y, int{width}[n] back) {{
        y = BitCast<to={real}>(bits)  back = BitCast<to={whole}>(x) }}"""
    bits = np.frombuffer(np.random.default_rng(0).bytes(80_000), f"i{width // 8}")
    x = bits.view(onnx.helper.tensor_dtype_to_np_dtype(real))
    # The reference evaluator holds floats in f64, which changes the payload of some NaNs.
    with np.errstate(invalid="ignore"):
        for reference, cells in ((False, slice(None)), (True, x == x)):
            got = oc.compile(parse(text, 26), reference=reference)(bits=bits[cells], x=x[cells])
            assert got["y"].tobytes() == got["back"].tobytes() == bits[cells].tobytes()
    with pytest.raises(oc.InputError, match="different numbers of bits"):
        oc.compile(parse(text.replace(f"to={whole}", "to=2"), 26))
