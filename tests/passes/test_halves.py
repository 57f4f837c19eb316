"""Conversions of 16-bit floats, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import ocannlc as oc
from tests.support import TARGETS, shell, write

KINDS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


def converted(array, dtype, target):
    program = oc.compile(oc.cast(oc.input("x", len(array), array.dtype.name), dtype), set={"cpu.target": target})
    return program(x=array)["out"]


def assert_same_bits(got, expected):
    assert got.dtype == expected.dtype
    got, expected = (np.where(np.isnan(a.astype("f8")), np.nan, a.astype("f8")).view("u8") for a in (got, expected))
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", KINDS)
@np.errstate(all="ignore")
def test_every_pattern_and_every_rounding_boundary(kind, target):
    patterns = np.arange(1 << 16, dtype="u2").view(KINDS[kind])
    assert_same_bits(converted(patterns, "f32", target), patterns.astype("f4"))
    exact = patterns.astype("f8")
    middles = np.concatenate([(exact[1:] + exact[:-1]) / 2, [65520, -65520, 1e38, 1e-44]])
    for wide in (middles.astype("f4"), middles):
        cases = np.concatenate([exact.astype(wide.dtype), wide, np.nextafter(wide, 0), np.nextafter(wide, 2 * wide)])
        assert_same_bits(converted(cases, kind, target), cases.astype(KINDS[kind]))


@pytest.mark.parametrize("kind", KINDS)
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
