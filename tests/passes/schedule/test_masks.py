"""Attention skips what its mask hides, whatever form the mask takes."""

import io
import math
import random

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.check.comparison import Tolerance
from ocannlc.check.divergence import checked_call
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.config.settings import Request, resolve
from tests.support import assert_close, shell, stages, write
from tests.support.schedules import edited

LENGTH = 75
AHEAD = np.arange(LENGTH) - np.arange(LENGTH)[:, None]
MASKS = {
    "causal": AHEAD <= 0,
    "a sliding window": (AHEAD <= 0) & (AHEAD > -20),
    "padding": np.broadcast_to(np.arange(LENGTH) < 41, AHEAD.shape),
    "one stray cell": (AHEAD <= 0) | (AHEAD == LENGTH - 1),
    "empty rows": (AHEAD < -3) & (np.arange(LENGTH)[:, None] != 50),
    "nothing hidden": AHEAD < LENGTH,
}


def attention(hide):
    q, k, v = (oc.param(name, output=(2, LENGTH, 20)) for name in "qkv")
    mask = oc.input("mask", f"{LENGTH},{LENGTH}", dtype="bool")
    # Otherwise the scores would be constants.
    q = q + oc.einsum("st => s0", oc.where(mask, 0.01, 0.0))
    scores = hide(oc.einsum("hsd; htd => hst", q, k) * 3.0, mask)
    y = oc.einsum("hst; htd => hsd", nn.softmax(scores, "..., t"), v)
    return {"y": y, "loss": oc.einsum("... =>", y * y)}


HIDING = {
    "chosen": lambda scores, mask: oc.where(mask, scores, -math.inf),
    "added": lambda scores, mask: scores + oc.where(mask, 0.0, float(np.finfo("f4").min)),
    "too mild to hide": lambda scores, mask: scores + oc.where(mask, 0.0, -2.0),
}


@pytest.mark.parametrize("hiding", HIDING)
def test_any_mask_gives_the_references_values_and_gradients(hiding):
    programs = [oc.compile(attention(HIDING[hiding]), of="loss", reference=reference) for reference in (False, True)]
    for mask in MASKS.values():
        got, wanted = (program(mask=mask) for program in programs)
        # An empty row's NaNs reach only the gradients of what it could have seen.
        for name in ["y"] if np.isnan(wanted["y"]).any() else wanted:
            assert_close(got[name], wanted[name])


def test_hidden_values_are_not_read_unless_the_order_is_kept():
    model, values = attention(HIDING["chosen"]), np.ones((2, LENGTH, 20), np.float32)
    values[:, 50:70] = np.nan
    for reorder in (True, False):
        program = oc.compile(model, set={"numerics.reorder": reorder})
        program.weights["v"] = values
        np.testing.assert_allclose(program(mask=MASKS["padding"])["y"], 1 if reorder else np.nan, rtol=1e-5)


def test_every_product_of_a_step_has_a_span_under_any_tiling():
    model = attention(HIDING["added"])
    (_, shaped, *_), settings = stages(model, train_loss="loss")
    unit = driver.schedule(driver.lower(driver.grad_if_asked(shaped, settings, ()), settings), settings)
    spans = [nest.stage.span for _, nest in unit.program.entries[0].nests()]
    assert sum(map(bool, spans)) >= 6
    wanted = oc.compile(model, of="loss", reference=True)(mask=MASKS["a sliding window"])
    for seed in range(3):
        program = driver.runnable(driver.codegen(edited(unit, random.Random(seed)), settings), settings)
        for name, got in program(mask=MASKS["a sliding window"]).items():
            assert_close(got, wanted[name])


def test_spans_pass_through_text():
    write(
        "model.py",
        """
        import ocannlc as oc
        from ocannlc import nn

        def main():
            return nn.multi_head_attention(oc.input("x", "2,50|16"), "attention", 2, 8, causal=True)
        """,
    )
    shell(
        """
        ocannlc frontend model.py | ocannlc shapes | ocannlc lower | ocannlc schedule | ocannlc show > scheduled.txt
        test $(grep -c span= scheduled.txt) = 2
        ocannlc run scheduled.txt --reference --random-inputs -o wanted.npz
        ocannlc codegen scheduled.txt | ocannlc run --random-inputs --expect wanted.npz
        """
    )
    assert "span=[index, first, end]" in shell("sed 's/span=\\[/span=[0, /' scheduled.txt | ocannlc show", 2).stderr


WRITTEN = """ocannlc(format_version=1, stage="affine", passes=[])
with entry("main"):
    a: f32[37, 50] = input("a", "|->37,50")
    b: f32[50, 21] = input("b", "|->50,21")
    p[i0, i1]: f32[37, 21] = {}
    y[i0, i1]: f32[37, 21] = p[0, i1] - 2.0 * p[1, i1]
    output("out", y, f32[37, 21], "|->37,21")
"""


def written(expression):
    return read_unit(io.BytesIO(WRITTEN.format(expression).encode()), "file")


@pytest.mark.parametrize(
    "span", ["k0, 9, 30", "k0 - 20, -11, 9223372036854775807", "49 - k0, 20, 41", "k0 // 3, 3, 10", "i0, -5, 2"]
)
def test_what_a_written_span_skips_is_no_divergence(span):
    settings = resolve(Request({"threads": 1, "schedule.search": "none"}))
    unit = driver.schedule(written(f"dot(a[i0, k0], b[k0, i1], over=[50], span=[{span}])"), settings)
    a, b = np.zeros((37, 50), np.float32), np.arange(50 * 21, dtype=np.float32).reshape(50, 21)
    a[:, 9:30] = np.arange(1, 38)[:, None]
    program = driver.runnable(driver.codegen(unit, settings), settings)
    results, _ = checked_call(program, {"a": a, "b": b}, Tolerance(), None)
    assert_close(results["out"][0], (a[0] - 2 * a[1]) @ b)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("min(a[i0, k0], over=[50], span=[k0, 9, 30])", "only a sum"),
        ("sum(a[i0, k0], over=[50], span=[k0, 9, 30.0])", "two i64 values"),
        ("sum(a[i0, k0], over=[50], span=[k0, 9, cast(a[i0, k0], i64)])", "the same for every term"),
    ],
)
def test_a_span_that_means_nothing_is_refused(expression, reason):
    with pytest.raises(oc.Error, match=reason):
        written(expression)
