"""Files that version 1 of each format wrote. They are never written again: later versions must still open them.

`step` is a small classifier's training step. `reader` has two variants, a mask, a scatter and a run-time limit.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.program import Role
from tests.support import TARGETS, assert_close, opencl, shell, tool

STORED = Path(__file__).parent / "version1"
STEP, READER, OTHER = STORED / "step", STORED / "reader", STORED / "other"
SERVER = {"cpu.target": "x86-64-v3", "threads": 2}
needs_x86 = pytest.mark.skipif("x86-64-v2" not in TARGETS, reason="the stored objects are for x86-64")


def ir_files(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix in (".ocir", ".txt"))


def assert_reads(program):
    with np.load(READER / "case.npz") as case:
        for name, got in program(tokens=case["tokens"]).items():
            assert_close(got, case[name])


@pytest.mark.parametrize("name", ir_files(STEP))
def test_every_stage_of_a_step_still_runs(name):
    unit, settings = open_unit(STEP / name), resolve(Request())
    if unit.stage == "graph":
        unit = driver.shapes(unit, settings, {})
    program = driver.runnable(unit, settings, reference=True)
    assert program(x=[1, 5, 1], y=[0, 3, 2])["loss"] == pytest.approx(1.5468383)


@pytest.mark.parametrize("name", ir_files(READER))
def test_every_stage_of_a_model_still_runs(name):
    assert_reads(driver.runnable(open_unit(READER / name), resolve(Request()), reference=True))


@pytest.mark.parametrize(
    "path",
    [
        STEP / "shaped",
        STEP / "scheduled",
        READER / "scheduled",
        READER / "opencl.scheduled",
        OTHER / "product.scheduled",
    ],
)
def test_text_and_binary_become_the_same_records(path):
    assert open_unit(f"{path}.txt") == open_unit(f"{path}.ocir")


@pytest.mark.parametrize("suffix", ["txt", "ocir"])
def test_entries_get_their_roles(suffix):
    entries = open_unit(OTHER / f"replica.shaped.{suffix}").program.entries
    assert [entry.role for entry in entries] == [Role.CALL, Role.UPDATE, Role.EVALUATION]


@needs_x86
def test_objects_still_run_and_are_timed_and_exported():
    assert_reads(oc.load(READER / "object.ocir"))
    tool("cc")
    shell(f"ocannlc bench {STEP}/object.ocir --seconds 0 && ocannlc export {STEP}/object.ocir -o library")
    assert list(Path("library").glob("*.so"))


def test_a_gpu_object_still_runs():
    opencl()
    assert_reads(oc.load(READER / "opencl.object.ocir"))


@pytest.mark.parametrize(
    "keys",
    [
        SERVER,
        SERVER | {"memory.budget": "minimize"},
        SERVER | {"numerics.reorder": False},
        {"backend": "opencl", "gpu.arch": "generic"},
        {"backend": "cuda", "gpu.arch": "sm_90"},
    ],
)
def test_a_lock_file_still_replays(keys):
    assert replayed(READER / "model.py", READER / "choices.lock", keys, dims={"batch": [1, 2]})


def replayed(model, lock, keys, dims=None, define=None):
    settings = resolve(Request(keys))
    unit = driver.shapes(driver.frontend(model, settings, define or {}, None), settings, dims or {})
    unit = driver.lower(driver.grad_if_asked(unit, settings, []), settings)
    return (
        driver.schedule(unit, settings, driver.ScheduleOptions(lock, locked=True)).program.search.chosen_by == "replay"
    )


def test_a_lock_file_with_winograd_still_replays():
    assert replayed(OTHER / "image.py", OTHER / "image.lock", SERVER)
    assert replayed(OTHER / "image.py", OTHER / "image.lock", SERVER | {"train.optimizer": "sgd"}, define={"batch": 16})


def test_a_lock_file_with_tables_of_positions_still_replays():
    assert replayed(OTHER / "rotary.py", OTHER / "rotary.lock", SERVER)


def test_a_lock_file_of_a_step_still_replays():
    options = f"--set cpu.target=x86-64-v3 --set threads=2 --lock {STEP}/choices.lock --locked"
    shell(f"ocannlc lower {STEP}/shaped.ocir | ocannlc schedule {options} -o scheduled.ocir")


def test_rows_are_still_compared_and_plotted():
    pairs = shell(f"ocannlc compare {OTHER}/rows.jsonl {OTHER}/rows.jsonl --json").stdout.splitlines()
    assert [json.loads(pair)["verdict"] for pair in pairs] == ["same", "same"]
    shell(f"ocannlc report {OTHER}/rows.jsonl {STEP}/run.jsonl -o report.html")


def test_a_run_still_resumes():
    for name in ("run.safetensors", "run.jsonl"):
        shutil.copy(STEP / name, name)
    shell(
        f"""
        ocannlc schedule {STEP}/affine.ocir | ocannlc codegen |
            ocannlc train --data {STEP}/data.npz --steps 6 --checkpoint run.safetensors --log run.jsonl --resume
        """
    )
    losses = [json.loads(line)["loss"] for line in Path("run.jsonl").read_text().splitlines()]
    assert losses[4:] == pytest.approx([1.4753660, 1.3948852], rel=1e-5)
