"""The random operators. ONNX fixes their distributions, and not their values."""

import numpy as np
import pytest
import torch

import ocannlc as oc
from tests.passes.frontend.test_onnx_import import parse

CELLS = 20_000


def assert_distributed(draws, cumulative):
    """Kolmogorov's test, at a level of 0.001."""
    levels = cumulative(torch.tensor(np.sort(draws.ravel().astype("f8")))).numpy()
    assert abs(levels - (np.arange(draws.size) + 0.5) / draws.size).max() < 1.95 / draws.size**0.5


@pytest.mark.parametrize(
    ("node", "dtype", "distribution"),
    [
        (f"RandomUniform<shape=[2,{CELLS // 2}], low=-1.0, high=3.0>()", "f4", torch.distributions.Uniform(-1, 3)),
        ("RandomUniformLike<dtype=11>(x)", "f8", torch.distributions.Uniform(0, 1)),
        (f"RandomNormal<shape=[{CELLS}], dtype=11>()", "f8", torch.distributions.Normal(0, 1)),
        ("RandomNormalLike<mean=1.0, scale=2.0>(x)", "f2", torch.distributions.Normal(1, 2)),
        ("RandomNormalLike<dtype=1>(x)", "f4", torch.distributions.Normal(0, 1)),
    ],
)
def test_distributions(node, dtype, distribution):
    model = parse(f"g (float16[n] x) => (float[] y) {{ y = {node} }}")
    model.graph.output[0].ClearField("type")
    draws = oc.compile(model, reference=True)(x=np.zeros(CELLS, "f2"))["y"]
    assert (draws.dtype, draws.size) == (dtype, CELLS)
    assert_distributed(draws, distribution.cdf)


def test_each_call_and_each_node_draws_anew_and_seeds_repeat_the_draws():
    model = parse("""g (float[n] x) => (float[n] a, float[n] b, float[n] c, float[n] d, float[n] e) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)
        c = RandomNormalLike<seed=1.0>(x)  d = RandomNormalLike<seed=1.0>(x)  e = RandomNormalLike<seed=2.0>(x) }""")
    program, x = oc.compile(model), np.zeros(CELLS, "f4")
    first, second = program(x=x), program(x=x)
    np.testing.assert_array_equal(first["c"], first["d"])
    np.testing.assert_allclose(oc.compile(model, reference=True)(x=x)["a"], first["a"], atol=1e-5)
    other = oc.compile(model, reference=True, set={"seed": 5})(x=x)
    independent = [draws[name] for draws in (first, second, other) for name in "abce"]
    assert abs(np.corrcoef(independent) - np.eye(12)).max() < 0.03
    assert program(x=x[:0])["a"].shape == (0,)


def test_bernoulli():
    model = parse("g (float[n,4] p) => (bool[n,4] y) { y = Bernoulli<dtype=9>(p) }")
    shares = oc.compile(model, reference=True)(p=np.tile(np.float32([0, 1, 0.1, 0.7]), (CELLS, 1)))["y"].mean(0)
    assert shares[:2].tolist() == [0, 1]
    np.testing.assert_allclose(shares[2:], [0.1, 0.7], atol=0.01)


def test_multinomial():
    model = parse(f"g (float[b,c] x) => (int32[b,{CELLS}] y) {{ y = Multinomial<sample_size={CELLS}>(x) }}")
    chances = np.float32([[0, 0.2, 0, 0.8, 0], [0.5, 0.1, 0.1, 0, 0.3]])
    with np.errstate(divide="ignore"):
        samples = oc.compile(model, reference=True, dims={"c": 5})(x=np.log(chances) + 200)["y"]
    shares = np.array([np.bincount(row, minlength=5) for row in samples]) / CELLS
    np.testing.assert_allclose(shares, chances, atol=0.012)
    assert not shares[chances == 0].any()


def test_dropout_takes_its_mode_and_ratio_at_each_call():
    text = """g (float[n] x, float ratio, bool on) => (float[n] y, bool[n] kept) {
        y, kept = Dropout<seed=3>(x, ratio, on) }"""
    program, x = oc.compile(parse(text), reference=True), np.full(CELLS, 3, "f4")
    for ratio, is_on in ((0.25, True), (0.75, True), (0.75, False)):
        got, share = program(x=x, ratio=ratio, on=is_on), 1 - ratio * is_on
        assert got["kept"].mean() == pytest.approx(share, abs=0.01)
        np.testing.assert_allclose(got["y"], got["kept"] * 3 / share, 1e-6)
