"""scripts/gpu_check.py, as far as it is quick with no card."""

import sys
from pathlib import Path

import pytest

from tests.support import ROOT, opencl, shell


@pytest.mark.slow
def test_the_timings_check_and_race_a_step():
    opencl()
    options = "--backend opencl --small --parts timings --no-compile"
    done = shell(f"{sys.executable} '{ROOT}/scripts/gpu_check.py' {options}", XDG_CACHE_HOME=str(Path.cwd()))
    assert "| mlp_small bf16 |" in done.stdout and "| mlp_small f32 |" in done.stdout


def test_with_no_driver_it_says_so():
    done = shell(f"OCL_ICD_VENDORS=$PWD {sys.executable} '{ROOT}/scripts/gpu_check.py' --backend opencl", 3)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
