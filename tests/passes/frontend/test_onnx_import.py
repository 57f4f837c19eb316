"""What the importer does beyond single operators: named sizes, files, and mistakes."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc.formats.ir import shaped
from tests.support import assert_close, shell, stages
from tests.support.programs import run_onnxruntime

HEADS = """g (float[batch,length,8] x, float[batch,1,length] mask) => (float[?,?,?] y)
<int64 zero = {0}, int64 one = {1}, int64[2] heads = {2,-1}, int64[1] start = {0}> {
    shape = Shape(x)
    b = Gather(shape, zero)
    s = Gather(shape, one)
    b1 = Unsqueeze<axes=[0]>(b)
    s1 = Unsqueeze<axes=[0]>(s)
    split = Concat<axis=0>(b1, s1, heads)
    positions = Slice(table, start, s1)
    placed = Add(x, positions)
    q = Reshape(placed, split)
    t = Transpose<perm=[0,2,3,1]>(q)
    m = Unsqueeze<axes=[1]>(mask)
    masked = Add(t, m)
    p = Softmax<axis=2>(masked)
    y = Reshape(p, shape)
}"""


def parse(text, opset=20, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in initializers.items())
    return model


def heads():
    return parse(HEADS, 11, table=np.random.default_rng(0).standard_normal((64, 8), np.float32))


def inputs(batch, length):
    draw = np.random.default_rng(1).standard_normal
    return {"x": draw((batch, length, 8), np.float32), "mask": draw((batch, 1, length), np.float32)}


def test_named_sizes_make_variants_that_share_their_weights():
    program = oc.compile(heads(), dims={"batch": [1, 3], "length": [1, 29]})
    for batch, length in ((1, 1), (3, 29), (1, 29), (3, 1)):
        assert_close(program(**inputs(batch, length))["y"], run_onnxruntime(heads(), inputs(batch, length))["y"])
    assert list(program.weights) == ["table"]
    with pytest.raises(oc.InputError, match=r"(?s)no variant takes.*batch=3,length=29 takes"):
        program(**inputs(2, 29))


def test_shape_arithmetic_is_folded_away():
    (entry,) = stages(heads(), {"batch": [3], "length": [29]})[0][1].program.entries
    assert all(node.dtype.is_float for node in entry.nodes)
    assert not any(isinstance(node.operation, shaped.Gather | shaped.Concat) for node in entry.nodes)


def test_a_size_that_does_not_fit_names_the_node():
    with pytest.raises(
        oc.ShapeError, match=r"(?s)sizes 65 and 64 conflict.*the Add node placed.*the Slice node positions"
    ):
        oc.compile(heads(), dims={"batch": 1, "length": 65})


def test_a_model_becomes_part_of_another():
    x, mask = oc.input("tokens", "3,5|8"), oc.input("mask", "3,1,5")
    pooled = oc.einsum("bsd => b|d", oc.from_onnx(heads(), x=2 * x, mask=mask)["y"])
    given = inputs(3, 5)
    wanted = run_onnxruntime(heads(), given | {"x": 2 * given["x"]})["y"].sum(1)
    assert_close(oc.compile(pooled)(tokens=given["x"], mask=given["mask"])["out"], wanted)


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_named_by_file_and_digest(external):
    Path("models").mkdir()
    onnx.save(heads(), "models/m.onnx", save_as_external_data=external, location="m.data")
    np.savez("in.npz", **inputs(2, 7))
    np.savez("want.npz", **run_onnxruntime(heads(), inputs(2, 7)))
    shell("(cd models; ocannlc frontend m.onnx) | ocannlc shapes --dim batch=2 --dim length=7 -o shaped.ocir")
    shell("ocannlc run shaped.ocir --inputs in.npz --expect want.npz")
    holder = Path("models/m.data" if external else "models/m.onnx")
    cells = heads().graph.initializer[-1].raw_data
    holder.write_bytes(holder.read_bytes().replace(cells, cells[::-1]))
    assert "the weight table has changed" in shell("ocannlc run shaped.ocir --inputs in.npz", 2).stderr


@pytest.mark.parametrize("location", ["../elsewhere.data", "link.data", "absolute"])
def test_external_data_stays_inside_the_models_folder(location):
    Path("models").mkdir()
    onnx.save(model := heads(), "models/m.onnx", save_as_external_data=True, location="m.data")
    outside = Path("models/m.data").rename("elsewhere.data").absolute()
    Path("models/link.data").symlink_to(outside)
    model.graph.initializer[-1].external_data[0].value = str(outside) if location == "absolute" else location
    Path("models/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(oc.InputError, match="outside the model's folder"):
        oc.compile("models/m.onnx")


def test_empty_axes_and_outputs_that_alias():
    model = parse("""g (float[3,0] a, float[0,5] b, float[3,5] c)
        => (float[3,5] y, float[0,5] e, float[3,5] c, float[3,5] d) {
        m = MatMul(a, b)  y = Add(m, c)  e = Relu(b)  d = Identity(y) }""")
    c = np.arange(15, dtype=np.float32).reshape(3, 5)
    got = oc.compile(model)(a=np.ones((3, 0)), b=np.ones((0, 5)), c=c)
    np.testing.assert_equal(got, {"y": c, "e": np.ones((0, 5)), "c": c, "d": c})
    assert not np.shares_memory(got["c"], c)


def test_an_index_is_checked_even_where_fusion_never_reads_it():
    model = parse("""g (float[5] x, int64[4] i) => (float[1] y) <int64[1] a = {0}, int64[1] b = {1}> {
        all = Gather(x, i)  y = Slice(all, a, b) }""")
    program = oc.compile(model)
    assert program(x=np.arange(5), i=[-5, 0, 4, -1])["y"] == 0
    with pytest.raises(oc.InputError, match="the index -6 is out of range: the Gather node all takes -5 to 4"):
        program(x=np.arange(5), i=[0, 0, 0, -6])


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = Unsqueeze(x, shape)", oc.UnsupportedError, "known only at run time"),
        ("y = MatMul(x, x)", oc.ShapeError, "the MatMul node y: sizes 3 and 2 must be equal"),
        ("y = Add(x, shape)", oc.InputError, "operands of one type"),
        ("y = Add(x, absent)", oc.FormatError, "'absent' is not an input"),
        ("y = Softmax<axis=2>(x)", oc.ShapeError, "no axis 2"),
        ("y = Softmax<sharpness=2>(x)", oc.FormatError, "sharpness"),
        ('y = Concat<axis=0>(x, "", x)', oc.FormatError, "an input that it needs is left out"),
        ("y = ai.onnx.Add(x)", oc.FormatError, "input size 1"),
        ("y = Cast<to=8>(x)", oc.UnsupportedError, "STRING"),
        ("s = Constant<value_ints=[4,2]>() y = Reshape(x, s)", oc.ShapeError, "cannot be reshaped"),
    ],
)
def test_a_wrong_node_is_named(body, error, message):
    with pytest.raises(error, match=message):
        oc.compile(parse(f"g (float[2,3] x, int64[2] shape) => (float[?] y) {{ {body} }}"))


VALID_CEIL = 'kernel_shape=[2], ceil_mode=1, auto_pad="VALID"'
SPATIAL = "g (float[1,2,5] x, float[2,2,3] w, float[1,2] row, float[2,2] square) => (float[?] y) {{ {} }}"


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (f"y = MaxPool<{VALID_CEIL}, strides=[2]>(x)", oc.UnsupportedError, "disagree on ceil_mode"),
        ("a = Constant<value=int64[0] {}>() y = Squeeze(x, a)", oc.UnsupportedError, "empty list of axes"),
        ("y = AveragePool<kernel_shape=[-1], pads=[1,0]>(x)", oc.ShapeError, "must be at least 1"),
        ("y = MaxPool<kernel_shape=[0]>(x)", oc.ShapeError, "must be at least 1"),
        ("y = MaxPool<kernel_shape=[6]>(x)", oc.ShapeError, "larger than the padded input"),
        ("y = Conv<dilations=[3]>(x, w)", oc.ShapeError, "larger than the padded input"),
        ("y = Conv<group=2>(x, w)", oc.ShapeError, "has 2 channels, and its weights with group=2 need 4"),
        ("y = ConvTranspose(w, x)", oc.ShapeError, "has 2 channels, and its weights with group=1 need 1"),
        ("y = ConvTranspose<group=0>(x, w)", oc.ShapeError, "group must be at least 1"),
        ("a = Constant<value_ints=[1]>() y = Squeeze(x, a)", oc.ShapeError, "the axis 1 has size 2"),
        ("e = Constant<value=float[0] {}>() y = ArgMax(e)", oc.ShapeError, "the axis 0 is empty"),
        ("y = Conv<kernel_shape=[2]>(x, w)", oc.ShapeError, "kernel_shape"),
        ("y = Conv<pads=[-1,0]>(x, w)", oc.ShapeError, "must not be negative"),
        ('y = Conv<pads=[1,1], auto_pad="VALID">(x, w)', oc.ShapeError, "must be 0 with auto_pad"),
        ("s = Constant<value_ints=[2,2,1]>() y, z = Split<axis=2>(x, s)", oc.ShapeError, "3 pieces, and has 2"),
        ("y, z = Split<axis=2, num_outputs=3>(x)", oc.ShapeError, "3 pieces, and has 2"),
        ("y = Gemm(row, square, square)", oc.ShapeError, "larger than the result"),
        ("y = PRelu(row, square)", oc.ShapeError, "larger than the result"),
        ("y = LayerNormalization(row, square)", oc.ShapeError, "larger than the result"),
        ("y = Shape(x)", oc.FormatError, "'y' is declared as f32, and is i64"),
    ],
)
def test_an_invalid_or_disputed_use_is_refused(body, error, message):
    with pytest.raises(error, match=message):
        oc.compile(parse(SPATIAL.format(body)))


@pytest.mark.parametrize(
    "body", [f"y = MaxPool<{VALID_CEIL}, strides=[3]>(x)", "a = Constant<value=int64[0] {}>() y = Squeeze(x, a)"]
)
def test_a_disputed_use_is_accepted_where_both_readings_agree(body):
    model, given = parse(f"g (float[2,2,5] x) => (float[?,?,?] y) {{ {body} }}"), {"x": inputs(2, 2)["x"][..., :5]}
    assert_close(oc.compile(model)(**given)["y"], run_onnxruntime(model, given)["y"])


def test_a_kernel_must_fit_a_named_size():
    with pytest.raises(oc.ShapeError, match="larger than the padded input"):
        oc.compile(parse("g (float[1,2,n] x, float[2,2,3] w) => (float[?] y) { y = Conv(x, w) }"), dims={"n": 2})


def test_every_unsupported_use_is_listed_at_once():
    model = parse("""g (float[1,1,3] x, complex128[3] z, int64[1] shape) => (float[?] y) {
        a = ImageDecoder(x)  b = Cast<to=14>(a)  c = Cast<to=14>(b)
        d = Cast<to=8>(c)  e = Squeeze(x, shape)  f = Relu(e)  y = ImageDecoder(f) }""")
    with pytest.raises(oc.UnsupportedError) as raised:
        oc.compile(model)
    assert str(raised.value).split("; ") == [
        "the model uses operators that are not supported: ImageDecoder (2 nodes)",
        "the input z: the element type COMPLEX128 is not supported",
        "the Cast node b and 1 more: the element type COMPLEX64 is not supported",
        "the Cast node d: the element type STRING is not supported",
        "the Squeeze node e: it takes an axis or a step from data that is known only at run time",
    ]


@pytest.mark.parametrize("name", [b"mask", b"batch", b"table", b"placed", b"Softmax", b"perm"])
def test_a_name_that_is_not_utf8_is_damage(name):
    Path("m.onnx").write_bytes(heads().SerializeToString().replace(name, b"\xff" + name[1:]))
    with pytest.raises(oc.FormatError, match="is not UTF-8"):
        oc.compile("m.onnx")


@pytest.mark.slow
def test_minilm_with_padded_rows_matches_onnxruntime():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    mask = (np.arange(29) < np.array([[29], [11], [3]])).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
    np.savez("in.npz", **given)
    np.savez("want.npz", **run_onnxruntime(path, given))
    done = shell(
        f"ocannlc frontend '{path}' | ocannlc shapes --dim batch_size=3 --dim sequence_length=29 | ocannlc lower |"
        "ocannlc schedule | ocannlc codegen | ocannlc run --inputs in.npz --expect want.npz --rtol 1e-3 --atol 1e-4"
    )
    assert "last_hidden_state as expected" in done.stderr
