"""Opsets before 11, and the operators that ONNX Runtime's tools write, against ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import ocannlc as oc
from ocannlc.passes.frontend.onnx.table import SUPPORTED
from tests.support import assert_close, shell
from tests.support.programs import run_onnxruntime

DRAW = np.random.default_rng(0)


def normal(*shape):
    return DRAW.standard_normal(shape, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def model_of(body, given, opset=17, outputs="y", free=(), **constants):
    """An input's axis is named after its size, if that is in `free`."""
    text = f'<ir_version: 8, opset_import: ["" : {opset}, "com.microsoft" : 1]> g () => ({outputs}) {{ {body} }}'
    model = onnx.parser.parse_model(text.replace("ms.", "com.microsoft."))
    for name, x in given.items():
        code, shape = onnx.helper.np_dtype_to_tensor_dtype(x.dtype), [f"n{n}" if n in free else n for n in x.shape]
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    return model


def compare(body, given, opset=17, outputs="y", free=(), native=False, tolerance=1e-5, **constants):
    for names in {(), free}:
        model = model_of(body, given, opset, outputs, names, **constants)
        got = oc.compile(model, reference=not native)(**given)
        for name, wanted in run_onnxruntime(model, given).items():
            assert got[name].dtype == wanted.dtype
            assert_close(got[name], wanted, tolerance)


def ours(body, given, opset, outputs="y", **constants):
    return oc.compile(model_of(body, given, opset, outputs, **constants), reference=True)(**given)


IMAGE = {"x": normal(2, 3, 5, 7)}
SCALES = "s = Constant<value=float[4] {{1,1,{}}}>()"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Pad<pads=[0,0,1,-1,0,0,2,1], value=0.5>(x)"),
        (7, 'y = Pad<pads=[0,0,1,2,0,0,2,1], mode="reflect">(x)'),
        (9, "a = Clip<min=-0.5>(x)  y = Clip<max=0.25>(a)"),
        (9, "a = Slice<starts=[1,-4], ends=[1000,-1], axes=[3,2]>(x)  y = Slice<starts=[1], ends=[2]>(a)"),
        (9, "v, i = TopK<k=2, axis=1>(x)  f = Cast<to=1>(i)  y = Add(v, f)"),
        (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
        (8, 'y = Upsample<scales=[1.0,1.0,2.5,2.0], mode="linear">(x)'),
        (9, SCALES.format("3,1.25") + " y = Upsample(x, s)"),
        (10, SCALES.format("0.75,1.5") + " y = Resize(x, s)"),
        (10, SCALES.format("0.75,2") + ' y = Resize<mode="linear">(x, s)'),
        (9, "a = Dropout<ratio=0.3>(x)  b = LRN<size=3>(a)  y = Softmax(b)"),
        (7, "a = AveragePool<kernel_shape=[2,2], pads=[1,0,1,1]>(x)  y = MaxPool<kernel_shape=[2,2]>(a)"),
        (9, "i = ArgMax<axis=1>(x)  u = ReduceMin<axes=[1]>(x)  y = Scatter<axis=1>(x, i, u)"),
        (8, "a = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0]>(x)  y = Crop<border=[1,2,3,1]>(a)"),
        (8, "a = Affine<alpha=2.0, beta=1.0>(x)  y = Crop<border=[1,2,0,0], scale=[2,3]>(a)"),
        (8, "a = ScaledTanh<alpha=2.0, beta=0.5>(x)  y = ParametricSoftplus<alpha=3.0, beta=0.7>(a)"),
        (9, "a = Constant<value=int64[1] {1}>()  b = Constant<value=int64[1] {4}>()  y = DynamicSlice(x, a, b, a)"),
    ],
)
def test_old_opsets(opset, body):
    compare(body, IMAGE, opset, free=(2, 7))


def test_batch_norm_with_statistics_for_each_cell():
    weights = {name: abs(normal(3, 5, 7)) for name in "sbmv"}
    compare("y = BatchNormalization<spatial=0>(x, s, b, m, v)", IMAGE, 7, free=(2,), **weights)


