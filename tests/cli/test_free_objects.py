"""The commands that time an object, or choose among its variants, when sizes are free."""

import json
from contextlib import suppress

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.errors import Error
from tests.support import ocannlc, write

MODEL = """
import ocannlc as oc


def main():
    return oc.relu(oc.param("w", output=8) @ oc.input("x", "batch,length|12"))
"""


def printed(command, capfd):
    capfd.readouterr()
    # The verdict of `compare` depends on the timing.
    with suppress(Error):
        ocannlc(f"{command} --seconds 0 --json")
    return [json.loads(line) for line in capfd.readouterr().out.splitlines()]


@pytest.fixture(autouse=True)
def model():
    write("model.py", MODEL)


def test_a_row_counts_the_traffic_of_its_own_call(capfd):
    np.savez("x.npz", x=np.ones((3, 5, 12), np.float32))
    (row,) = printed("bench model.py --dim batch=1.. --dim length=1.. --inputs x.npz", capfd)
    (kernel,) = row["kernels"]
    assert (kernel["bytes"], kernel["estimate_ms"]) == (4 * (15 * 12 + 8 * 12 + 15 * 8), 0)


def test_a_free_object_is_compared_at_the_sizes_of_a_fixed_one(capfd):
    ocannlc("compile model.py -o free.ocir")
    ocannlc("compile model.py --dim batch=2 --dim length=5 -o fixed.ocir")
    for pair in ("free.ocir fixed.ocir", "fixed.ocir free.ocir"):
        (line,) = printed(f"compare {pair}", capfd)
        assert line["inputs"] == "x: f32[2, 5, 12]" and line["old_ms"] > 0 < line["new_ms"]


def test_a_refusal_shows_the_ranges_that_the_variants_share():
    program = oc.compile("model.py", dims={"batch": [1, 2], "length": "1..64"}, reference=True)
    with pytest.raises(oc.InputError, match=r"batch=2 takes x: f32\[2, length, 12\], with length in 1\.\.64"):
        program(x=np.ones((2, 65, 12)))
