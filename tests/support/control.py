"""Runs a model with control at every stage, each read back from its file."""

import io

import numpy as np

from ocannlc import driver
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.ir.text.document import show_text
from tests.support import assert_close, stages


def read_back(unit):
    """The unit from its text, once its bytes have given the same."""
    binary.write(unit, file := io.BytesIO())
    assert read_unit(io.BytesIO(file.getvalue()), "the bytes").program == unit.program
    return read_unit(io.BytesIO(show_text(unit).encode()), "the text")


def at_every_stage(model, dims=None, **keys):
    """The shaped and affine stages on the reference evaluator, and then the object."""
    units, settings = stages(model, dims, **keys)
    graph, shaped, affine, scheduled = map(read_back, units)
    assert graph.program == units[0].program
    return [driver.runnable(unit, settings) for unit in (shaped, affine, driver.codegen(scheduled, settings))]


def assert_all_give(programs, inputs, expected, tolerance=1e-5):
    for program in programs:
        results = program(**inputs)
        assert results.keys() == expected.keys()
        for name, values in expected.items():
            assert results[name].dtype == np.asarray(values).dtype
            assert_close(results[name], values, tolerance)
