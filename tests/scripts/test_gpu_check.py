"""The scripts for a machine with a card, as far as they can run with none."""

import json
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, opencl, shell, write
from tests.support.gpu import doubles

# Each process that loads a program gives its kernels to the double. Only the pack can supply these imports.
EMULATING = """
    import sys
    from importlib.util import find_spec

    if find_spec("ocannlc"):
        from tests.support.gpu.doubles import emulate_kernels

        emulate_kernels("cuda")
"""


@pytest.mark.slow
def test_the_timings_check_and_race_a_step():
    opencl()
    options = "--backend opencl --small --parts timings --no-compile"
    done = shell(f"{sys.executable} '{ROOT}/scripts/gpu_check.py' {options}", XDG_CACHE_HOME=str(Path.cwd()))
    assert "| mlp_small bf16 |" in done.stdout and "| mlp_small f32 |" in done.stdout


def test_with_no_driver_it_says_so_and_it_is_the_checkout_that_runs():
    Path("ocannlc").mkdir()
    write("ocannlc/__init__.py", "raise SystemExit('another ocannlc')")
    command = f"{sys.executable} '{ROOT}/scripts/gpu_check.py' --backend opencl"
    done = shell(f"OCL_ICD_VENDORS=$PWD PYTHONPATH=$PWD {command}", 3)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_pytorch_races_with_parameters_that_it_may_freeze(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from gpu_check import MODELS
    from race.models import build

    for module in (build(name)[0] for name in MODELS):
        assert module.state_dict().keys() == dict(module.named_parameters()).keys() != set()


def link_with_requirements(name, folder):
    """Makes an installed package, and what it requires, appear in another environment."""
    found = metadata.distribution(name)
    for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(found.locate_file(top))
    for required in map(Requirement, found.requires or ()):
        if not required.marker or required.marker.evaluate({"extra": ""}):
            link_with_requirements(required.name, folder)


@pytest.mark.slow
def test_both_commands_pass_from_the_pack_in_an_environment_with_only_what_a_card_comes_with(tmp_path):
    version = "{}.{}".format(*sys.version_info)
    shell(f"'{ROOT}/scripts/pack_for_gpu.sh' {version} pack.tar.xz && tar -xf pack.tar.xz")
    assert Path("pack.tar.xz").stat().st_size < 60 << 20
    shell(f"{sys.executable} -m venv --without-pip machine")
    packages = Path(f"machine/lib/python{version}/site-packages")
    for name in ("torch", "llvmlite", "nvidia-cuda-nvrtc"):
        link_with_requirements(name, packages)
    Path("hooks").mkdir()
    write("hooks/sitecustomize.py", EMULATING)
    environment = doubles.build("cuda", tmp_path) | {
        "PYTHONPATH": str(tmp_path / "hooks"),
        "PYTHON": str(tmp_path / "machine/bin/python"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    shell("ocannlc/scripts/on_gpu.sh check --small", **environment)
    shell("ocannlc/scripts/on_gpu.sh time --small --torch-device cpu", **environment)
    rows = [json.loads(line) for line in Path("gpu-rows.jsonl").read_text().splitlines()]
    assert [row["part"] for row in rows] == ["instructions"] * 2 + ["attention"] + ["fixtures"] * 3 + ["timings"] * 2
    assert all(row["passed"] and row["device"] == "Double X" for row in rows)
    assert rows[-1]["rounds_ms"].keys() == {"ocannlc", "torch", "inductor"}
