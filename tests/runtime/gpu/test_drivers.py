"""The CUDA and HIP host code, over doubles of their driver libraries."""

import json
import sys

import pytest

from tests.support import shell, write
from tests.support.gpu import doubles

OBJECT = "ocannlc compile --einsum 'ij;jk=>ik' --operand 64,64 64,4096 -o {0}/{1}.ocir --backend {2} --set gpu.arch={3}"
ARCHS = {"cuda": ("sm_90", "sm_80"), "hip": ("gfx1100", "gfx90a")}
EMULATING = """
    from ocannlc.cli.main import main
    from tests.support.gpu.doubles import emulate_kernels

    emulate_kernels("{}")
    main()
"""


@pytest.fixture(scope="module", params=ARCHS)
def machine(request, tmp_path_factory):
    """A back end, the environment with its double, and an object for its first device."""
    backend, folder = request.param, tmp_path_factory.mktemp(request.param)
    shell(OBJECT.format(folder, "first", backend, ARCHS[backend][0]))
    return backend, doubles.build(backend, folder), folder / "first.ocir"


def test_a_step_is_captured_once_and_replayed_with_new_inputs_and_rates(machine):
    backend, environment, _ = machine
    done = shell(f"{sys.executable} -m tests.support.gpu.life {backend}", **environment)
    assert (done.stdout, done.stderr) == ("lived\n", "")


def test_devices_are_listed_and_chosen_by_name(machine):
    backend, environment, _ = machine
    found = json.loads(shell(f"ocannlc devices --backend {backend} --json --set gpu.device=y", **environment).stdout)
    assert [(each["name"], each["arch"], each["chosen"]) for each in found] == [
        ("Double X", ARCHS[backend][0], False),
        ("Double Y", ARCHS[backend][1], True),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"DOUBLE_DEVICES": "0"}, "no device"),
        ({"OCANNLC_GPU_DEVICE": "2"}, "no such device; it has 0 (Double X), 1 (Double Y)"),
        ({"OCANNLC_GPU_DEVICE": "1"}, "the object is for {0}, and {backend} device 1 (Double Y) is {1}"),
        ({"DOUBLE_THREADS": "2"}, "allows 2"),
        ({"DOUBLE_BYTES": str(1 << 20)}, "needs 2.0 MiB of device memory"),
        ({"DOUBLE_FREE_BYTES": str(1 << 20)}, "has too little free memory"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(machine, change, message):
    backend, environment, path = machine
    done = shell(f"ocannlc run {path} --random-inputs", 3, **environment, **change)
    assert message.format(*ARCHS[backend], backend=backend) in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_a_kernel_that_faults_is_reported_once(machine):
    backend, environment, path = machine
    command = f"{sys.executable} {write('main.py', EMULATING.format(backend))} run {path} --random-inputs"
    done = shell(command, 3, **environment, DOUBLE_FAULT="1")
    assert "(Double X) failed" in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_a_driver_that_does_not_load_is_named(machine, tmp_path):
    """A library that is found first and is empty stands for none, on a machine with a real one too."""
    backend, _, path = machine
    for suffix in ("", ".6", ".7"):
        (tmp_path / f"{doubles.LIBRARIES[backend]}{suffix}").touch()
    done = shell(f"ocannlc run {path} --random-inputs", 3, LD_LIBRARY_PATH=str(tmp_path), ROCM_PATH=str(tmp_path))
    assert "driver is installed" in done.stderr
    assert done.stderr.count("\n") == 1


def test_a_driver_that_is_too_old_or_broken_says_why(machine, tmp_path):
    backend, environment, path = machine
    if backend == "cuda":
        done = shell(f"ocannlc run {path} --random-inputs", 3, **environment, DOUBLE_VERSION="12080")
        assert "the NVIDIA driver is for CUDA 12.8; install one for CUDA 13" in done.stderr
    else:
        (tmp_path / "libamdhip64.so.6").touch()
        done = shell(f"ocannlc run {path} --random-inputs", 3, LD_LIBRARY_PATH=str(tmp_path), ROCM_PATH=str(tmp_path))
        assert "libamdhip64.so.6: file too short" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["cuda"], indirect=True)
def test_torch_compile_copies_nothing_across_the_bus(machine):
    assert shell(f"{sys.executable} -m tests.support.gpu.under_torch", **machine[1]).stdout == "trained\n"
