"""The bundled fixtures pass, and between them they catch a fault in any pass."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ocannlc import driver
from ocannlc.check.goldens import rebuilt
from ocannlc.check.runner import Checker
from ocannlc.formats.config.settings import Request
from ocannlc.passes.grad.optimizers import Step
from tests.support import FIXTURES, shell

PASSES = ("frontend", "shapes", "grad", "lower", "schedule", "codegen")


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FIXTURES.glob("*/fixture.yaml")))
def test_fixture(name):
    assert "1 passed" in shell(f"ocannlc check '{FIXTURES / name}'").stderr


def plant(monkeypatch, name, right, wrong):
    """Makes the pass write one scalar function for another."""

    def swap(record):
        return replace(record, function=wrong) if getattr(record, "function", "") == right else record

    def damaged(unit):
        return replace(unit, program=rebuilt(unit.program, swap))

    run = getattr(driver, name)

    def faulty(unit, *others, **options):
        return run(damaged(unit), *others) if name == "codegen" else damaged(run(unit, *others, **options))

    monkeypatch.setattr(driver, name, faulty)


def update(folder):
    return Checker(Request(), update=True)._judged(Path(folder, "fixture.yaml"))


def copied(name, *, without=()):
    shutil.copytree(FIXTURES / name, name)
    lines = Path(name, "fixture.yaml").read_text().splitlines(keepends=True)
    Path(name, "fixture.yaml").write_text("".join(line for line in lines if not line.startswith(without)))
    return name


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(
    ("fixture", "right", "wrong"),
    [
        ("adamw", "tanh", "erf"),
        pytest.param("adam", "erf", "tanh", marks=pytest.mark.slow),
        pytest.param("sgd", "relu", "abs", marks=pytest.mark.slow),
        pytest.param("attention", "le", "lt", marks=pytest.mark.slow),
        pytest.param("mlp_small", "log", "log1p", marks=pytest.mark.slow),
    ],
)
def test_a_fault_in_any_pass_is_caught_and_not_promoted(name, fixture, right, wrong, monkeypatch):
    if (name, fixture) == ("grad", "mlp_small"):
        fixture = "sgd"
    plant(monkeypatch, name, right, wrong)
    assert update(copied(fixture)).status == "fail"


@pytest.mark.parametrize("name", ["frontend", "shapes"])
def test_with_nothing_expected_a_golden_vouches_for_the_first_passes(name, monkeypatch):
    before = Path(copied("mlp_small"), "graph.txt").read_bytes()
    plant(monkeypatch, name, "relu", "abs")
    assert "the model is the same, and its results differ" in update("mlp_small").detail
    assert Path("mlp_small/graph.txt").read_bytes() == before


def test_with_nothing_expected_adam_may_still_not_go_uphill(monkeypatch):
    Path(copied("adam", without="expect"), "shaped.txt").unlink()
    monkeypatch.setattr(Step, "adam", lambda *arguments, right=Step.adam: -right(*arguments))
    assert "does not follow the formula of adam" in update("adam").detail
    assert not Path("adam/shaped.txt").exists()
