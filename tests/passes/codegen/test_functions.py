"""The scalar functions in generated code, at their edges and in ulps."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.functions import FUNCTIONS
from ocannlc.formats.ir.graph import Pointwise
from ocannlc.formats.tensors.arrays import is_float
from ocannlc.lang.tensor import make, pointwise
from tests.support import TARGETS, both_ways

EXACT = {
    "exp": (np.exp, 1.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 2),
    "sin": (np.sin, 0.6),
    "cos": (np.cos, 0.6),
    "erf": (np.vectorize(math.erf), 2),
    "sigmoid": (lambda x: np.where(x < -87, 0, 1 / (1 + np.exp(-x))), 3),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", EXACT)
def test_error_in_ulps(name, target):
    exact, most = EXACT[name]
    every_magnitude = np.arange(0, 1 << 32, 20011, np.uint32).view(np.float32)
    x = np.concatenate(
        [every_magnitude, np.linspace(-110, 110, 200_001, dtype="f4"), np.float32([np.inf, -np.inf, -1])]
    )
    x = x[~((x > -89) & (x < -87))] if name == "sigmoid" else x
    got = oc.compile(pointwise(name, oc.input("x", len(x))), set={"cpu.target": target})(x=x)["out"]
    with np.errstate(all="ignore"):
        wanted = exact(x.astype(np.float64))
        rounded = wanted.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert np.max(np.abs(got[finite] - wanted[finite]) / np.spacing(np.abs(rounded[finite]))) <= most


def test_sine_and_cosine_hold_near_their_zeros_in_every_binade():
    """Candidates are the numerators of the convergents of pi / 2, which come as close as numbers of their size can."""
    half_pi = 2 * sum(Fraction((-1) ** n, (2 * n + 1) * base ** (2 * n + 1)) for base in (2, 3) for n in range(150))
    scales = [Fraction(2) ** exponent for exponent in range(-23, 105)]
    nearest = (
        (scale / half_pi).limit_denominator(1 << bits).denominator * scale for scale in scales for bits in (22, 24)
    )
    x, tensor = np.float32(list(map(float, nearest))), oc.input("x", 2 * len(scales))
    got = oc.compile({"sin": oc.sin(tensor), "cos": oc.cos(tensor)})(x=x)
    for name, values in got.items():
        wanted = EXACT[name][0](x.astype("f8"))
        assert np.abs(wanted).min() < 1e-8
        assert np.max(np.abs(values - wanted) / np.spacing(np.abs(wanted).astype("f4"))) <= 0.6


@pytest.mark.parametrize("target", TARGETS)
@np.errstate(all="ignore")
def test_pow_in_ulps_and_at_its_special_cases(target):
    draw = np.random.default_rng(0)
    bases = np.concatenate([draw.integers(1, 0x7F800000, 50_000, "u4").view("f4"), draw.uniform(0.99, 1.01, 50_000)])
    exponents = draw.uniform(-155, 130, len(bases)) / np.log2(bases)
    special = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.0**24 - 1, 1e30, -1e30, 1e-45, np.inf, -np.inf, np.nan]
    x, y = np.concatenate([[bases, exponents], np.transpose(list(itertools.product(special, repeat=2)))], 1).astype(
        "f4"
    )
    model = pointwise("pow", oc.input("x", len(x)), oc.input("y", len(y)))
    got = oc.compile(model, set={"cpu.target": target})(x=x, y=y)["out"]
    wanted = np.array([np.float64(a) ** np.float64(b) for a, b in zip(x, y, strict=True)])
    rounded = wanted.astype("f4")
    finite, numbers = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(rounded[numbers]))
    assert np.max(np.abs(got[finite] - wanted[finite]) / np.spacing(np.abs(rounded[finite]))) <= 0.6


@np.errstate(over="ignore")
def edges(dtype):
    if dtype.is_float:
        return np.array([0.0, -0.0, 1, -1, 2.5, -3.5, 300.75, -3e9, 2.0**63, np.inf, -np.inf, np.nan], dtype.numpy)
    return np.array([dtype.convert(v) for v in (0, 1, -1, 2, -7, 9, 64, dtype.lowest, dtype.highest)], dtype.numpy)


@pytest.mark.parametrize("dtype", DType)
def test_every_function_and_cast_is_defined_on_every_operand(dtype):
    a, b = map(np.array, zip(*itertools.product(edges(dtype), repeat=2), strict=True))
    x, y = oc.input("a", len(a), dtype), oc.input("b", len(b), dtype)
    outputs = {f"to {other}": oc.cast(x, other) for other in DType}
    for name, (arity, allowed) in FUNCTIONS.items():
        if dtype in allowed and name not in ("cast", "bitcast", "where"):
            result = DType.BOOL if name in ("eq", "ne", "lt", "le") else dtype
            outputs[name] = make(Pointwise(name, (x.ref, y.ref)[:arity]), result, (x, y))
    native, reference = both_ways(outputs, {"a": a, "b": b})
    for name, wanted in reference.items():
        assert native[name].dtype == wanted.dtype
        if is_float(wanted):
            np.testing.assert_allclose(native[name].astype("f8"), wanted.astype("f8"), rtol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(native[name], wanted, err_msg=name)


@pytest.mark.parametrize("length", [3, 16, 19, 67])
def test_a_nan_wins_a_max_wherever_it_stands(length):
    x = np.where(np.eye(length, dtype=bool), np.nan, -1.0).astype(np.float32)
    x[1, 1] = -2
    tensor = oc.input("x", f"{length},{length}")
    got = oc.compile({"rows": oc.einmax("ij=>i", tensor), "columns": oc.einmax("ij=>j", tensor)})(x=x)
    np.testing.assert_equal(got, {"rows": x.max(1), "columns": x.max(0)})


@pytest.mark.parametrize("length", [1 << 22, 3_000_017])
def test_a_long_sum_does_not_drift(length):
    x = oc.input("x", length)
    got = oc.compile({"sum": oc.einsum("i=>", x), "dot": oc.einsum("i;i=>", x, x)})(x=np.full(length, 0.1, "f4"))
    np.testing.assert_allclose([got["sum"], got["dot"]], [0.1 * length, 0.01 * length], rtol=1e-5)


def test_a_long_product_is_cut_into_chunks_that_add_up():
    a, b = (
        np.random.default_rng(seed).integers(-3, 4, shape).astype("f4")
        for seed, shape in enumerate([(9, 4099), (4099, 37)])
    )
    product = oc.einsum("ik;kj=>ij", oc.input("a", "9,4099"), oc.param("b", b))
    np.testing.assert_array_equal(oc.compile(product)(a=a)["out"], a @ b)


def test_a_product_rounds_alike_at_each_use():
    x = oc.input("x", "2|19") * 0.37
    values = np.random.default_rng(0).integers(-9, 9, (2, 19)).astype("f4") * 1e11
    assert oc.compile(oc.einmax("i=>", x - oc.einmax("i=>", x)))(x=values)["out"].tolist() == [0, 0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("channels", [2, 4, 6, 12])
def test_a_guarded_load_that_spans_two_registers_reads_nothing_outside(channels, target):
    padded = oc.einsum("h, w, c => 1^h^1, 1^w^1, c", oc.input("x", f"9,9,{channels}", "f64"))
    x = np.arange(1.0, 1 + 81 * channels).reshape(9, 9, channels)
    got = oc.compile(oc.cast(padded, "f32"), set={"cpu.target": target})(x=x)["out"]
    np.testing.assert_array_equal(got, np.pad(x, ((1, 1), (1, 1), (0, 0))))


@pytest.mark.parametrize("target", TARGETS)
def test_a_power_has_the_same_bits_whatever_its_neighbours_are(target):
    """Vectors whose powers are all normal take a short cut."""
    program = oc.compile(oc.exp(oc.input("x", "2|40000") - oc.input("shift", "2|")), set={"cpu.target": target})
    x = np.tile(np.linspace(-86.9, 86.9, 40_000, dtype="f4"), (2, 1))
    x[1, ::4] = -100
    calm, disturbed = program(x=x, shift=np.zeros(2))["out"]
    np.testing.assert_array_equal(calm[x[1] > -100], disturbed[x[1] > -100])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["i8", "u16", "i32", "u32"])
def test_vectors_of_integers_divide_exactly(dtype, target):
    """Half of the dividends lie right beside a multiple, where a rounded quotient would be off by one."""
    kind, draw = np.iinfo(BY_NAME[dtype].numpy), np.random.default_rng(0)
    a, b = (draw.integers(kind.min, kind.max, 4000, endpoint=True) >> draw.integers(0, n, 4000) for n in (2, kind.bits))
    b[(b == 0) | (b == -1)] = 1
    a[::2] = np.clip(a // b * b + draw.integers(-1, 2, 4000), kind.min, kind.max)[::2]
    x, y = (oc.input(name, 4000, dtype) for name in "ab")
    outputs = {name: make(Pointwise(name, (x.ref, y.ref)), BY_NAME[dtype], (x, y)) for name in ("div", "rem")}
    got = oc.compile(outputs, set={"cpu.target": target})(a=a.astype(kind.dtype), b=b.astype(kind.dtype))
    np.testing.assert_array_equal(got["rem"], np.fmod(a, b))
    np.testing.assert_array_equal(got["div"], (a - np.fmod(a, b)) // b)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", ["f32", "f64"])
def test_casts_to_wide_integers_saturate_at_their_very_ends(source, target):
    ends = np.array([sign * 2.0**bits for sign in (1, -1) for bits in (0, 31, 32, 63, 64)], BY_NAME[source].numpy)
    x = np.concatenate([ends, np.nextafter(ends, 0), np.nextafter(ends, 2 * ends), ends - 0.5])
    given = oc.input("x", len(x), source)
    outputs = {name: oc.cast(given, name) for name in ("i32", "u32", "i64", "u64")}
    for name, got in oc.compile(outputs, set={"cpu.target": target})(x=x).items():
        assert got.tolist() == [min(max(int(cell), BY_NAME[name].lowest), BY_NAME[name].highest) for cell in x]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [1, 2, 3, 7])
def test_rows_that_fold_their_lanes_together_keep_their_own_totals(rows, target):
    x = np.random.default_rng(rows).integers(-999, 999, (rows, 200)).astype("f4")
    given = oc.input("x", f"{rows}|200")
    got = oc.compile(oc.einsum("r|c => r|", given), set={"cpu.target": target})(x=x)["out"]
    np.testing.assert_array_equal(got, x.sum(1))
