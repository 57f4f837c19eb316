import runpy
from contextlib import chdir

import numpy as np
import pytest

from tests.passes.export.support import HERE, PLAIN_TARGET, Library
from tests.support import FIXTURES, shell, tool

RECIPE = "--optimizer adamw --set train.lr=1e-2 --set train.schedule=cosine --set train.clip_norm=5"


@pytest.fixture(scope="session")
def net(tmp_path_factory):
    """A serving library, with its object beside it."""
    tool("cc")
    narrow = "--set 'precision.weights=eight=e4m3,half=f16,brain=bf16'"
    with chdir(folder := tmp_path_factory.mktemp("net")):
        shell(
            f"""
            ocannlc compile {HERE}/awkward.py --dim batch=3,70 {narrow} --set threads=2 \
                --set cpu.target={PLAIN_TARGET} -o net.ocir
            ocannlc export net.ocir -o .
            """
        )
    return Library(folder, "net")


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A folder with the digits as .npz, and as the raw cells that `train.c` reads."""
    with chdir(folder := tmp_path_factory.mktemp("digits")):
        runpy.run_path(FIXTURES / "digits" / "data.py")
        for part in ("train", "held_out"):
            with np.load(f"{part}.npz") as arrays:
                arrays["x"].astype("f4").tofile(f"{part}.x")
                arrays["y"].astype("i8").tofile(f"{part}.y")
    return folder


@pytest.fixture(scope="session")
def step(tmp_path_factory):
    """A training step for the digits, with its object beside it."""
    tool("cc")
    with chdir(folder := tmp_path_factory.mktemp("step")):
        shell(
            f"""
            ocannlc compile {HERE}/learner.py {RECIPE} --set threads=2 --set cpu.target={PLAIN_TARGET} -o step.ocir
            ocannlc export -o . --name step <step.ocir
            """
        )
    return Library(folder, "step")
