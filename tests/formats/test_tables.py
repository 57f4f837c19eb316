"""CSV files as inputs."""

from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.tensors.arrays import read_arrays
from ocannlc.formats.tensors.datasets import fit_to_inputs

X, Y = [[1.5, 2], [-3, 4e-3]], [1, 0]


def read(text, **shapes):
    Path("data.csv").write_bytes(text.encode())
    return fit_to_inputs(read_arrays("data.csv"), shapes or {"x": (None, 2), "y": (None,)})


@pytest.mark.parametrize(
    "text",
    [
        "x0,x1,y\n1.5,2,1\n-3,4e-3,0\n",
        "y,X_10,X_9,name\n1,2,1.5,a\n0,.004,-3,b",
        '\ufeff"a", "b", "y"\r\n1.5, 2, True\r\n\r\n-3, 0.004, False\r\n,,\r\n',
        "a,b,,y,\n1.5,2,,1,\n-3,4e-3,,0,\n",
        "label,a,b,id\n1,1.5,2,7\n0,-3,4e-3,8\n",
        "a;b;target\n1,5;2;1\n-3;0,004;0\n",
        ",0,1,label\n7,1.5,2,1\n8,-3,0.004,0\n",
        "id\ta\tb\tclass\n7\t1.5\t2\t1\n8\t-3\t0.004\t0\n",
        "# x,x,y\n1.5,2,1\n-3,4e-3,0\n",
        "# x0 x1 y\n1.5 2 1\n-3 4e-3 0\n",
    ],
)
def test_the_header_assigns_the_columns(text):
    np.testing.assert_equal(read(text), {"x": X, "y": Y})


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n-3,.004",
        "1.5 2\n-3 .004",
        "0,1\n1.5,2.0\n-3,.004",
        "1.5,2,\n-3,.004,",
        "Title,\n,\n1.5,2\n-3,.004",
        "a,b,y\n1.5,2,1\n-3,.004,0",
    ],
)
def test_a_sole_input_needs_no_header_and_takes_its_own_shape(text):
    np.testing.assert_equal(read(text, x=(None, 1, 2)), {"x": np.reshape(X, (2, 1, 2))})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,5,6", "does not say which columns are x and which are y"),
        ("a,b,y\n1,,3", "line 2, column 2: expected a number, and found ''"),
        ("a,b,y\n1,2,3\n\n1,2", "line 4: it has 2 columns"),
        ("a,b,y\n1,2,9007199254740993", "9007199254740993 is too large"),
        ('a,b,y\n1,2,"3', "line 2"),
        ("a;b;y\n1,5;1.234;0", "1.234 beside decimal commas"),
        ("a,b,y\n", "no rows"),
        ("id,a,b,y\n1,2,3,1\nTotal,2,3,1", "line 3: this row sums up the others"),
    ],
)
def test_what_would_be_a_guess_is_refused(text, message):
    with pytest.raises(oc.Error, match=message):
        read(text)
