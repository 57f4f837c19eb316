"""Gradients and updates are checked by routes that share nothing with `grad`, and raise no false alarm."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.check.training import check_training
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import CheckError
from ocannlc.passes.grad import elementwise, optimizers, rates
from ocannlc.runtime.inputs import random_inputs


def checked(finish, **keys):
    """A layer with a large weight and a small one, what `finish` makes of it, and a last layer."""
    hidden = oc.param("w", output=12) @ oc.input("x", "6|30") * 100 + oc.tanh(oc.param("b", 0.0, input=(), output=12))
    loss = nn.mean(nn.linear(finish(hidden / 20), "last", 3) ** 2)
    settings = resolve(Request({f"train.{key}": value for key, value in keys.items()}))
    program = driver.grad(
        driver.shapes(driver.frontend({"loss": loss}, settings, {}, None), settings, {}), settings, []
    )
    inputs = list(random_inputs(program.program.entries[0], 0).values())
    return check_training(program.program, [(0, inputs)], settings)


def straight_through(x):
    return x + oc.detach(oc.round(x) - x)


AWKWARD = {
    "kinks": lambda x: oc.maximum(oc.relu(x), abs(x) - 1),
    "detach": lambda x: x * oc.detach(oc.tanh(x)),
    "steps": lambda x: x * oc.floor(x) + oc.where(x > 0, x, 0.1 * x),
    "straight through onto kinks": lambda x: oc.relu(oc.minimum(straight_through(x), 2)),
    "ties in a maximum": lambda x: x - oc.einmax("c=>", straight_through(x / 5)),
    "dropout": lambda x: nn.dropout(x, "drop", 0.5, training=True),
    "batch norm": lambda x: nn.batch_norm1d(x, "norm", training=True),
    "narrow casts": lambda x: oc.cast(oc.cast(x, "bf16"), "f32"),
    "rows that are all masked": lambda x: nn.softmax(x + oc.constant(np.full(12, -3e38, np.float32))),
    "minus infinity": lambda x: nn.softmax(oc.where(oc.arange(12) < 5, x, -np.inf)),
    "a loop with kinks": lambda x: oc.fori_loop(0, 3, lambda i, h: oc.relu(h - 0.1) * oc.detach(oc.sin(h)) + x, x),
    "branches in a scan": lambda x: oc.scan(
        lambda h, row: (h := oc.cond(row.sum() > 0, lambda: abs(h - row) * oc.detach(row), lambda: oc.sin(h)), h),
        1.0,
        x,
    )[1],
    "a loop until a condition": lambda x: oc.while_loop(lambda h: h.max() > 1, lambda h: h * 0.7, x),
    "no gradient at all": lambda x: oc.detach(x),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_right_gradients_pass_and_one_percent_too_much_fails(name, monkeypatch):
    assert checked(AWKWARD[name]) == ["finite differences"]
    if name != "no gradient at all":
        monkeypatch.setitem(elementwise.RULES, "tanh", (lambda g, y, x: g * (1.01 - y * y),))
        if name != "batch norm":
            with pytest.raises(CheckError, match=r"the gradient of (b|w) is wrong"):
                checked(AWKWARD[name], optimizer="sgd")


def test_a_gradient_too_small_to_move_the_loss_passes():
    x, settings = oc.input("x", "4"), resolve(Request())
    shaped = driver.shapes(driver.frontend(1 + nn.mean(oc.exp(x - 60)), settings, {}, None), settings, {})
    assert check_training(driver.grad(shaped, settings, ["x"]).program, [(0, [np.ones(4, np.float32)])], settings)


def test_a_gradient_that_is_not_finite_fails(monkeypatch):
    monkeypatch.setitem(elementwise.RULES, "tanh", (lambda g, y, x: g * (-1 - y * y).apply("log"),))
    with pytest.raises(CheckError, match=r"the gradient of b is wrong: .* by nan"):
        checked(oc.relu)


@pytest.mark.parametrize(("calls", "ranks"), [(2, 1), (1, 2), (2, 3)])
def test_calls_and_ranks_count_by_the_divisor_of_a_weighted_mean(calls, ranks):
    keys = {"train.optimizer": "sgd", "train.accumulate": calls, "train.replicas": ranks}
    x, settings = oc.input("x", "9"), resolve(Request(keys))
    loss = oc.einsum("i;i=>", oc.param("w", output=9) ** 2, abs(x)) / oc.einsum("i=>", abs(x))
    step = driver.grad(driver.shapes(driver.frontend({"loss": loss}, settings, {}, None), settings, {}), settings, [])
    assert "the formula of sgd" in check_training(step.program, [(0, [np.arange(9, dtype=np.float32)])], settings)


def scaled(owner, name, factor):
    right = getattr(owner, name)

    def wrong(*arguments):
        result = right(*arguments)
        return {key: each * factor for key, each in result.items()} if isinstance(result, dict) else result * factor

    return owner, name, wrong


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ({"optimizer": "adam"}, scaled(optimizers.Step, "adam", -1)),
        ({"optimizer": "adam", "weight_decay": 0.1, "scalars": "f32"}, scaled(optimizers.Step, "adam", 1.01)),
        ({"optimizer": "adamw", "schedule": "wsd", "decay_frac": 0.8}, scaled(optimizers, "learning_rate", 1.001)),
        ({"optimizer": "sgd", "momentum": 0.9, "nesterov": True, "lr": 1e-7}, scaled(optimizers.Step, "sgd", 0.999)),
        ({"optimizer": "sgd", "clip_norm": 0.01}, scaled(optimizers.Step, "clipped", 1.001)),
        ({"optimizer": "adam", "replicas": 2}, scaled(optimizers.Step, "adam", -1)),
        ({"optimizer": "sgd", "replicas": 3, "accumulate": 2}, scaled(optimizers.Step, "sgd", 3)),
        ({"optimizer": "sgd", "replicas": 3, "reduce": "sum", "clip_norm": 9}, scaled(optimizers.Step, "clipped", 2)),
        ({"optimizer": "adam", "accumulate": 3, "warmup": 4}, scaled(optimizers.Step, "accumulated", 3)),
        (
            {"optimizer": "sgd", "schedule": "cosine", "warmup": 100, "total_steps": 9000, "final_frac": 0.1},
            (rates, "_DECAYS", {"cosine": lambda progress: 1 - progress}),
        ),
    ],
)
def test_an_update_must_follow_its_formula(keys, fault, monkeypatch):
    assert checked(oc.relu, **keys)[1] == f"the formula of {keys['optimizer']}"
    monkeypatch.setattr(*fault)
    with pytest.raises(CheckError, match="does not follow the formula"):
        checked(oc.relu, **keys)
