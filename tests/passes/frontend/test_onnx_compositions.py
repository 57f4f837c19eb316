"""What ONNX's node cases leave out: named sizes, long axes, older opsets, extreme arguments and functions."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc.formats.ir import shaped
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close, shell, stages
from tests.support.programs import run_onnxruntime

SIZES = {"n": 2, "h": 7, "w": 10, "long": 4500}


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def compare(inputs, body, opset=20, outputs="float y", **constants):
    """With ONNX Runtime: first with named sizes, and then with the same ones written out."""
    for sizes in ({}, SIZES):
        model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **constants)
        given, dims, draw = {}, {}, np.random.default_rng(0)
        for port in model.graph.output:
            port.type.tensor_type.ClearField("shape")
        for port in model.graph.input:
            for dim in (axes := port.type.tensor_type.shape.dim):
                if dim.dim_param in sizes:
                    dim.dim_value = sizes[dim.dim_param]
                elif dim.dim_param:
                    dims[dim.dim_param] = SIZES[dim.dim_param]
            given[port.name] = draw.standard_normal([dim.dim_value or SIZES[dim.dim_param] for dim in axes], np.float32)
        got = oc.compile(model, dims=dims)(**given)
        for name, wanted in run_onnxruntime(model, given).items():
            assert_close(got[name], wanted)


@pytest.mark.parametrize(
    "attributes",
    [
        "strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]",
        "strides=[3,2], dilations=[2,2], pads=[0,2,1,0], group=2",
        "strides=[4,1], group=4",
        'strides=[2,2], auto_pad="SAME_LOWER"',
        "strides=[2,3], output_shape=[14,30]",
    ],
)
def test_transposed_convolutions(attributes):
    compare("float[n,4,h,w] x, float[4,5,3,4] k", f"y = ConvTranspose<{attributes}>(x, k)", 11)


def test_a_transposed_convolution_is_one_product_and_survives_the_text_form():
    model = parse("g (float[1,4,5] x, float[4,3,2] k) => (float[1,3,10] y) { y = ConvTranspose<strides=[2]>(x, k) }")
    (entry,) = stages(model)[0][1].program.entries
    assert [len(n.operation.operands) for n in entry.nodes if not isinstance(n.operation, shaped.Reshape)] == [2]
    given = {"x": np.arange(20, dtype="f").reshape(1, 4, 5), "k": np.arange(24, dtype="f").reshape(4, 3, 2)}
    onnx.save(model, "m.onnx")
    np.savez("in.npz", **given)
    np.savez("want.npz", **run_onnxruntime(model, given))
    shell("ocannlc frontend m.onnx | ocannlc show | ocannlc shapes | ocannlc run --inputs in.npz --expect want.npz")


@pytest.mark.parametrize("mode", ['mode="nearest"', 'mode="linear"', 'mode="cubic"', 'mode="linear", antialias=1'])
@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric", "align_corners"])
def test_resizing(mode, transform):
    node = f'Resize<{mode}, coordinate_transformation_mode="{transform}">'
    body = f'y = {node}(x, "", scales)  z = {node}(x, "", "", sizes)'
    compare("float[2,3,h,w] x", body, 19, "float y, float z", scales=floats(1, 1, 2, 0.75), sizes=ints(2, 3, 4, 23))


@pytest.mark.parametrize(
    ("operator", "gates"), [("RNN<", 1), ("GRU<", 3), ("GRU<linear_before_reset=1, ", 3), ("LSTM<clip=0.7, ", 4)]
)
def test_recurrent_layers_with_ragged_lengths(operator, gates):
    inputs = (
        f"float[5,n,4] x, float[2,{3 * gates},4] k, float[2,{3 * gates},3] r, float[2,{6 * gates}] b, float[2,n,3] s"
    )
    body = f'y, z = {operator}hidden_size=3, direction="bidirectional">(x, k, r, b, lengths, s)'
    compare(inputs, body, 14, "float y, float z", lengths=np.array([3, 5], np.int32))


@pytest.mark.parametrize(
    ("inputs", "body", "opset", "constants"),
    [
        ("float[n,long] x", "y = CumSum(x, a)", 11, {"a": np.array(1)}),
        ("float[long,3] x", "y = CumSum<reverse=1, exclusive=1>(x, a)", 14, {"a": np.array(0)}),
        ("float[h,w] x", 'y = Pad<mode="reflect">(x, p)', 11, {"p": ints(3, 0, 6, 9)}),
        ("float[h,w] x", 'y = Pad<mode="edge">(x, p)', 13, {"p": ints(3, -2, -1, 12)}),
        ("float[h,w] x", 'y = Pad<mode="wrap">(x, p)', 19, {"p": ints(3, 1, 0, 8)}),
        ("float[n,h,w] x", "y = Hardmax(x)", 11, {}),
        ("float[n,h,w] x", "y = ReduceLogSumExp<axes=[0,2], keepdims=0>(x)", 11, {}),
        ("float[n,h] x", "e = Exp(x)  s = ReduceSum(e, a)  l = Log(s)  y = Add(l, s)", 13, {"a": ints(1)}),
        ("float[n,h] x", "y = ThresholdedRelu<alpha=0.3>(x)", 11, {}),
        ("float[n,8,h,w] x", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', 11, {}),
        ("float[n,3,h,w] x", 'y = Resize<mode="linear">(x, e, e, s)', 11, {"e": floats(), "s": ints(2, 3, 9, 4)}),
        ("float[h,w] x", 'y = Resize(x, "", s)', 13, {"s": floats(1.1, 1.3)}),
        ("float[n,6,h] x, float[3] s, float[3] b", "y = GroupNormalization<num_groups=3>(x, s, b)", 18, {}),
        ("float[h] x, float[1] s", "y = BatchNormalization(x, s, s, s, v)", 15, {"v": floats(2)}),
        ("float[n,h] a, float[w,3] b, float[h,w] c", 'y = Einsum<equation="ij,kl,jk">(a, b, c)', 12, {}),
        ("float[n,1,h,h] a, float[n,3,h] b", 'y = Einsum<equation="...ii,...i->i...">(a, b)', 12, {}),
        ("float[h,w,3] x", "y = GatherND(x, i)", 11, {"i": ints([-1, 2], [3, -10])}),
        ("float[h,w,3] x, float[2,3] u", "y = ScatterND(x, i, u)", 11, {"i": ints([-1, 2], [3, -10])}),
        ("float[h,w] x, float[2,2] u", "y = ScatterElements<axis=1>(x, i, u)", 11, {"i": ints([-1, 2], [3, -10])}),
        ("float[n,4,h,8] q, float[n,2,h,8] k", "y = Attention<is_causal=1>(q, k, k)", 23, {}),
        ("float[n,2,h,8] x, float[n,h,4] c, float[n,h,4] s", "y = RotaryEmbedding(x, c, s)", 23, {}),
        ("float[n,3,h,w] x, float[n,5,6,2] g", 'y = GridSample<padding_mode="reflection">(x, g)', 16, {}),
        ("float[n,3,h,w] x, float[n,5,6,2] g", 'y = GridSample<mode="cubic", padding_mode="border">(x, g)', 20, {}),
        (
            "float[n,3,h,w] x, float[n,5,6,2] g",
            'y = GridSample<mode="nearest", padding_mode="reflection">(x, g)',
            20,
            {},
        ),
    ],
)
def test_with_named_sizes(inputs, body, opset, constants):
    compare(inputs, body, opset, **constants)


@pytest.mark.parametrize("largest", [0, 1])
def test_the_top_of_a_long_axis_with_ties(largest):
    body = f"r = Round(x)  y, i = TopK<axis=0, largest={largest}>(r, k)"
    compare("float[long,n] x", body, 11, "float y, int64 i", k=ints(20))


def test_work_is_linear_in_a_long_axis():
    def points(length):
        model = parse(f"g (float[{length}] x) => (float[?] y) {{ y = CumSum(x, zero) }}", zero=np.array(0))
        (entry,) = stages(model)[0][1].program.entries
        return sum(np.prod(getattr(node.operation, "loops", node.shape), dtype=float) for node in entry.nodes)

    assert points(1_000_000) < 110 * points(10_000)


def test_each_entry_of_an_index_tuple_is_checked():
    program = oc.compile(parse("g (float[3,4] x, int64[1,2] i) => (float[1] y) { y = GatherND(x, i) }"))
    with pytest.raises(oc.InputError, match="the index 4 is out of range"):
        program(x=np.zeros((3, 4)), i=[[0, 4]])


FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in ("Tan", "Sinh", "Cosh", "Expm1")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementary_functions_are_accurate_everywhere(name, kind, dtype):
    near_one = 1 + np.outer([-1, 1], np.logspace(-15, -1, 99)).ravel()
    sizes = np.concatenate([np.logspace(-36, 38, 999), np.linspace(0, 3, 999), near_one, [89.2, 710, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    got = oc.compile(parse(f"g ({kind}[{x.size}] x) => ({kind}[?] y) {{ y = {name}(x) }}", 29))(x=x)["y"]
    with np.errstate(all="ignore"):
        wanted = FUNCTIONS[name](x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(got, wanted, rtol=5 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def with_functions(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20, "own" : 1]> {text}')


OWN = '<domain: "own", opset_import: ["" : 20, "own" : 1]>'


def test_local_functions_take_attributes_and_call_each_other():
    model = with_functions(f"""g (float[4] x) => (float[4] y) {{ a = own.Twice<slope=0.5>(x)  y = own.Leak(a) }}
        {OWN} Leak <alpha: float = 0.25> (x, top) => (y) {{
            a = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(a, "", top) }}
        {OWN} Twice <slope> (x) => (y) {{
            top = Constant<value_float=3.0>()  a = own.Leak<alpha: float = @slope>(x, top)  y = Add(a, a) }}""")
    assert oc.compile(model)(x=[-8, 0, 1, 5])["y"].tolist() == [-2, 0, 2, 6]


def test_a_function_that_calls_itself_is_an_error():
    model = with_functions(f"g (float[4] x) => (float[4] y) {{ y = own.F(x) }} {OWN} F (x) => (y) {{ y = own.F(x) }}")
    with pytest.raises(oc.FormatError, match="recurse"):
        oc.compile(model)


@pytest.mark.parametrize(("most", "wanted"), [(0, 1), (2, 4), (9, 16)])
def test_a_loop_ends_at_its_count_or_its_condition(most, wanted):
    text = """g (float x) => (float y) <bool yes = {1}, int64 three = {3}> {
        y = Loop(most, yes, x) <body = b (int64 i, bool c, float v) => (bool going, float twice) {
            going = Less(i, three)  twice = Add(v, v) }> }"""
    assert oc.compile(parse(text, most=np.array(most)))(x=1)["y"] == wanted


def test_only_the_branch_that_is_taken_must_be_supported():
    text = """g (float[{}] x) => (float[?] y) <int64 three = {{3}}> {{ size = Size(x)  c = Equal(size, three)
        y = If(c) <then_branch = a () => (float[?] t) {{ t = Neg(x) }},
                   else_branch = b () => (float e) {{ e = ImageDecoder(x) }}> }}"""
    assert oc.compile(parse(text.format(3)))(x=[1, 2, 3])["y"].tolist() == [-1, -2, -3]
    with pytest.raises(oc.UnsupportedError, match="not supported: ImageDecoder"):
        oc.compile(parse(text.format(4)))
    # The model is read before a named size is bound, so either branch may be taken.
    with pytest.raises(oc.UnsupportedError, match="not supported: ImageDecoder"):
        oc.compile(parse(text.format("n")), dims={"n": 3})


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("k = Constant<value_ints=[2]>()  y, i = TopK(x, k)", oc.ShapeError, "the TopK node"),
        ('y = Einsum<equation="ab->a">(x)', oc.ShapeError, "does not fit an operand with 3 axes"),
        ('y = Einsum<equation="abc->d">(x)', oc.FormatError, "that no operand has"),
        ('y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, w)', oc.UnsupportedError, "disagree on SAME_UPPER"),
        ("y = Resize(x)", oc.ShapeError, "either 3 scales or as many sizes"),
        ("y = DepthToSpace<blocksize=2>(x)", oc.ShapeError, "has 3 axes, and must have 4"),
    ],
)
def test_limits_and_mistakes_are_named(body, error, message):
    with pytest.raises(error, match=message):
        oc.compile(parse(f"g (float[5000,1,1] x, float[1,1,1] w) => (float[?] y) {{ {body} }}"))


def test_a_scan_follows_its_axes_and_directions():
    body = """y, z = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
        body = b (float[?] before, float[?] row) => (float[?] after, float[?] out) {
            after = Sub(row, before)  out = Mul(after, row) }>(s, x)"""
    compare("float[h] s, float[h,5] x", body, 11, "float y, float z")


def test_a_loop_without_a_condition_ignores_that_of_its_body():
    text = """g (float x) => (float y) <int64 most = {3}> { y = Loop(most, "", x)
        <body = b (int64 i, bool c, float v) => (bool going, float twice) { going = Not(c)  twice = Add(v, v) }> }"""
    assert oc.compile(parse(text))(x=1)["y"] == 8


def test_a_scale_that_keeps_the_shape_still_interpolates():
    text = """g (float[2] x) => (float[2] y) <float[1] scale = {1.25}> {
        y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, "", scale) }"""
    assert_close(oc.compile(parse(text))(x=[0, 5])["y"], floats(0, 4))


def test_an_empty_sequence_keeps_its_initial_state():
    text = """g (float[1,1,1] x) => (float[1,1,1] y) <int32[1] lengths = {0}> {
        all, y = RNN<hidden_size=1>(x, x, x, "", lengths, x) }"""
    assert oc.compile(parse(text))(x=[[[3]]])["y"] == 3
