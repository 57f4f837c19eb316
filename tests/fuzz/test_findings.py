"""Faults that the fuzzers found, each cut down to its cause."""

import io

import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.config.settings import Request, resolve

GRAPH = """ocannlc(format_version=1, stage="graph", passes=[])
origin("here")
w: f32 = param("w", inline(b"12345678"), input=[], output=row("2"), explicit=True)
y: f32 = contract([2], [read(w, [i0 + k0])], over=[2])
output("y", y)
"""


def shaped(text):
    return driver.shapes(read_unit(io.BytesIO(text.encode()), "file"), resolve(Request({})), {})


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("12345678", "1234567", "w holds 7 bytes, not 8"),
        ('output("y", y)', "", "no output"),
        ('output("y", y)', 'output("y", y)\noutput("y", w)', "two outputs are named 'y'"),
        ('output("y", y)', 'output("y", y)\nupdate(w, y)\nupdate(w, y)', "updated only once"),
        *(
            ("i0 + k0", subscript, "not an affine index")
            for subscript in ("i0 * k0 + i0", "i0 * 1.5", "i0 + 0.5", "i0 // k0", "i0 % -2", "where(i0, 0, 1)")
        ),
    ],
)
def test_a_graph_that_only_sizes_show_to_be_wrong_is_refused(old, new, reason):
    shaped(GRAPH)
    with pytest.raises(oc.Error, match=reason):
        shaped(GRAPH.replace(old, new))
