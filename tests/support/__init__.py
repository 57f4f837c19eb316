"""What the tests share."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.cli.main import _application
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.targets.host import architecture, features
from ocannlc.formats.targets.machine import LEVELS
from ocannlc.runtime.gpu.devices import choose_device
from ocannlc.runtime.inputs import random_inputs

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
TARGETS = [
    name for name, cpu in LEVELS.items() if cpu.architecture == architecture() and features().issuperset(cpu.features)
]

CLASSIFIER = """
import ocannlc as oc
from ocannlc import nn


def main(batch: int = 5):
    x = oc.input("x", f"{batch}|12")
    y = oc.input("y", f"{batch}|", dtype="i64")
    hidden = oc.relu(oc.param("w1") @ x + oc.param("b1", output=40))
    logits = oc.param("w2") @ hidden + oc.param("b2", output=3)
    return {"logits": logits, "loss": nn.cross_entropy(logits, y)}
"""


def slow_unless(quick, *values):
    return pytest.param(*values, marks=[] if quick else pytest.mark.slow)


def seeds(first, quick, slow):
    """So many seeds for every run, and so many more for the slow suite."""
    return [slow_unless(seed < first + quick, seed) for seed in range(first, first + quick + slow)]


def shell(script, status=0, **environment):
    """Run a pipeline as a user would. Only a bug may show a traceback."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-ec", script],
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PATH": path} | environment,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def ocannlc(command):
    """Runs one command in this process, which is far quicker than `shell`. Its error is raised."""
    words = shlex.split(command)
    return _application((words[0],))(words, standalone_mode=False)


def write(name, text):
    Path(name).write_text(textwrap.dedent(text))
    return name


def tool(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return name


def opencl():
    """The device that `--backend opencl` uses."""
    try:
        return choose_device("opencl")
    except oc.UnsupportedError as error:
        pytest.skip(str(error))


def stages(model, dims=None, **keys):
    """The units from graph to scheduled, and the settings."""
    settings = resolve(Request({key.replace("_", "."): value for key, value in keys.items()}))
    units = [driver.frontend(model, settings, {}, None)]
    units.append(driver.shapes(units[-1], settings, dims or {}))
    units.append(driver.lower(units[-1], settings))
    units.append(driver.schedule(units[-1], settings))
    return units, settings


def inputs_for(program, seed=0):
    return random_inputs(program.entries[0], seed)


def rows_of(model, **options):
    """The solved shape of every output and weight."""
    program = oc.compile(model, reference=True, **options)
    return {name: port.rows for name, port in program.outputs.items()} | {
        weight.name: weight.rows for weight in program.declared_weights if weight.name
    }


def assert_close(got, expected, tolerance=1e-5):
    """Relative to the largest expected value, because cancelling sums keep their terms' rounding."""
    expected = np.asarray(expected)
    assert np.shape(got) == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def both_ways(model, inputs, **options):
    """The outputs natively, and then on the reference evaluator."""
    return [oc.compile(model, reference=reference, **options)(**inputs) for reference in (False, True)]
