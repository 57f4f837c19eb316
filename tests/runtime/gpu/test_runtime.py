"""Programs and commands on an OpenCL device."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.runtime.gpu.driver import Rejected
from ocannlc.runtime.gpu.program import GpuProgram
from tests.support import CLASSIFIER, opencl, shell, write
from tests.support.gpu import life
from tests.support.gpu.products import with_source


@pytest.fixture
def device():
    return opencl()


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    opencl()
    folder = tmp_path_factory.mktemp("step")
    write(folder / "model.py", CLASSIFIER)
    shell(f"cd {folder}; ocannlc compile model.py --optimizer sgd --set train.lr=0.1 --backend opencl -o step.ocir")
    return folder / "step.ocir"


def test_steps_variants_checks_and_weights(device):
    program, reference = life.compiled("opencl"), life.compiled("opencl", reference=True)
    life.take_steps(program, reference)
    life.use_weights(program, reference)


def test_setup_kernels_run_again_after_a_weight_is_assigned(device):
    program = oc.compile(
        oc.input("x", "4|6") * oc.exp(oc.einsum("i=>", oc.param("w", output=9))), set={"backend": "opencl"}
    )
    assert any(kernel.setup for kernel in program.unit.program.plans[0].kernels)
    for value in (0.0, 0.25):
        program.weights["w"] = np.full(9, value)
        np.testing.assert_allclose(program(x=np.ones((4, 6)))["out"], np.exp(9 * value), rtol=1e-6)


def test_large_arrays_cross_in_parts_between_small_ones_in_any_order_of_axes(device):
    a, x, b = oc.input("a", "3"), oc.input("x", "1500|1501"), oc.input("b", "5")
    program = oc.compile({"c": a + 1, "y": x * 2, "d": b + 1}, set={"backend": "opencl"})
    cells = np.arange(1500 * 1501, dtype=np.float32)
    given = [cells.reshape(1500, 1501), cells.reshape(1501, 1500).T]
    # Each result is the caller's own, and outlasts later calls.
    results = [program(a=cells[:3] + n, x=array, b=cells[:5] - n) for n, array in enumerate(given)]
    for n, (result, array) in enumerate(zip(results, given, strict=True)):
        assert np.array_equal(result["y"], 2 * array)
        assert np.array_equal(result["c"], cells[1:4] + n) and np.array_equal(result["d"], cells[1:6] - n)


def test_bench_names_the_device_and_quotes_no_floor(device, step):
    row = json.loads(shell(f"ocannlc bench {step} --seconds 0 --json | tee rows; ocannlc report rows -o r.html").stdout)
    assert (row["backend"], row["machine"]["device"], row["peaks"]) == ("opencl", device.name, {})
    assert {(kernel["floor_ms"], kernel["bound"]) for kernel in row["kernels"]} == {(0, "")}
    assert all(kernel["ms"] > 0 for kernel in row["kernels"])
    assert device.name in Path("r.html").read_text()


def test_training_resumes_where_it_stopped(step):
    draw = np.random.default_rng(0)
    np.savez("data.npz", x=draw.normal(size=(20, 12)).astype("f4"), y=draw.integers(0, 3, 20))
    train = f"ocannlc train {step} --data data.npz"
    shell(f"{train} --steps 12 --log whole; {train} --steps 5 --checkpoint c.safetensors --log parts")
    shell(f"{train} --steps 12 --checkpoint c.safetensors --resume --log parts")
    whole, parts = ([json.loads(line)["loss"] for line in Path(n).read_text().splitlines()] for n in ("whole", "parts"))
    assert whole == parts
    assert np.mean(whole[-4:]) < np.mean(whole[:4])


def test_every_stage_is_watched(step):
    done = shell(f"ocannlc run {step} --random-inputs --find-divergence")
    assert re.search(r"no divergence in [1-9]\d* stored tensors", done.stderr)


def test_devices_marks_the_chosen_one(device):
    marked = [line for line in shell("ocannlc devices").stdout.splitlines() if line.startswith("*  opencl")]
    assert [device.name in line for line in marked] == [True]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("OCL_ICD_VENDORS=$PWD ocannlc run {step} --random-inputs", "no OpenCL driver is installed"),
        ("OCL_ICD_VENDORS=$PWD ocannlc devices --backend opencl", "no OpenCL driver is installed"),
        ("ocannlc run {step} --random-inputs --set gpu.device=abacus", "has no such device"),
        ("ocannlc compile {step.parent}/model.py --backend metal | ocannlc run --random-inputs", "--backend opencl"),
    ],
)
def test_one_line_says_why_it_cannot_run(step, command, message):
    done = shell(command.format(step=step), 3)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_source_that_does_not_compile_is_a_bug_and_not_a_missing_device(step):
    unit = with_source(open_unit(step), "nonsense")
    with pytest.raises(Rejected, match="nonsense"):
        GpuProgram(unit, "auto", Path())


def test_a_forked_process_is_refused_and_does_not_hang(step):
    script = f"""
        import os, ocannlc as oc
        program = oc.load("{step}")
        if os.fork():
            os.wait()
        else:
            try:
                program.weights["w1"]
            except oc.UnsupportedError as error:
                print(error, flush=True)
            os._exit(0)
        """
    assert "forked" in shell(f"{sys.executable} {write('forks.py', script)}").stdout
