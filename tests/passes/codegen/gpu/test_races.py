"""Oclgrind finds no race, no stray access and no divergent barrier, and finds those that are planted."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.codec import binary
from tests.passes.codegen.gpu.test_nests import language_model, tokens
from tests.support import shell, slow_unless, tool
from tests.support.gpu.dialects import scheduled_for
from tests.support.programs import random_model


def complaints(scheduled, settings, inputs, edit=str):
    """Oclgrind exits with 0 whatever it finds, so this is its log."""
    unit = driver.codegen(scheduled, settings)
    unit = replace(unit, program=replace(unit.program, code=(edit(unit.program.code[0].decode()).encode(),)))
    with open("object.ocir", "wb") as file:
        binary.write(unit, file)
    np.savez("in.npz", **inputs)
    simulator = f"{tool('oclgrind')} --data-races --uniform-writes --local-mem-size {unit.program.target.shared_bytes}"
    shell(f"{simulator} --log found.txt ocannlc run object.ocir --inputs in.npz -o out.npz")
    return Path("found.txt").read_text()


def softmax():
    return scheduled_for("opencl", nn.softmax(oc.input("x", "5|70")))[1:], {"x": np.ones((5, 70), "f4")}


def test_a_planted_race_is_seen():
    scheduled, inputs = softmax()
    assert complaints(*scheduled, inputs) == ""
    assert "data race" in complaints(*scheduled, inputs, lambda source: re.sub(r"barrier\(.*;", "", source))


def test_a_planted_stray_write_is_seen():
    scheduled = scheduled_for("opencl", oc.input("x", "1009") + 1)[1:]
    found = complaints(
        *scheduled, {"x": np.ones(1009, "f4")}, lambda source: source.replace("1009", "1024").replace("1008", "1023")
    )
    assert "Invalid write" in found


@pytest.mark.parametrize("seed", [None, slow_unless(False, 1), slow_unless(False, 2)])
def test_a_training_step_is_clean(seed):
    scheduled = scheduled_for("opencl", language_model(), {"train.optimizer": "adamw"}, seed)[1:]
    assert complaints(*scheduled, tokens(0)) == ""


@pytest.mark.parametrize("seed", [slow_unless(seed < 1, seed) for seed in range(12)])
def test_any_blocking_is_clean(seed):
    model, inputs = random_model(seed + 4, steps=5)
    assert complaints(*scheduled_for("opencl", model, seed=seed)[1:], inputs) == ""
