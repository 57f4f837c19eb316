"""Quantized models as ONNX Runtime's tools write them, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import ocannlc as oc
from ocannlc.show.summary import summarise
from tests.support import assert_close, stages
from tests.support.programs import run_onnxruntime
from tests.support.quantized import codes, model_of, node, relative_error

FORMATS, TYPES = quantization.QuantFormat, quantization.QuantType


def normal(draw, *shape):
    return draw.standard_normal(shape, "f4")


def small_codes(draw, dtype, *shape):
    """Without VNNI, ONNX Runtime's sums saturate unless weights have only 7 bits."""
    return codes(draw, dtype, *shape) // 2


def assert_as_in_onnxruntime(model, inputs, tolerance=1e-5):
    got, expected = oc.compile(model)(**inputs)["out"], run_onnxruntime(model, inputs)["out"]
    assert got.dtype == expected.dtype
    if got.dtype.kind == "f":
        assert_close(got, expected, tolerance)
    else:
        # Near a tie, the order of two multiplications decides a step.
        assert got.shape == expected.shape
        assert np.abs(got.astype(int) - expected).max() <= 1
        assert np.mean(got != expected) < 0.02
        assert len(np.unique(expected)) > 5


def convolutional(draw):
    nodes = [
        node("Conv", "x, w1, b1", "a", pads=[2] * 4, strides=[2, 2]),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[3, 3], pads=[1] * 4),
        node("Conv", "c, w2", "d", pads=[1] * 4, group=16),
        node("LeakyRelu", "d", "e"),
        node("Conv", "e, w3, b1", "f", pads=[1] * 4),
        node("Add", "f, c", "g"),
        node("Sigmoid", "g", "h"),
        node("Mul", "g, h", "i"),
        node("Concat", "i, c", "j", axis=1),
        node("AveragePool", "j", "k", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "k", "l"),
        node("Flatten", "l", "m"),
        node("Gemm", "m, w4, b4", transB=1),
    ]
    shapes = {"w1": (16, 3, 5, 5), "b1": (16,), "w2": (16, 1, 3, 3), "w3": (16, 16, 3, 3), "w4": (10, 32), "b4": (10,)}
    inputs = {"x": normal(draw, 3, 3, 20, 20)}
    return model_of(nodes, inputs, {k: 0.15 * normal(draw, *shape) for k, shape in shapes.items()}, free="n"), inputs


def statically_quantized(model, inputs, **options):
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    batches = iter([inputs])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})()
    quantization.quantize_static(model, "static.onnx", reader, reduce_range=True, **options)
    return onnx.load("static.onnx")


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        (FORMATS.QDQ, TYPES.QInt8, TYPES.QInt8, True),
        (FORMATS.QDQ, TYPES.QUInt8, TYPES.QUInt8, False),
        (FORMATS.QOperator, TYPES.QUInt8, TYPES.QInt8, True),
    ],
)
def test_a_static_model_runs_in_integers_and_keeps_bytes_between_its_layers(form, activations, weights, per_channel):
    options = {"quant_format": form, "activation_type": activations, "weight_type": weights, "per_channel": per_channel}
    model, inputs = convolutional(np.random.default_rng(0))
    model = statically_quantized(model, inputs, **options)
    assert relative_error(oc.compile(model)(**inputs)["out"], run_onnxruntime(model, inputs)["out"]) < 0.01
    entry = stages(model, {"n": [3]}, cpu_target="znver4")[0][-1].program.entries[0]
    nests = [nest for kernel, nest in entry.nests() if not kernel.setup]
    assert [bool(nest.stage.dot.quads) for nest in nests if nest.stage.dot] == [True] * 4
    assert not [nest.stage.name for nest in nests if nest.stage.dtype.is_float and nest.stage.type.cells > 1000]


