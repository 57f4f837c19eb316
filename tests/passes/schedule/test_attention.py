"""Long attention takes memory linear in its length, however it is spelled."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.indexing.symbolic import value_at
from tests.support import assert_close, shell, write

HEADER = """
<ir_version: 10, opset_import: ["": 23]>
m (float[batch, 2, length, 8] q, float[batch, 2, length, 8] k, float[batch, 2, length, 8] v,
   bool[batch, 1, 1, length] real) => (float[batch, 2, length, 8] y)
   <float zero = {0}, float least = {-3e38}, int64[1] third = {2}, int64 start = {0}, int64 step = {1},
    int64[1] front = {0}, int64[1] last = {-1}, int64[2] column = {-1, 1}, int64[8] one_more = {0, 0, 0, 0, 0, 0, 0, 1}>
"""
SCORES = "keys = Transpose<perm = [0, 1, 3, 2]>(k)\nscores = MatMul(q, keys)\n"
MIXED = "\nweights = Softmax(masked)\ny = MatMul(weights, v)"
GRAPHS = {
    "operator": "y = Attention<is_causal = 1>(q, k, v, real)",
    "added": SCORES + "bias = Where(real, zero, least)\nmasked = Add(scores, bias)" + MIXED,
    "triangle": SCORES
    + """shape = Shape<start = 2>(scores)
    ones = ConstantOfShape<value = bool[1] {1}>(shape)
    earlier = Trilu<upper = 0>(ones)
    seen = And(earlier, real)
    masked = Where(seen, scores, least)"""
    + MIXED,
    # As with attention sinks, a row has a further score that the product leaves out.
    "longer": SCORES
    + """shown = Where(real, scores, least)
    longer = Pad(shown, one_more, least)
    shares = Softmax(longer)
    weights = Slice(shares, front, last, last)
    y = MatMul(weights, v)""",
    # PyTorch's `mask[:, :] = triangle`.
    "assigned": SCORES
    + """shape = Shape<start = 2>(scores)
    ones = ConstantOfShape<value = bool[1] {1}>(shape)
    earlier = Trilu<upper = 0>(ones)
    count = Gather(shape, start)
    along = Range(start, count, step)
    down = Reshape(along, column)
    rows = Expand(down, shape)
    columns = Expand(along, shape)
    first = Unsqueeze(rows, last)
    second = Unsqueeze(columns, last)
    tuples = Concat<axis = -1>(first, second)
    mask = ScatterND(ones, tuples, earlier)
    seen = And(mask, real)
    masked = Where(seen, scores, least)"""
    + MIXED,
}
LAYERS = """
import ocannlc as oc
from ocannlc import nn


def main():
    x, real = oc.input("x", "length|16"), oc.input("real", "|length->", dtype="bool")
    x = x + nn.multi_head_attention(x, "first", 2, 8, causal=True, rotary=True)
    return {"loss": nn.mean(nn.multi_head_attention(x, "second", 2, 8, mask=real) ** 2)}