def test_a_scan_of_opset_8_runs_over_a_batch():
    body = "g (float[4] s, float[4] r) => (float[4] t, float[4] o) { t = Add(s, r)  o = Mul(t, r) }"
    given = {"h": normal(2, 4), "x": normal(2, 3, 4)}
    compare(f'y, z = Scan<num_scan_inputs=1, directions=[1], body={body}>("", h, x)', given, 8, "y, z")


def test_what_onnxruntime_does_not_run_follows_the_specification():
    x, c = IMAGE["x"], normal(3)
    channels, given = c[:, None, None], IMAGE | {"c": c}
    for body, wanted in {
        "y = Sub<broadcast=1, axis=1>(x, c)": x - channels,
        "y = Greater<broadcast=1, axis=1>(x, c)": x > channels,
        "y = PRelu(x, c)": np.where(x < 0, x * channels, x),
        "y = Upsample<height_scale=2.0, width_scale=3.0>(x)": x.repeat(2, 2).repeat(3, 3),
        "a, m = Dropout<is_test=1>(x)  y = Mul(a, m)": x,
        "v = Abs(c)  y = BatchNormalization<is_test=1, epsilon=0.0>(x, c, c, c, v)": (
            (x - channels) / abs(channels) ** 0.5 * channels + channels
        ),
        "y = BatchNormalization<is_test=0, epsilon=0.0>(x, c, c, c, c)": (
            (x - x.mean((0, 2, 3), keepdims=True)) / x.std((0, 2, 3), keepdims=True) * channels + channels
        ),
    }.items():
        assert_close(ours(body, given, 6)["y"], wanted)
    assert set(np.unique(ours("y = Dropout(x)", IMAGE, 6)["y"] / x)) == {0, 2}
    a, b = normal(2, 4), normal(4, 3)
    assert_close(ours("y = Gemm<broadcast=1>(a, b, c)", {"a": a, "b": b, "c": c}, 6)["y"], a @ b + c)
    hot = ours("y = OneHot(i, d, v)", {"i": np.array([-1, 1])}, 9, d=np.array(2), v=np.float32([0, 1]))
    assert hot["y"].tolist() == [[0, 0], [0, 1]]


def test_an_opset_before_6_is_refused_for_the_operators_that_changed():
    assert ours("y = Identity(x)", IMAGE, 3)["y"].shape == (2, 3, 5, 7)
    with pytest.raises(oc.UnsupportedError, match="opset 3, and Clip changed"):
        ours("y = Clip(x)", IMAGE, 3)