@pytest.mark.parametrize("operator", ["MatMul", "Conv", "LSTM"])
def test_a_dynamic_model(operator):
    draw = np.random.default_rng(0)
    shapes, attributes = {
        "MatMul": ({"x": (2, 5, 72), "w": (72, 300)}, {}),
        "Conv": ({"x": (2, 8, 9, 9), "w": (20, 8, 3, 3)}, {"pads": [1] * 4}),
        "LSTM": (
            {"x": (4, 1, 12), "w": (2, 64, 12), "r": (2, 64, 16)},
            {"hidden_size": 16, "direction": "bidirectional"},
        ),
    }[operator]
    weights = {name: 0.3 * normal(draw, *shape) for name, shape in shapes.items()}
    inputs = {"x": weights.pop("x")}
    model = model_of([node(operator, ", ".join(shapes), **attributes)], inputs, weights, free="n")
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    quantization.quantize_dynamic(model, "dynamic.onnx", per_channel=True, reduce_range=True, weight_type=TYPES.QUInt8)
    model = onnx.load("dynamic.onnx")
    quantized = {"MatMul": "MatMulInteger", "Conv": "ConvInteger", "LSTM": "ms.DynamicQuantizeLSTM"}[operator]
    assert quantized.removeprefix("ms.") in [each.op_type for each in model.graph.node]
    assert_as_in_onnxruntime(model, inputs, 1e-4)
    assert_as_in_onnxruntime(model, {"x": 0 * inputs["x"]})


