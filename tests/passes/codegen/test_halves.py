"""Conversions of narrow floats, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.ir.dtypes import BY_NAME
from tests.support import TARGETS, shell, write

KINDS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def converted(array, dtype, target):
    program = oc.compile(oc.cast(oc.input("x", len(array), array.dtype.name), dtype), set={"cpu.target": target})
    return program(x=array)["out"]


def every_pattern(kind):
    size = np.dtype(KINDS[kind]).itemsize
    return np.arange(1 << 8 * size, dtype=f"u{size}").view(KINDS[kind])


def boundaries(kind, wide):
    """Every value, every tie with its neighbours, and the tie at which each type overflows."""
    exact = every_pattern(kind).astype("f8")
    edges = np.array([464, 61440, 65520, 2.0**128 - 2.0**119, 1e38, 1e-44, np.inf])
    ties = np.concatenate([(exact[1:] + exact[:-1]) / 2, edges, -edges]).astype(wide)
    return np.concatenate([exact.astype(wide), ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])


def assert_same_bits(got, expected):
    assert got.dtype == expected.dtype
    got, expected = (np.where(np.isnan(a.astype("f8")), np.nan, a.astype("f8")).view("u8") for a in (got, expected))
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", KINDS)
@np.errstate(all="ignore")
def test_every_pattern_and_every_rounding_boundary(kind, target):
    patterns = every_pattern(kind)
    assert_same_bits(converted(patterns, "f32", target), patterns.astype("f4"))
    for wide in ("f4", "f8"):
        cases = boundaries(kind, wide)
        assert_same_bits(converted(cases, kind, target), cases.astype(KINDS[kind]))


@pytest.mark.parametrize("kind", KINDS)
@np.errstate(all="ignore")
def test_constants_round_alike(kind):
    cases = boundaries(kind, "f8")
    cases = cases[:: 1 if len(cases) < 2000 else 13]
    assert_same_bits(np.frombuffer(BY_NAME[kind].pack(cases.tolist()), KINDS[kind]), cases.astype(KINDS[kind]))


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_arithmetic_is_in_f32_and_files_keep_the_values(kind):
    write(
        "model.py",
        f"""
        import ocannlc as oc

        def main():
            x = oc.input("x", "4096", "{kind}")
            return oc.cast(oc.einsum("i=>", x * oc.param("w", 0.5, dtype="{kind}")), "{kind}")
        """,
    )
    np.savez("in.npz", x=np.ones(4096))
    np.savez("want.npz", out=2048.0)
    shell(
        """
        ocannlc frontend model.py | ocannlc show | ocannlc shapes | ocannlc show |
            ocannlc lower | ocannlc show > affine.txt
        ocannlc run affine.txt --inputs in.npz --expect want.npz -o got.safetensors
        ocannlc schedule affine.txt | ocannlc codegen | ocannlc run --inputs in.npz --expect got.safetensors -o got.npz
        ocannlc compile model.py --wrt w | ocannlc bench --seconds 0
        """
    )
    assert np.load("got.npz")["out"] == 2048