def test_an_old_clip_has_the_gradient_of_a_new_one():
    x = oc.param("x", [-1.0, 0.0, 0.5, 1.0, 2.0])
    y = oc.from_onnx(model_of("y = Clip<min=0.0, max=1.0>(x)", {"x": normal(5)}, 9), x=x)["y"]
    assert oc.compile({"loss": y.sum()}, wrt=["x"], reference=True)()["grad.x"].tolist() == [0, 1, 1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("case", load_model_tests(kind="real"), ids=lambda case: case.model_name)
def test_the_classic_networks(case):
    path = Path(onnx.__file__).parent / f"backend/test/data/light/light_{case.model_name}.onnx"
    program = oc.compile(path)
    given = {name: normal(*port.shape) for name, port in program.inputs.items()}
    for name, wanted in run_onnxruntime(str(path), given).items():
        assert_close(program(**given)[name], wanted, 2e-3)


TOKENS = {"x": normal(2, 5, 12), "s": normal(2, 5, 12)}
VECTORS = {"g": normal(12), "b": normal(12), "c": normal(12)}
LAYERS = [
    ("y", "a = ms.Gelu(x)  y = ms.BiasGelu(a, b)"),
    ("y", "a = ms.FastGelu(x)  y = ms.FastGelu(a, b)"),
    ("y", "a = ms.QuickGelu(x)  y = ms.QuickGelu<alpha=1.0>(a)"),
    ("y", "y = ms.FusedMatMul<transB=1, alpha=0.3>(x, s)"),
    ("y", "y = ms.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, s)"),
    ("y", "y = ms.TransposeMatMul<transA=1>(x, s)"),
    ("y", "y = LayerNormalization<epsilon=0.1>(x, g, b)"),
    ("y, i", "y, i = SimplifiedLayerNormalization<epsilon=0.1>(x, g)"),
    ("y, t", 'y, "", "", t = ms.SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)'),
    ("y", "y = ms.SkipLayerNormalization(x, s, g)"),
    ("y, t", 'y, "", "", t = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, s, g, c)'),
]


@pytest.mark.parametrize(("outputs", "body"), LAYERS)
def test_fused_layers(outputs, body):
    compare(body, TOKENS, 11, outputs, free=(2, 5), **VECTORS)


def test_fused_layers_in_f16():
    tokens, vectors = ({name: x.astype("f2") for name, x in each.items()} for each in (TOKENS, VECTORS))
    for outputs, body in LAYERS[-3:]:
        compare(body, tokens, 11, outputs, tolerance=2e-3, **vectors)


@pytest.mark.parametrize(
    "activation",
    ['"Relu"', '"Clip", activation_params=[-0.5,1.0]', '"HardSigmoid", activation_params=[0.3,0.4]'],
)
def test_a_fused_convolution(activation):
    body = f"y = ms.FusedConv<pads=[1,1,1,1], activation={activation}>(x, w, b, x)"
    compare(body, IMAGE, free=(2, 7), w=normal(3, 3, 3, 3), b=normal(3))


@pytest.mark.parametrize(
    "activation",
    ['"Tanh"', '"LeakyRelu", activation_alpha=0.2', '"Selu", activation_alpha=1.2, activation_gamma=0.7'],
)
def test_a_fused_gemm(activation):
    body = f"y = ms.FusedGemm<transB=1, alpha=0.5, beta=2.0, transA=0, activation={activation}>(x, w, b)"
    compare(body, {"x": normal(2, 5)}, free=(2,), w=normal(3, 5), b=normal(3))


@pytest.mark.parametrize("inputs", ["i, t, w, p, s, g, b, m", 'i, "", w, p, "", g, b, m, t'])
def test_embeddings_with_their_norm(inputs):
    given = {name: DRAW.integers(0, 2, (2, 5), np.int32) for name in "it"} | {"m": i32([1] * 5, [1, 1, 0, 0, 0])}
    tables = {"w": normal(9, 12), "p": normal(8, 12), "s": normal(2, 12)}
    compare(f"y, n, e = ms.EmbedLayerNormalization({inputs})", given, 11, "y, n, e", (2, 5), **tables, **VECTORS)


MASKS = {
    "ends": i32(5, 3),
    "ends and starts": i32(5, 4, 1, 0),
    "keys": i32([1, 1, 1, 1, 1], [1, 0, 1, 1, 0]),
    "pairs": DRAW.integers(0, 2, (2, 5, 5), np.int32) | np.eye(5, dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_each_kind_of_mask(mask):
    body = 'y = ms.Attention<num_heads=3, qkv_hidden_sizes=[6,6,9], scale=0.3>(x, w, b, m, "", a)'
    given = {"x": TOKENS["x"], "m": MASKS[mask], "a": normal(1, 3, 5, 5)}
    compare(body, given, free=(2, 4, 5), w=normal(12, 21), b=normal(21))


def test_causal_attention_with_a_past():
    body = "y, n = ms.Attention<num_heads=3, unidirectional=1>(x, w, b, m, p)"
    given = {"x": normal(6, 5, 12), "p": normal(2, 6, 3, 7, 4), "m": np.ones((6, 12), np.int32)}
    given["m"][0, :3] = 0
    compare(body, given, outputs="y, n", free=(5, 6, 7), w=normal(12, 36) / 3, b=normal(36))


def test_multi_head_attention():
    given = {"q": normal(2, 5, 12), "k": normal(2, 7, 12), "v": normal(2, 7, 9), "m": i32(7, 4)}
    compare("y = ms.MultiHeadAttention<num_heads=3>(q, k, v, b, m)", given, free=(2, 5, 7), b=normal(33))
    given = {"q": given["q"], "k": normal(2, 3, 7, 4), "v": normal(2, 3, 7, 4)}
    compare("y = ms.MultiHeadAttention<num_heads=3>(q, k, v, b)", given, free=(2, 5, 7), b=normal(36))
    given |= TOKENS | {"a": normal(2, 1, 5, 12)}
    body = 'y, K, V = ms.MultiHeadAttention<num_heads=3, unidirectional=1>(q, x, s, b, "", a, k, v)'
    compare(body, given, outputs="y, K, V", free=(2, 5, 7), b=normal(36))


def test_packed_operands_give_what_separate_ones_do():
    packed, body = normal(2, 5, 3, 3, 4), "y = ms.MultiHeadAttention<num_heads=3>({})"
    given = {name: packed[..., n, :].reshape(2, 5, 12) for n, name in enumerate("qkv")}
    wanted = run_onnxruntime(model_of(body.format("q, k, v"), given), given)["y"]
    assert_close(ours(body.format("p"), {"p": packed}, 17)["y"], wanted)
    assert_close(ours(body.format("q, p"), {"q": given["q"], "p": packed[..., 1:, :]}, 17)["y"], wanted)


@pytest.mark.parametrize(
    ("attributes", "shape", "positions", "half"),
    [
        ("interleaved=0", (2, 5, 12), DRAW.integers(0, 9, (2, 5)), 2),
        ("interleaved=1", (2, 3, 5, 4), np.array([3]), 2),
        ("num_heads=1, rotary_embedding_dim=8", (2, 5, 12), np.array([1]), 4),
    ],
)
def test_rotary_embedding(attributes, shape, positions, half):
    body, tables = f"y = ms.RotaryEmbedding<{attributes}>(x, p, c, s)", {"c": normal(9, half), "s": normal(9, half)}
    compare(body, {"x": normal(*shape), "p": positions}, free=(2, 5), **tables)


# As onnxruntime-genai writes them.
LENGTHS = """one = Constant<value=int64 {1}>()  axes = Constant<value=int64[1] {1}>()
    count = ReduceSum<keepdims=0>(mask, axes)  last = Sub(count, one)  ends = Cast<to=6>(last)
    shape = Shape(mask)  width = Gather(shape, one)  total = Cast<to=6>(width) """
ROTARY = {"cos": normal(40, 8), "sin": normal(40, 8)}


def step(length, held, totals):
    batch = len(totals)
    given = {"q": normal(batch, length, 64), "k": normal(batch, length, 32), "v": normal(batch, length, 32)}
    given |= {name: normal(batch, 2, held, 16) for name in ("pk", "pv")}
    return given | {"mask": (np.arange(max(totals)) < np.array(totals)[:, None]).astype(np.int64)}


def grouped(attributes="", operands="q, k, v", rest=""):
    node = f"ms.GroupQueryAttention<num_heads=4, kv_num_heads=2 {attributes}>({operands}, pk, pv, ends, total {rest})"
    return f"{LENGTHS} packed = Concat<axis=2>(q, k, v)  y, K, V = {node}"


STEPS = {
    "padded prompts": (5, 0, [5, 3, 1]),
    "a token after different pasts": (1, 6, [7, 3, 5]),
    "a second prompt": (5, 6, [11]),
    "a cache with room to spare": (1, 9, [4, 7, 2]),
}
GROUPED = {
    "plain": grouped(),
    "packed and rotary": grouped(", do_rotary=1, scale=0.2", 'packed, "", ""', ", cos, sin"),
    "windowed": grouped(", local_window_size=3, softcap=2.0, do_rotary=1, rotary_interleaved=1", rest=", cos, sin"),
    "smooth": grouped(", smooth_softmax=1"),
    "with sinks": grouped(rest=', "", "", "", "", sinks'),
    "both ways": grouped(", causal=0"),
}


@pytest.mark.parametrize("kind", GROUPED)
def test_group_query_attention(kind):
    """One program serves every step. What lies in the padding is not specified."""
    model = model_of(GROUPED[kind], step(5, 6, [11] * 3), 17, "y, K, V", (3, 5, 6, 11), **ROTARY, sinks=normal(4))
    program = oc.compile(model, reference=kind != "windowed")
    for length, held, totals in STEPS.values():
        given = step(length, held, totals)
        got, wanted = program(**given), run_onnxruntime(model, given)
        assert np.isfinite(got["y"]).all()
        assert got["K"].shape == wanted["K"].shape
        for row, total in enumerate(totals):
            for name in got:
                assert_close(got[name][row, ..., :total, :], wanted[name][row, ..., :total, :])
    assert program(**{name: x[:0] for name, x in given.items()})["y"].shape == (0, 1, 64)


@pytest.mark.parametrize(("length", "held"), [(5, 0), (1, 6), (3, 4)])
def test_group_query_attention_with_positions_and_a_bias(length, held):
    given = step(length, held, [length + held])
    given |= {"at": 7 + np.arange(length)[None], "bias": normal(1, 4, length, length + held)}
    compare(grouped(", do_rotary=1", rest=", cos, sin, at, bias"), given, outputs="y, K, V", **ROTARY)


@pytest.mark.parametrize("held", [6, 9])
def test_lengths_that_are_inputs_size_the_cache_and_are_checked_at_each_call(held):
    given = step(1, held, [7]) | {"ends": i32(6), "total": np.array(7, np.int32)}
    model = model_of(grouped().removeprefix(LENGTHS), given, outputs="y, K, V")
    program = oc.compile(model, reference=True)
    got, wanted = program(**given), run_onnxruntime(model, given)
    assert_close(got["y"], wanted["y"])
    assert got["K"].shape == wanted["K"].shape
    with pytest.raises(oc.InputError, match="seqlens_k that lies outside its cache"):
        program(**given | {"ends": i32(held + 1)})


@pytest.mark.parametrize("kind", ["windowed", "with sinks"])
def test_gradients_reach_new_tokens_and_the_past(kind):
    """Along a random direction, against differences of ONNX Runtime's results."""
    given = step(1, 6, [7, 3])
    mask = {"mask": given.pop("mask")}
    given["sinks"], direction = normal(4), {name: normal(*x.shape) for name, x in given.items()}
    body = GROUPED[kind] + " squares = Mul(y, y)  loss = ReduceSum<keepdims=0>(squares)"

    def model(distance):
        moved = {name: x + distance * direction.get(name, 0) for name, x in given.items()}
        return model_of(body, mask, outputs="loss", **moved, **ROTARY)

    got = oc.compile(model(0), wrt=list(direction))(**mask)
    slope = sum((got[f"grad.{name}"] * x).sum() for name, x in direction.items())
    after, before = (run_onnxruntime(model(distance), mask)["loss"] for distance in (2e-3, -2e-3))
    assert slope == pytest.approx((after - before) / 4e-3, rel=5e-3, abs=0.02)


@pytest.mark.slow
def test_long_fused_attention_never_stores_its_scores():
    given = step(2048, 0, [2048]) | {"m": i32(2048)}
    for body in (grouped(), 'y = ms.MultiHeadAttention<num_heads=4>(q, q, q, "", m)'):
        onnx.save(model_of(body, given), "m.onnx")
        summary = json.loads(shell("ocannlc compile m.onnx | ocannlc show --json").stdout)
        assert summary["arena_bytes"] < 4 * 2048 * 2048


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = ms.Attention(x, g)", oc.FormatError, "needs the attribute num_heads"),
        ("y = ms.Attention<num_heads=2.0>(x, g)", oc.FormatError, "num_heads must be INT"),
        ("y = ms.BiasGelu(x)", oc.FormatError, "an input that it needs is left out"),
        ("y = ms.MultiHeadAttention<num_heads=0>(x, x, x)", oc.ShapeError, "at least one head"),
        ("y = ms.MultiHeadAttention<num_heads=5>(x, x, x)", oc.ShapeError, "12"),
        ("y = ms.Gelu(x, x)", oc.UnsupportedError, "its input 'x' is not supported"),
        ("z, y = ms.Gelu(x)", oc.UnsupportedError, "its output 'y' is not supported"),
        ("y = ms.Attention<num_heads=2, do_rotary=1>(x, g)", oc.UnsupportedError, "do_rotary=1 is not supported"),
        ('y = ms.FusedConv<activation="Clip">(x, x)', oc.FormatError, "must give Clip's min and max"),
    ],
)
def test_a_wrong_fused_node_is_named(body, error, message):
    with pytest.raises(error, match=message):
        ours(body, TOKENS, 17, **VECTORS)


def test_every_operator_without_a_schema_is_tested():
    files = Path(__file__), Path(__file__).with_name("test_onnx_quantized.py")
    text = "".join(map(Path.read_text, files)).replace("ms.", "com.microsoft.")
    foreign = [name for name in SUPPORTED if not onnx.defs.has(*name.rpartition(".")[::-2])]
    assert [name for name in foreign if f"= {name}" not in text and f'"{name}' not in text] == []
