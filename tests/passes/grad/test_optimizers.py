"""Twenty steps of each optimizer and schedule, against PyTorch."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.nn import functional

import ocannlc as oc
from ocannlc import nn
from ocannlc.runtime.native import NativeProgram
from tests.support import FIXTURES, TARGETS, assert_close, inputs_for, shell

STEPS = 20


def model(batch):
    """An embedding, a padded convolution, a pooling and a dense layer."""
    x = nn.embedding(oc.input("x", f"{batch},6,6|", "i64"), oc.param("table", oc.normal(), input=5, output=11))
    image = oc.einsum("bhw|c => b|hwc", x)
    logits = nn.linear(nn.max_pool2d(oc.tanh(nn.conv2d(image, "conv", 7))), "head", 4)
    return {"loss": nn.cross_entropy(logits, oc.input("y", f"{batch}|", "i64"))}


def twin_loss(weights, x, y):
    image = weights["table"][x].permute(0, 3, 1, 2)
    image = functional.conv2d(image, weights["conv.weight"].permute(0, 3, 1, 2), weights["conv.bias"], padding=1)
    flat = functional.max_pool2d(image.tanh(), 2).permute(0, 2, 3, 1).flatten(1)
    return functional.cross_entropy(flat @ weights["head.weight"].flatten(1).T + weights["head.bias"], y)


def rate(step, lr, schedule="constant", warmup=0, final_frac=0.0, decay_frac=0.2, total_steps=None, **others):
    if step < warmup:
        return lr * (step + 1) / warmup
    if schedule == "constant":
        return lr
    start = math.floor((1 - Fraction(str(decay_frac))) * total_steps) if schedule == "wsd" else warmup
    r, least = min(max((step - start) / (total_steps - start), 0), 1), lr * final_frac
    return (
        least + (lr - least) * {"linear": 1 - r, "cosine": (1 + math.cos(math.pi * r)) / 2, "wsd": 1 - r**0.5}[schedule]
    )


def batch():
    draw = np.random.default_rng(0)
    return {"x": draw.integers(0, 11, (12, 6, 6)), "y": draw.integers(0, 4, 12)}


def step_of(optimizer, keys, size=12, **options):
    return oc.compile(model(size), optimizer=optimizer, set={f"train.{k}": v for k, v in keys.items()}, **options)


@pytest.mark.parametrize(
    ("optimizer", "keys"),
    [
        ("sgd", {"lr": 0.1}),
        ("sgd", {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}),
        ("sgd", {"lr": 0.02, "momentum": 0.8, "nesterov": True, "warmup": 5}),
        ("sgd", {"lr": 0.2, "clip_norm": 0.6, "schedule": "linear", "total_steps": 20, "final_frac": 0.1}),
        ("sgd", {"lr": 0.1, "accumulate": 3, "momentum": 0.5, "clip_norm": 0.5, "warmup": 3}),
        ("adam", {"lr": 0.01}),
        ("adam", {"lr": 0.01, "beta1": 0.7, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.05}),
        ("adam", {"lr": 0.02, "schedule": "cosine", "warmup": 4, "total_steps": 16, "final_frac": 0.2}),
        ("adamw", {"lr": 0.01}),
        ("adamw", {"lr": 0.01, "weight_decay": 0.5, "accumulate": 2, "schedule": "linear", "total_steps": 25}),
        ("adamw", {"lr": 0.01, "schedule": "wsd", "warmup": 2, "total_steps": 20, "decay_frac": 0.35, "clip_norm": 1}),
    ],
)
def test_twenty_steps_follow_pytorch(optimizer, keys):
    calls, data = keys.get("accumulate", 1), batch()
    program = step_of(optimizer, keys, 12 // calls)
    start = {name: program.weights[name] for name in program.trainable_params}
    weights = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in start.items()}
    options = {key: keys[key] for key in ("momentum", "nesterov", "weight_decay", "eps") if key in keys}
    options |= {"betas": (keys["beta1"], keys["beta2"])} if "beta1" in keys else {}
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimizer]
    twin, losses = kind(weights.values(), **options), []
    for step in range(STEPS):
        twin.param_groups[0]["lr"] = rate(step, **keys)
        twin.zero_grad()
        (loss := twin_loss(weights, torch.tensor(data["x"]), torch.tensor(data["y"]))).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), keys.get("clip_norm", math.inf))
        twin.step()
        results = [program(x=x, y=y) for x, y in zip(*(np.split(data[name], calls) for name in "xy"), strict=True)]
        losses.append(np.mean([result["loss"] for result in results]))
        assert losses[-1] == pytest.approx(loss.item(), rel=2e-4)
        assert results[-1]["train.lr"] == pytest.approx(rate(step, **keys), rel=1e-12)
        assert results[-1].get("train.grad_norm", norm.item()) == pytest.approx(norm.item(), rel=2e-4)
    assert losses[-1] < 0.7 * losses[0]
    assert len(start) == 5 and program.weights["train.step"] == STEPS
    for name, before in start.items():
        assert_close(program.weights[name] - before, weights[name].detach().numpy() - before, 5e-4)


def test_a_decay_with_no_end_fails_the_call_and_changes_nothing():
    for reference in (False, True):
        program = step_of("sgd", {"schedule": "cosine"}, reference=reference)
        with pytest.raises(oc.InputError, match=r"set train\.total_steps"):
            program(**batch())
        assert program.weights["train.step"] == 0


def test_a_label_out_of_range_changes_nothing():
    program = step_of("adam", {})
    before = dict(program.weights)
    with pytest.raises(oc.InputError, match="the index 4 is out of range"):
        program(**batch() | {"y": np.full(12, 4)})
    np.testing.assert_equal(dict(program.weights), before)


def test_evaluation_drops_nothing_uses_running_statistics_and_changes_nothing():
    def network(training):
        hidden = nn.batch_norm1d(nn.linear(oc.input("x", "n|6"), "first", 9), "norm", training=training)
        return nn.mean(nn.linear(nn.dropout(hidden, "drop", 0.5, training=training), "last", 2) ** 2)

    step, serving = (
        oc.compile(network(True), dims={"n": [4, 8]}, optimizer="sgd"),
        oc.compile(network(False), dims={"n": 8}),
    )
    x = np.random.default_rng(0).standard_normal((8, 6))
    step(x=x), step(x=x[:4])
    serving.weights.assign(before := dict(step.weights))
    assert_close(step.evaluate(x=x)["out"], serving(x=x)["out"])
    np.testing.assert_equal(dict(step.weights), before)
    assert before["train.step"] == 2


@pytest.mark.parametrize("fixture", ["lenet", "mlp_small", pytest.param("gpt2_mini", marks=pytest.mark.slow)])
def test_steps_of_the_fixtures_match_the_reference_evaluator(fixture):
    sizes = {"batch": 2, "sequence": 24, "layers": 1, "hidden": 72, "vocabulary": 50} if fixture == "gpt2_mini" else {}
    options = {"define": sizes, "optimizer": "sgd", "set": {"train.lr": 1}}
    native, reference = (
        oc.compile(FIXTURES / fixture / "model.py", reference=flag, **options) for flag in (False, True)
    )
    before = dict(native.weights)
    assert_close(native(**inputs_for(native))["loss"], reference(**inputs_for(native))["loss"])
    for name in native.trainable_params:
        assert_close(native.weights[name] - before[name], reference.weights[name] - before[name], 1e-3)


@pytest.mark.parametrize("calls", [1, 3])
def test_bench_gives_no_row_for_a_wrong_update(calls):
    right, other = (step_of("adam", {"eps": eps, "accumulate": calls}) for eps in (1e-8, 0.5))
    right.save("right.ocir")
    shell("ocannlc bench right.ocir --seconds 0")
    mixed = replace(right.unit, program=replace(right.unit.program, source=other.unit.program.source))
    NativeProgram(mixed, 1).save("wrong.ocir")
    done = shell("ocannlc bench wrong.ocir --seconds 0", 1)
    assert "the update of" in done.stderr and done.stdout == ""


def test_reproducible_steps_have_the_same_bits_on_any_threads_and_vectors():
    runs = []
    for target, threads in [(target, threads) for target in TARGETS if target != "x86-64-v2" for threads in (1, 3)]:
        keys = {"cpu.target": target, "threads": threads, "train.clip_norm": 0.5}
        program = oc.compile(model(12), optimizer="adam", profile="reproducible", set=keys)
        runs.append(([program(**batch())["loss"] for _ in range(3)], dict(program.weights)))
    for run in runs[1:]:
        np.testing.assert_equal(run, runs[0])


@pytest.mark.parametrize(("decay_frac", "total", "start"), [(0.8, 10, 2), (0.9, 10, 1), (0.3, 90, 63), (0.35, 7, 4)])
def test_the_decay_of_wsd_starts_at_the_exact_step(decay_frac, total, start):
    keys = {"train.lr": 1, "train.schedule": "wsd", "train.decay_frac": decay_frac}
    step = oc.compile(oc.param("w", 1.0, input=(), output=()) ** 2, optimizer="sgd", set=keys, reference=True)
    step.weights.assign({"train.total_steps": total, "train.step": start})
    assert step()["train.lr"] == 1 and step()["train.lr"] == pytest.approx(1 - (total - start) ** -0.5)


def test_accumulating_a_weighted_mean_equals_one_large_batch():
    x, mask = np.random.default_rng(0).random((3, 4)), np.array([[0, 0, 0, 0], [1, 1, 0, 1], [0, 1, 0, 0]])
    errors = (oc.param("w", 1.0, input=(), output=()) * oc.input("x", "4|")) ** 2
    counted = oc.input("mask", "4|")
    step = oc.compile(
        nn.mean(errors * counted) / nn.mean(counted), optimizer="sgd", set={"train.lr": 0.1, "train.accumulate": 3}
    )
    expected = 1
    for _ in range(2):
        for rows in zip(x, mask, strict=True):
            step(x=rows[0], mask=rows[1])
        expected *= 1 - 0.1 * 2 * (x[mask == 1] ** 2).mean()
        assert step.weights["w"] == pytest.approx(expected)


def test_a_weighted_mean_beside_a_penalty_accumulates_as_one_batch():
    x, mask = np.arange(12, dtype="f4").reshape(4, 3) / 9, np.float32([1, 1, 0, 1])

    def trained(batch):
        w, counted = oc.param("w", 0.5, input=3, output=()), oc.input("mask", f"{batch}|")
        loss = ((w @ oc.input("x", f"{batch}|3")) ** 2 * counted).sum() / counted.sum() + (w * w).sum()
        step = oc.compile({"loss": loss}, optimizer="sgd", set={"train.accumulate": 4 // batch}, reference=True)
        for start in range(0, 4, batch):
            step(x=x[start : start + batch], mask=mask[start : start + batch])
        return step.weights["w"] - 0.5

    np.testing.assert_allclose(trained(2), trained(4), rtol=1e-3)
