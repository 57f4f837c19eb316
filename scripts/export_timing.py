"""Times calls of an exported model from a loop in C and from Python, after checking that both give the same bits."""

import ctypes
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import typer
from race.tables import print_table, ratio_text

import ocannlc as oc
from ocannlc.bench.timing import in_turns, median_seconds
from ocannlc.runtime.inputs import Supplied

TRIALS, ROUNDS, ROUND_SECONDS = 5, 8, 0.25


def trial(folder: Path, file: Path | None) -> tuple[float, float]:
    """The median ms of a call from C and from Python. Both load anew, since where weights lie moves a time a little."""
    program, library = oc.load(folder / "model.ocir"), ctypes.CDLL(folder / "timing.so")
    library.load.restype = library.call.restype = ctypes.c_char_p
    given = Supplied.read(file, {}).inputs_of(program, seed=0)
    inputs = {name: np.array(given[name], port.dtype, order="C") for name, port in program.inputs.items()}
    expected = program(**inputs)
    outputs = {name: np.zeros_like(array) for name, array in expected.items()}
    ports = [(ctypes.c_void_p * len(side))(*(x.ctypes.data for x in side.values())) for side in (inputs, outputs)]
    if problem := library.load(bytes(folder / "model.weights")) or library.call(*ports, 1):
        sys.exit(problem.decode())
    if wrong := [name for name, array in expected.items() if outputs[name].tobytes() != array.tobytes()]:
        sys.exit(f"C and Python give different bits for {', '.join(wrong)}")
    from_python = partial(median_seconds, partial(program, **inputs), ROUND_SECONDS)
    # C makes a millisecond of calls at a time, so that the cost of getting there is lost.
    batch = max(int(1e-3 / from_python()), 1)
    timers = {"C": lambda: median_seconds(partial(library.call, *ports, batch), ROUND_SECONDS) / batch}
    seconds = in_turns(timers | {"Python": from_python}, ROUNDS)
    return 1e3 * median(seconds["C"]), 1e3 * median(seconds["Python"])


def main(model: Path, inputs: Path | None = None) -> None:
    """MODEL is an object, or a model to compile. Inputs that the .npz file --inputs lacks are seeded and random."""
    with TemporaryDirectory() as name:
        (oc.load if model.suffix == ".ocir" else oc.compile)(model).save((folder := Path(name)) / "model.ocir")
        subprocess.run([sys.executable, "-m", "ocannlc", "export", folder / "model.ocir", "-o", folder], check=True)
        sources = [Path(__file__).absolute().with_suffix(".c"), folder / "libmodel.so", f"-Wl,-rpath,{folder}"]
        subprocess.run(["cc", "-O2", "-I.", "-shared", "-fPIC", *sources, "-o", "timing.so"], cwd=folder, check=True)
        c_ms, python_ms = zip(*(trial(folder, inputs) for _ in range(TRIALS)), strict=True)
    row = [model.stem, f"{median(c_ms):.3g}", f"{median(python_ms):.3g}", ratio_text(c_ms, python_ms)]
    print_table(["Model", "From C, ms", "From Python, ms", "C over Python"], [row])


if __name__ == "__main__":
    typer.run(main)
