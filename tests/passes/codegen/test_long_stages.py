"""A stage may be as deep as the IR allows, and its code is still written within Python's recursion limit."""

import numpy as np
import pytest

import ocannlc as oc
from tests.support.gpu.dialects import with_reference

LENGTH = 250
TABLE = np.roll(np.arange(7), -1)


def chain(link):
    y, table = oc.input("x", "3", dtype="i64"), oc.input("table", "7", dtype="i64")
    for _ in range(LENGTH):
        y = link(y, table)
    return {"y": y, "table": table}


def added(y, _):
    return y + 1


def looked_up(y, table):
    return oc.gather("v; i => i", table, y, along="v")


@pytest.mark.parametrize(
    ("link", "expected"), [(added, np.arange(3) + LENGTH), (looked_up, (np.arange(3) + LENGTH) % 7)]
)
def test_a_long_chain(link, expected):
    for program in (oc.compile(chain(link)), with_reference("opencl", chain(link))[0]):
        assert program(x=np.arange(3), table=TABLE)["y"].tolist() == expected.tolist()
