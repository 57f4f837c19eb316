"""Training with narrow storage."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ocannlc as oc
from tests.support import CLASSIFIER, FIXTURES, assert_close, shell, write

SMALL = {"batch": 4, "sequence": 16, "layers": 1, "heads": 2, "head_size": 16, "hidden": 64, "vocabulary": 64}


def two_layers(gain=1.0):
    """The gradient that reaches the hidden layer is a product's operand, and is as small as `gain`."""
    hidden = oc.tanh(oc.param("w1", output=8) @ oc.input("x", "4|6"))
    return {"loss": oc.einsum("b|o =>", oc.param("w2", output=3) @ hidden) * gain * oc.input("spike", "")}


def inputs(spike=1.0):
    return {"x": np.random.default_rng(0).standard_normal((4, 6)), "spike": spike}


def losses(storage, sizes, optimizer, rate, steps=40):
    settings = {"precision.storage": storage, "train.lr": rate, "threads": 1}
    step = oc.compile(FIXTURES / "gpt2_mini/model.py", define=sizes, optimizer=optimizer, set=settings)
    assert {step.weights[name].dtype.name for name in step.trainable_params} == {"float32"}
    words, (batch, length) = len(step.weights["wte"]), step.inputs["x"].shape
    starts = np.random.default_rng(0).integers(words, size=(steps, batch, 1))
    return np.array([step(x=text[:, :-1], y=text[:, 1:])["loss"] for text in (starts + np.arange(length + 1)) % words])


@pytest.mark.slow
@pytest.mark.parametrize("run", [(SMALL, "adamw", 1e-3), ({}, "sgd", 1e-2)])
def test_gpt2_mini_follows_its_f32_losses(run):
    wanted = losses("source", *run)
    assert wanted[-1] < wanted[0] - 0.1
    assert 0 < np.abs(losses("bf16", *run) - wanted).max() < 4e-3


@pytest.mark.parametrize("declared", [False, True])
def test_a_master_keeps_updates_too_small_for_its_storage(declared):
    w = oc.param("w", 1.0, input=4, output=2, dtype="bf16" if declared else "f32")
    settings = {"train.lr": 1e-4, "precision.storage": "source" if declared else "bf16"}
    step = oc.compile(oc.einsum("o =>", w @ oc.input("x", "4")), optimizer="sgd", set=settings)
    seen = [step(x=np.ones(4))["out"] for _ in range(50)]
    assert_close(step.weights["w"], np.full((2, 4), 1 - 50e-4))
    np.testing.assert_array_equal(seen, 8 * (1 - 1e-4 * np.arange(50)).astype(ml_dtypes.bfloat16).astype("f4"))


def test_f16_keeps_gradients_below_its_range():
    changes = []
    for storage in ("source", "f16"):
        step = oc.compile(two_layers(1e-8), optimizer="sgd", set={"precision.storage": storage, "train.lr": 1e7})
        before = step.weights["w1"]
        step(**inputs())
        changes.append(step.weights["w1"] - before)
    assert_close(changes[1], changes[0], 4e-3)
    # With no optimizer there is no scale to keep.
    wide, narrow = (oc.compile(two_layers(1e-8), wrt="w1", set={"precision.storage": s}) for s in ("source", "f16"))
    assert_close(narrow(**inputs())["grad.w1"], wide(**inputs())["grad.w1"], 2e-2)


@pytest.mark.parametrize("streak", [0, 1998])
def test_an_overflow_in_any_call_skips_its_whole_step(streak):
    """From 1998, the scale is due to grow in the middle of the step."""
    settings = {"precision.storage": "f16", "train.accumulate": 3, "train.lr": 1, "train.momentum": 0.9}
    step = oc.compile(two_layers(1e-2), optimizer="sgd", set=settings)
    step.weights["train.loss_scale_streak"] = streak
    start, changes = dict(step.weights), []
    for spikes in ((1, 1, 1), (1e6, 1, 1, 1, 1, 1), (1, 1e6, 1, 1, 1, 1), (1, 1, 1e6, 1, 1, 1)):
        step.weights.assign(start)
        for spike in spikes:
            step(**inputs(spike))
        changes.append(step.weights["w1"] - start["w1"])
    assert changes[0].any()
    for change in changes[1:]:
        assert_close(change, changes[0], 1e-3)


def test_the_scale_falls_at_an_overflow_and_rises_after_a_calm():
    step = oc.compile(two_layers(1e-2), optimizer="adamw", set={"precision.storage": "f16", "train.clip_norm": 1})
    step(**inputs())
    before = dict(step.weights)
    step(**inputs(spike=1e6))
    changed = {name for name, array in before.items() if not np.array_equal(array, step.weights[name])}
    assert changed == {"train.step", "train.loss_scale", "train.loss_scale_streak"}
    assert step.weights["train.loss_scale"] == 2**15
    step.weights["train.loss_scale_streak"] = 1998
    for wanted in (2**15, 2**16):
        step(**inputs())
        assert step.weights["train.loss_scale"] == wanted
    assert not np.array_equal(step.weights["w1"], before["w1"])
    # No scale cures a NaN, so in the end it must show.
    for _ in range(30):
        step(**inputs(spike=np.nan))
    assert np.isnan(step.weights["w1"]).all()


def test_a_run_in_f16_resumes_and_evaluates():
    narrow_output = '"narrow": oc.cast(nn.cross_entropy(logits, y), "bf16"), "loss":'
    write("model.py", CLASSIFIER.replace('"loss":', narrow_output))
    x = np.random.default_rng(0).standard_normal((40, 12))
    np.savez("data.npz", x=x, y=x[:, :3].argmax(1))
    shell(
        """
        ocannlc frontend model.py | ocannlc shapes | ocannlc grad --optimizer adam --set train.lr=0.02 |
            ocannlc lower --set precision.storage=f16 | ocannlc schedule | ocannlc codegen -o step.ocir
        train="ocannlc train step.ocir --data data.npz --eval-data data.npz"
        $train --steps 40 --log whole.jsonl
        $train --steps 15 --log parts.jsonl --checkpoint run.safetensors
        $train --steps 40 --log parts.jsonl --checkpoint run.safetensors --resume
        """
    )
    whole, parts = (
        [json.loads(line) for line in Path(f"{n}.jsonl").read_text().splitlines()] for n in ("whole", "parts")
    )
    assert [(line["loss"], line["loss_scale"]) for line in whole] == [(p["loss"], p["loss_scale"]) for p in parts]
    assert whole[-1]["eval"]["loss"] < 0.5 * whole[0]["loss"]
    assert whole[-1]["eval"]["narrow"] == pytest.approx(whole[-1]["eval"]["loss"], rel=2**-8)
