"""Blocks train in a step and evaluate elsewhere, unless they are told which to do."""

from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.codec.irfile import open_unit
from tests.support import ROOT, shell

X = np.random.default_rng(0).normal(3, 2, (4, 4, 4, 2)).astype(np.float32)
MODEL = """
import ocannlc as oc
from ocannlc import nn

def main(**mode):
    x = nn.dropout(oc.input("x", "4|4,4,2"), "noise", 0.1, **mode)
    x = nn.resnet_block(nn.vgg_block(x, "vgg", 3, layers=1, **mode), "block", 3, **mode)
    logits = nn.mobile_cnn(nn.dropout(x, "drop", 0.5, **mode), "mobile", 5, [(4, 1)], stem=4, **mode)
    return {"logits": logits, "loss": nn.mean(logits**2)}
"""


def compiled(mode, **options):
    Path("model.py").write_text(MODEL)
    return oc.compile("model.py", define=mode, reference=True, **options)


def test_a_step_trains_and_its_evaluation_does_not():
    default, told = (compiled(mode, optimizer="sgd") for mode in ({}, {"training": True}))
    for _ in range(2):
        np.testing.assert_equal(default(x=X), told(x=X))
        np.testing.assert_equal(default.evaluate(x=X), told.evaluate(x=X))
    np.testing.assert_equal(dict(default.weights), dict(told.weights))
    assert default.weights["vgg.0.norm.running_mean"].all() and default.weights["train.draws.drop"] == 2
    frozen = compiled({"training": False}, optimizer="sgd")
    frozen(x=X)
    assert not frozen.weights["vgg.0.norm.running_mean"].any()


@pytest.mark.parametrize("options", [{}, {"of": "loss"}], ids=["inference", "gradients"])
def test_any_other_program_is_the_one_that_evaluates(options):
    default, told = (compiled(mode, **options) for mode in ({}, {"training": False}))
    assert (default.entries, default.declared_weights) == (told.entries, told.declared_weights)
    assert not default.entries[0].updates


def test_one_graph_serves_both_through_pipes():
    Path("model.py").write_text(MODEL)
    shell("ocannlc frontend model.py | ocannlc shapes -o shaped.ocir")
    shell("ocannlc grad shaped.ocir --optimizer sgd -o step.ocir && ocannlc lower shaped.ocir -o served.ocir")
    step, served = (oc.load(name, reference=True) for name in ("step.ocir", "served.ocir"))
    np.testing.assert_allclose(served(x=X)["logits"], step.evaluate(x=X)["logits"], rtol=1e-6)
    step(x=X)
    assert step.weights["vgg.0.norm.running_mean"].all() and not open_unit("served.ocir").program.entries[0].updates


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_one_value_for_each_channel_can_be_evaluated_but_not_trained(dtype):
    loss = nn.mean(nn.batch_norm1d(oc.input("x", "1|3", dtype), "norm"))
    assert oc.compile(loss)(x=[[1, 2, 3]])["out"] == pytest.approx(2, 1e-4)
    with pytest.raises(oc.ShapeError, match=r"norm\.running_var.*at least two values"):
        oc.compile(loss, optimizer="sgd")


def test_the_word_false_never_means_training():
    digits = oc.compile(ROOT / "fixtures/digits/model.py", define={"training": "false"}, of="loss", reference=True)
    assert not digits.entries[0].updates
    with pytest.raises(oc.InputError, match="found 'false'"):
        nn.dropout(oc.input("x", "3"), "drop", 0.5, training="false")


def test_a_choice_broadcasts_like_any_elementwise_function():
    choice = oc.unless_training(oc.param("w", 2.0, output=()), oc.input("x", "3"))
    assert oc.compile(choice)(x=np.ones(3))["out"].tolist() == [2, 2, 2]
