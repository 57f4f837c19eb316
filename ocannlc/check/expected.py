"""Reads the file that says what a program's results should be."""

from ocannlc.formats.errors import InputError, suggestion
from ocannlc.formats.files import PathLike
from ocannlc.formats.tensors.arrays import read_any
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.program import Program


def read_expected(path: PathLike, program: Program, *, with_weights: bool = False) -> dict[str, Array]:
    """The file may hold the program's inputs too. An array with no name is that of the only output."""
    found, results = read_any(path), [*program.outputs, *(program.weights if with_weights else ())]
    if not isinstance(found, dict):
        if len(program.outputs) > 1:
            raise InputError(f"{path} holds one array with no name, and the outputs are {', '.join(program.outputs)}")
        return dict.fromkeys(program.outputs, found)
    for name, array in found.items():
        if name not in results and name not in program.inputs and not array.dtype.hasobject:
            kinds = "an output or a weight" if with_weights else "an output"
            raise InputError(f"{path} names {name!r}, which is not {kinds}{suggestion(name, results)}")
    named = set(results).difference(program.inputs).union(program.outputs)
    if expected := {name: array for name, array in found.items() if name in named}:
        return expected
    raise InputError(f"{path} names none of the outputs {', '.join(program.outputs)}, so nothing would be checked")
