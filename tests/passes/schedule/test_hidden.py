"""Long attention writes only the scores that some row needs, and reads no others."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import Request, resolve
from tests.support import assert_close, shell

MASKS = {
    "causal": lambda ahead: ahead <= 0,
    "a sliding window": lambda ahead: (ahead <= 0) & (ahead > -130),
    "the future, and empty rows": lambda ahead: ahead > 200,
    "a window, and a last row that sees all": lambda ahead: (abs(ahead) < 7) | (ahead[:, :1] == ahead.min()),
}


def softmax_and_its_gradients(q, k, v, shown):
    scores = np.where(shown, q @ k.swapaxes(1, 2), -1e35)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    y = weights @ v
    of_weights = 2 * y @ v.swapaxes(1, 2)
    of_scores = shown * weights * (of_weights - (of_weights * weights).sum(-1, keepdims=True))
    return y, of_scores @ k, of_scores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ (2 * y)


@pytest.mark.parametrize(
    ("length", "threads", "bands"),
    [(1043, 2, 1), pytest.param(1043, 4, 2, marks=pytest.mark.slow), ("n", 2, 2)],
)
def test_what_is_skipped_is_never_read(length, threads, bands):
    q, k, v = (oc.input(name, f"2,{length},16") for name in "qkv")
    scores = oc.where(oc.input("shown", f"{length},{length}", "bool"), oc.einsum("hsd; htd => hst", q, k), -1e35)
    y = oc.einsum("hst; htd => hsd", nn.softmax(scores, "..., t"), v)
    settings = resolve(Request({"train.loss": "loss", "threads": threads}))
    unit = driver.frontend({"y": y, "loss": oc.einsum("... =>", y * y)}, settings, {}, None)
    unit = driver.grad(
        driver.shapes(unit, settings, {"n": [range(600, 3000)]} if length == "n" else {}), settings, "qkv"
    )
    unit = driver.schedule(driver.lower(unit, settings), settings)
    nests = [nest for _, nest in unit.program.entries[0].nests()]
    assert sum(nest.tiling.needed is not None for nest in nests) >= 4 * bands
    assert sum(nest.accumulates for nest in nests) == 2 * (bands == 1)
    program, size = driver.native(driver.codegen(unit, settings), settings), 1043
    arrays = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 2, size, 16), np.float32), strict=True))
    program(**arrays, shown=np.ones((size, size), bool))
    for mask in MASKS.values():
        np.frombuffer(program._arena, np.uint8)[:] = 255
        got = program(**arrays, shown=(shown := mask(np.arange(size) - np.arange(size)[:, None])))
        expected = softmax_and_its_gradients(*(x.astype(float) for x in arrays.values()), shown)
        for name, values in zip(("y", "grad.q", "grad.k", "grad.v"), expected, strict=True):
            assert_close(got[name], values, 1e-4)


def test_its_schedule_survives_as_text_and_is_verified():
    with open("model.py", "w") as file:
        file.write(
            "import ocannlc as oc\n\ndef main():\n"
            '    q, shown = oc.input("q", "2,1100,8"), oc.input("shown", "1100,1100", "bool")\n'
            '    p = oc.nn.softmax(oc.where(shown, oc.einsum("hsd; htd => hst", q, q), -1e35), "..., t")\n'
            '    return oc.einsum("hst; htd => hsd", p, q)\n'
        )
    shell("ocannlc frontend model.py | ocannlc shapes | ocannlc lower | ocannlc schedule | ocannlc show > text")
    shell("grep -q needed text; ocannlc show text | cmp - text")
    assert "cannot skip" in shell("""sed 's/needed("i2"/needed("i7"/' text | ocannlc show""", 2).stderr
