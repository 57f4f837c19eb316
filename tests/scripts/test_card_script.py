"""scripts/gpu_check.py, as far as it is quick with no card."""

import importlib
import sys
from functools import partial

import pytest

import ocannlc as oc
from tests.support import FIXTURES, ROOT, inputs_for, shell


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_check")


@pytest.mark.parametrize(("name", "twin"), [("gpt2_mini", "gpt2_mini"), ("lenet", "lenet"), ("mlp_small", "mlp")])
def test_a_twin_takes_its_fixtures_step_and_no_other(script, name, twin):
    def agrees(rate):
        options = {"define": script.SMALL.get(name, {"batch": 2}), "optimizer": "sgd", "set": {"train.lr": rate}}
        program = oc.compile(FIXTURES / name / "model.py", reference=True, **options)
        inputs, weights = inputs_for(program), {name: program.weights[name] for name in program.trainable_params}
        eager = script.in_torch(twin, weights, inputs, "cpu", "source", training=True, compiled=False)
        return script.agree({"ocannlc": partial(program, **inputs), "eager": eager}, script.TOLERANCES["source"])

    assert agrees(script.RATE)
    assert not agrees(0)


def test_with_no_driver_it_says_so():
    done = shell(f"OCL_ICD_VENDORS=$PWD {sys.executable} '{ROOT}/scripts/gpu_check.py' --backend opencl", 3)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
