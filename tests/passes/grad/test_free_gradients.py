"""Gradients and training steps whose sizes are free."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.runtime.inputs import random_inputs
from tests.support import assert_close


def test_the_first_maximum_along_a_free_axis_takes_the_gradient():
    program = oc.compile({"loss": oc.einsum("b =>", oc.einmax("bn => b", oc.input("x", "batch,n")))}, wrt="x")
    for shape in [(1, 1), (3, 37)]:
        x = np.random.default_rng(0).integers(5, size=shape).astype(np.float32)
        assert_close(program(x=x)["grad.x"], np.eye(shape[1])[x.argmax(1)])


def test_a_sum_over_a_free_batch_is_not_taken_for_a_mean():
    loss = oc.einsum("b|c => |", oc.param("w", output=3) @ oc.input("x", "batch|4"))
    with pytest.raises(oc.ConfigError, match="the loss seems to be a sum"):
        oc.compile({"loss": loss}, optimizer="sgd", set={"train.replicas": 2}, reference=True)


def test_batch_norm_trains_on_two_values_and_evaluates_on_one():
    normed = nn.batch_norm1d(oc.param("w", output=3) @ oc.input("x", "batch|4"), "bn")
    step = oc.compile({"loss": nn.mean(normed**2)}, optimizer="sgd")
    with pytest.raises(oc.InputError, match=r"update of bn\.running_var needs 2 to be at most batch"):
        step(x=np.ones((1, 4)))
    assert_close(step.weights["bn.running_var"], np.ones(3))
    step(x=np.eye(2, 4))
    assert np.isfinite(step.evaluate(x=np.ones((1, 4)))["loss"])


def test_random_inputs_give_batch_norm_two_large_examples():
    step = oc.compile(
        {"loss": nn.mean(nn.batch_norm1d(oc.input("x", "batch|5000"), "bn"))}, optimizer="sgd", reference=True
    )
    assert random_inputs(step.entries[0], 0)["x"].shape == (2, 5000)
