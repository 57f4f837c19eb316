"""Free sizes on a GPU, which compiles for each size at its first use."""

import copy
import pickle

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.config.settings import ConfigWarning
from ocannlc.runtime.gpu import specialising
from tests.support import assert_close, ocannlc, opencl, write


def on_opencl(model, keys=None, **options):
    opencl()
    with pytest.warns(ConfigWarning, match="each new value of batch, so such a call compiles") as notices:
        program = oc.compile(model, set={"backend": "opencl", **(keys or {})}, **options)
    assert notices[0].filename == __file__
    return program


def layer():
    return oc.param("w", output=3) @ oc.input("x", "batch|5")


def batch_of(size):
    return np.random.default_rng(size).standard_normal((size, 5), np.float32)


def test_recent_sizes_compile_once_and_see_assigned_weights(monkeypatch):
    schedules, schedule = [], driver.schedule
    monkeypatch.setattr(driver, "schedule", lambda *given: schedules.append(given) or schedule(*given))
    monkeypatch.setattr(specialising, "_MOST_LOADED", 2)
    program = on_opencl(layer(), dims={"batch": "0..9"})
    assert program.outputs["out"].shape == ("batch", 3)
    for call, (size, compiles) in enumerate([(4, 1), (1, 2), (4, 2), (0, 3), (4, 3), (1, 4)]):
        program.weights["w"] = weight = batch_of(3) + call
        assert_close(program(x=batch_of(size))["out"], batch_of(size) @ weight.T)
        assert len(schedules) == compiles
    with pytest.raises(oc.InputError, match=r"range 0\.\.9"):
        program(x=batch_of(10))
    with pytest.raises(oc.UnsupportedError, match="compile with `dims` to save"):
        program.save("model.ocir")


def test_state_follows_a_step_from_size_to_size_and_into_copies():
    keys = {"train.lr": 0.1, "train.momentum": 0.9}
    step = on_opencl({"loss": nn.mean(layer() ** 2)}, keys, optimizer="sgd")
    reference = oc.compile({"loss": nn.mean(layer() ** 2)}, set=keys, optimizer="sgd", reference=True)
    for size in (4, 4, 7, 4, 7, 7):
        assert_close(step(x=batch_of(size))["loss"], reference(x=batch_of(size))["loss"])
    assert_close(step.evaluate(x=batch_of(4))["loss"], reference.evaluate(x=batch_of(4))["loss"])
    for program in (step, reference):
        program(x=batch_of(7))
    copies, before = [copy.copy(step), pickle.loads(pickle.dumps(step))], reference.weights["w"]
    wanted = reference(x=batch_of(4))["loss"]
    for program in (step, copies.pop()):
        assert_close(program(x=batch_of(4))["loss"], wanted)
        assert_close(program.weights["w"], reference.weights["w"])
        assert program.weights["train.step"] == 8
    assert_close(copies[0].weights["w"], before)


def test_scaled_weights_keep_their_scale():
    keys = {"precision.weights": "w=e4m3"}
    program, reference = on_opencl(layer(), keys), oc.compile(layer(), set=keys, reference=True)
    for scale in (1, 1000):
        program.weights["w"] = reference.weights["w"] = scale * batch_of(3)
        assert_close(program(x=batch_of(2))["out"], reference(x=batch_of(2))["out"])


def test_an_object_file_needs_its_sizes():
    write("model.py", 'import ocannlc as oc\ndef main(): return oc.relu(oc.input("x", "batch|5"))')
    with pytest.raises(oc.UnsupportedError, match=r"every size for a GPU.*--dim batch=N"):
        ocannlc("compile model.py --backend cuda --set gpu.arch=sm_80 -o model.ocir")
