"""`eval`."""

import json

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from tests.support import assert_close, ocannlc, shell

COUNT, CLASSES = 297, 32


def classifier():
    x, y = oc.input("x", "batch|12"), oc.input("y", "batch|", dtype="i64")
    logits = oc.param("w", output=CLASSES) @ x
    top = oc.einmax("b|c => b|", logits)
    return {
        "logits": logits,
        "top": top,
        "by_class": oc.einsum("b|c => c", logits),
        "loss": nn.cross_entropy(logits, y),
        "rms": oc.sqrt(nn.mean(top * top)),
    }


def saved_data(count):
    draw = np.random.default_rng(0)
    x, y = draw.standard_normal((count, 12), np.float32), draw.integers(CLASSES, size=count)
    np.savez("data.npz", x=x, y=y)
    return x, y


@pytest.mark.parametrize(
    ("count", "options"), [(COUNT, {"dims": {"batch": [1, 32]}}), (7, {"dims": {"batch": 32}, "optimizer": "sgd"})]
)
def test_any_number_of_examples_pass_through_an_object(count, options):
    (program := oc.compile(classifier(), **options)).save("model.ocir")
    x, y = saved_data(count)
    logits = x.astype(float) @ program.weights["w"].T
    top, losses = logits.max(1), np.log(np.exp(logits).sum(1)) - logits[np.arange(count), y]
    means = json.loads(shell("ocannlc eval model.ocir --data data.npz -o results.npz").stdout)
    assert means == pytest.approx({"loss": losses.mean(), "rms": np.sqrt(np.mean(top**2)), "top": top.mean()}, 1e-5)
    with np.load("results.npz") as results:
        assert list(results) == ["logits", "top"]
        assert_close(results["logits"], logits)


def test_what_cannot_be_evaluated_is_refused():
    saved_data(5)
    oc.compile(classifier(), dims={"batch": 2}, outputs="logits").save("plain.ocir")
    with pytest.raises(oc.InputError, match="give -o"):
        ocannlc("eval plain.ocir --data data.npz")
    with pytest.raises(oc.InputError, match="overwrite"):
        ocannlc("eval plain.ocir --data data.npz -o data.npz")
    calls, x = oc.param("calls", np.zeros(()), trainable=False), oc.input("x", "2|12")
    oc.compile({"score": oc.with_updates(nn.mean(x) + calls, {calls: calls + 1})}).save("stateful.ocir")
    with pytest.raises(oc.InputError, match="changes its state"):
        ocannlc("eval stateful.ocir --data data.npz")


def test_a_score_that_is_not_a_mean_is_exact_through_a_loop():
    y, _ = nn.gru(oc.einsum("b|t => b,t|0", oc.input("x", "batch|12")), "rnn", 3)
    x, _ = saved_data(7)
    np.savez("data.npz", x=x)
    oc.compile({"rms": oc.sqrt(nn.mean(y * y))}, dims={"batch": 3}).save("model.ocir")
    whole = oc.compile(y, reference=True)(x=x)["out"]
    means = json.loads(shell("ocannlc eval model.ocir --data data.npz").stdout)
    assert means == pytest.approx({"rms": np.sqrt(np.mean(whole**2))}, 1e-5)
