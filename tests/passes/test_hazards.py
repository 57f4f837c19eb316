"""Small models that each stand for a kind of fault which optimising compilers are prone to."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import ocannlc as oc

CASES = json.loads(Path(__file__).with_name("hazards.json").read_text())


def array(described):
    if "fill" in described:
        return np.full(described["shape"], described["fill"], described["dtype"])
    cells = [float(cell) if isinstance(cell, str) else cell for cell in described["values"]]
    return np.array(cells, described["dtype"]).reshape(described["shape"])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("search", ["none", "model"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_hazard(case, search, threads):
    program = oc.compile(onnx.parser.parse_model(case["model"]), set={"schedule.search": search, "threads": threads})
    got = program(**{name: array(described) for name, described in case["inputs"].items()})
    assert got.keys() == case["outputs"].keys()
    for name, described in case["outputs"].items():
        np.testing.assert_allclose(
            got[name], array(described), case["rtol"], case["atol"], err_msg=f"{name}: {case['why']}", strict=True
        )