"""


def saved(folder, spelling):
    if spelling not in GRAPHS:
        return write(folder / "model.py", LAYERS)
    onnx.save(onnx.parser.parse_model(f"{HEADER}{{\n{GRAPHS[spelling]}\n}}"), folder / "model.onnx")
    return folder / "model.onnx"


def scheduled(path, dims, options):
    settings = resolve(Request({"threads": 2, **options}, None, None, "x"), (), running=True)
    shaped = driver.shapes(driver.frontend(str(path), settings, {}, None), settings, dims)
    return driver.schedule(driver.lower(driver.grad_if_asked(shaped, settings, ()), settings), settings).program


def memory(program, length):
    sizes = (entry.transient_bytes(2) + entry.bytes_in("constant") for entry in program.entries)
    return max(value_at(size, {"batch": 1, "length": length}) for size in sizes)


@pytest.mark.parametrize("is_free", [True, False])
@pytest.mark.parametrize("spelling", [*GRAPHS, "layers", "training"])
def test_ten_times_the_length_takes_about_ten_times_the_memory(tmp_path, spelling, is_free):
    path, options = saved(tmp_path, spelling), {"train.optimizer": "sgd"} if spelling == "training" else {}
    lengths = (4099, 40990)
    programs = (
        [scheduled(path, {}, options)] * 2 if is_free else [scheduled(path, {"length": [n]}, options) for n in lengths]
    )
    short, long = map(memory, programs, lengths)
    # Two threads, each with four squares of two heads of 96 rows of f32. A byte for each pair is over six times this.
    assert long < 2 * 4 * 2 * 96 * 4 * lengths[1]
    # At a fixed length, the search may choose other tasks.
    assert not is_free or long <= 10.1 * short


def test_a_lock_file_replays_long_attention(tmp_path):
    saved(tmp_path, "operator")
    steps = "ocannlc frontend model.onnx | ocannlc shapes | ocannlc lower | ocannlc schedule --lock team.lock"
    shown = [shell(f"{steps} {option} | ocannlc show").stdout for option in ("", "--locked")]
    kernels = [[line for line in text.splitlines() if "kernel(" in line or "scratch" in line] for text in shown]
    assert kernels[0] and kernels[0] == kernels[1]


@pytest.mark.parametrize("spelling", GRAPHS)
def test_each_spelling_gives_attention(tmp_path, spelling):
    program, draw = oc.compile(saved(tmp_path, spelling)), np.random.default_rng(0)
    for batch, length in [(1, 1), (3, 50), (2, 301)]:
        q, k, v = draw.standard_normal((3, batch, 2, length, 8), np.float32)
        real = np.arange(length) <= draw.integers(length, size=(batch, 1, 1, 1))
        seen = real & (np.tri(length, dtype=bool) | (spelling in ("added", "longer")))
        scores = q.astype(float) @ k.swapaxes(2, 3) / (8**0.5 if spelling == "operator" else 1)
        weights = np.exp(scores) * seen
        assert_close(program(q=q, k=k, v=v, real=real)["y"], weights / weights.sum(3, keepdims=True) @ v)


def test_powers_that_vanish_hide_no_nan(tmp_path):
    program, draw = oc.compile(saved(tmp_path, "added")), np.random.default_rng(0)
    q, k, v = draw.standard_normal((3, 1, 2, 200, 8), np.float32)
    # One key takes all the weight, so whole tiles of the others are zero.
    q[..., 0], k[..., 0], k[..., 3, 0], real = 1, 0, 500, np.ones((1, 1, 1, 200), bool)
    k[0, 1, 150, 1] = np.nan
    y = program(q=q, k=k, v=v, real=real)["y"]
    np.testing.assert_array_equal(y[0, 0], np.broadcast_to(v[0, 0, 3], (200, 8)))
    assert np.isnan(y[0, 1]).all()


@pytest.mark.parametrize("size", [3e38, 1e-35])
def test_a_mean_of_extreme_values_is_right(tmp_path, size):
    q, real = np.zeros((1, 2, 300, 8), np.float32), np.ones((1, 1, 1, 300), bool)
    y = oc.compile(saved(tmp_path, "added"))(q=q, k=q, v=q + size, real=real)["y"]
    np.testing.assert_allclose(y, size, 1e-5)


def test_the_examples_of_a_free_batch_stay_apart():
    def compiled(**options):
        x = oc.input("x", "batch,length|24")
        x = x + nn.multi_head_attention(x, "attention", 3, 8, causal=True)
        return oc.compile({"y": nn.linear(oc.tanh(nn.linear(x, "wide", 40)), "narrow", 5)}, **options)

    program, reference = compiled(), compiled(reference=True)
    for batch, length in [(1, 1), (7, 1), (5, 13), (2, 263), (0, 4), (4, 0)]:
        x = np.random.default_rng(length).standard_normal((batch, length, 24), np.float32)
        assert_close(program(x=x)["y"], reference(x=x)["y"])


@pytest.mark.parametrize("dims", [{}, {"length": 1031}])
def test_gradients_from_recomputed_scores_are_the_references(dims):
    def gradients(**options):
        y = nn.multi_head_attention(oc.input("x", "length|8"), "attention", 2, 4, causal=True, bias=False)
        return oc.compile({"loss": oc.einsum("...|... =>", y * y)}, of="loss", dims=dims, **options)

    x = np.random.default_rng(0).standard_normal((dims.get("length", 211), 8), np.float32)
    got, wanted = gradients()(x=x), gradients(reference=True)(x=x)
    assert len(wanted) > 4
    for name in wanted:
        assert_close(got[name], wanted[name], 1e-4)