@pytest.mark.parametrize(
    ("bits", "terms", "block", "zeros", "level"),
    [
        (4, 128, 32, None, 0),
        (4, 1376, 32, "packed", 0),
        (4, 100, 16, "packed", 0),
        (4, 128, 64, "floats", 0),
        (4, 192, 64, "packed", 4),
        (8, 128, 32, None, 4),
        (8, 128, 128, "packed", 4),
        (2, 128, 32, None, 0),
    ],
)
def test_blocked_weights_are_never_expanded(bits, terms, block, zeros, level):
    draw, columns, blocks = np.random.default_rng(0), 67, -(-terms // block)
    inputs = {"x": normal(draw, 2, 5, terms)}
    weights = {"w": codes(draw, "u1", columns, blocks, block * bits // 8), "s": normal(draw, columns * blocks)}
    weights["z"] = codes(draw, "u1", columns * -(-blocks * bits // 8))
    weights["z"] = normal(draw, columns * blocks) if zeros == "floats" else weights["z"]
    weights["b"], names = normal(draw, columns), f"x, w, s, {'z' if zeros else ''}, , b"
    attributes = {"K": terms, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    model = model_of([node("ms.MatMulNBits", names, **attributes)], inputs, weights, free="n")
    # On some processors, ONNX Runtime does not round the activations where it may.
    assert_as_in_onnxruntime(model, inputs, 2e-2 if level else 1e-5)
    assert_close(oc.compile(model)(**inputs)["out"], oc.compile(model, reference=True)(**inputs)["out"], 1e-3)
    unit = stages(model)[0][-1]
    assert unit.program.entries[0].bytes_in("constant") < 2 * terms * columns
    assert summarise(unit)["compute"] == ("i8" if level else "f32")


@pytest.mark.parametrize("kind", ["int4", "uint4", "int8", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("block", [0, 32])
def test_weights_alone_may_be_quantized(kind, block):
    draw, dtype = np.random.default_rng(0), np.dtype(getattr(ml_dtypes, kind, kind))
    shape, least = (4, 71) if block else (71,), 0 if kind == "uint4" else -8
    w, z = (draw.integers(least, least + 16, each).astype("f4").astype(dtype) for each in ((128, 71), shape))
    z, scales, x = np.zeros_like(z) if "float" in kind else z, normal(draw, *shape), normal(draw, 9, 128)
    nodes = [node("DequantizeLinear", "w, s, z", "d", axis=0 if block else 1, block_size=block), node("MatMul", "x, d")]
    onnx.save(model_of(nodes, {"x": x}, {"w": w, "s": scales, "z": z}), "model.onnx")
    each = (lambda values: values.repeat(block, 0)) if block else np.asarray
    program = oc.compile("model.onnx")
    assert_close(program(x=x)["out"], x @ ((w.astype("f8") - each(z.astype("f8"))) * each(scales)))
    assert program.unit.program.plans[0].constant_bytes < 2 * w.size


def test_activations_of_four_bits_saturate_there():
    x, weights = np.linspace(-9, 9, 64, dtype="f4"), {"s": np.float32(0.5), "z": np.array(2, ml_dtypes.int4)}
    nodes = [node("Identity", "z", "y"), node("QuantizeLinear", "x, s, y", "q"), node("DequantizeLinear", "q, s, z")]
    got = oc.compile(model_of(nodes, {"x": x}, weights))(x=x)["out"]
    np.testing.assert_array_equal(got, ((np.rint(2 * x) + 2).clip(-8, 7) - 2) / 2)


def test_an_input_of_four_bits_is_held_to_them():
    x = np.array([-8, 7], ml_dtypes.int4)
    program = oc.compile(model_of([node("Cast", "x", to=onnx.TensorProto.FLOAT)], {"x": x}, {}))
    assert program(x=x)["out"].tolist() == [-8, 7]
    with pytest.raises(oc.InputError, match="x has 4 bits, so it must hold numbers from -8 to 7"):
        program(x=[8, 0])


def layers():
    draw = np.random.default_rng(0)
    image, rows = codes(draw, "u1", 2, 6, 7, 8), codes(draw, "u1", 9, 24)
    shared = {"s": np.float32(0.02), "z": np.uint8(120), "t": np.float32(0.013), "y": np.uint8(131)}
    shared |= {"w": small_codes(draw, "i1", 24, 24), "ws": 0.01 * draw.random(24, "f4"), "wz": np.zeros(24, "i1")}
    shared |= {"b": normal(draw, 24), "c": draw.integers(-999, 999, 24, "i4"), "fine": np.float32(1 / 256)}
    shared |= {"k": small_codes(draw, "i1", 24, 8, 3, 3), "other": codes(draw, "u1", 9, 24), "mask": rows > 99}
    shared |= {
        "qkv": small_codes(draw, "i1", 24, 72),
        "qs": np.float32(0.002),
        "qb": normal(draw, 72),
        "none": np.uint8(0),
    }
    shared |= {"table": codes(draw, "u1", 300, 32), "ts": normal(draw, 300, 2), "tz": codes(draw, "u1", 300, 1)}
    for made, x in [
        (node("ms.MatMulIntegerToFloat", "x, w, s, ws, z, wz, b"), rows),
        (node("ms.DynamicQuantizeMatMul", "x, w, ws, , b"), normal(draw, 2, 9, 24)),
        (node("ms.QGemm", "x, s, z, w, ws, wz, c", transB=1, alpha=0.5), rows),
        (node("ms.QGemm", "x, s, z, w, ws, wz, c, s, y"), rows),
        (node("ms.QLinearConv", "x, s, z, k, ws, wz, s, y, c", channels_last=1, pads=[1, 0, 1, 0]), image),
        (node("ms.QLinearAdd", "x, s, z, other, t, y, s"), rows),
        (node("ms.QLinearMul", "x, s, z, other, t, y, s"), rows),
        (node("ms.QLinearConcat", "s, y, x, s, z, other, t, y", axis=0), rows),
        (node("ms.QLinearSigmoid", "x, s, z, fine, none"), rows),
        (node("ms.QLinearLeakyRelu", "x, s, z, t, y", alpha=0.3), rows),
        (node("ms.QLinearWhere", "mask, x, s, z, other, t, y, s, y"), rows),
        (node("ms.QLinearSoftmax", "x, s, z, fine, none", axis=1, opset=13), image),
        (node("ms.QLinearSoftmax", "x, s, z, fine, none", axis=2, opset=11), image),
        (node("ms.QLinearAveragePool", "x, s, z, t, y", kernel_shape=[3, 3], pads=[1] * 4, channels_last=1), image),
        (node("ms.QLinearGlobalAveragePool", "x, s, z, t, y", channels_last=1), image),
        (node("ms.QAttention", "x, qkv, qb, s, qs, , z", num_heads=3, unidirectional=1), rows[None]),
        (node("ms.QuantizeLinear", "x, s, z"), normal(draw, 50)),
        (node("ms.DequantizeLinear", "x, s, z"), rows),
        (node("ms.GatherBlockQuantized", "table, x, ts, tz", block_size=32), np.array([[0, 299], [-2, 7]])),
        (node("ms.GatherBlockQuantized", "table, x, ts", block_size=16, bits=8), np.array([5, 1])),
    ]:
        weights = {name: shared[name] for name in made.input if name in shared}
        yield pytest.param(model_of([made], {"x": x}, weights), x, id=made.op_type)


@pytest.mark.parametrize(("model", "x"), list(layers()))
def test_one_of_onnxruntimes_layers(model, x):
    assert_as_in_onnxruntime(model, {"x": x})
