"""Times a model's call from a C program and from Python, after checking that both give the same bits.

The two take turns, in alternating order. Each trial starts both afresh, because where the weights lie in memory
moves a time by a few percent. It prints a Markdown table.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import ocannlc as oc
from ocannlc.bench.timing import in_turns, repeat, seconds_of
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.inputs import random_inputs

TRIALS, ROUNDS, ROUND_SECONDS = 5, 8, 0.25


def trial(folder: Path, inputs: dict[str, Array]) -> list[tuple[float, float]]:
    """For each round, the median seconds of a call from C and from Python."""
    program = oc.load(folder / "model.ocir")
    expected = program(**inputs)
    with subprocess.Popen(["./timing"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder, env={}) as native:

        def from_c(count: int) -> float:
            assert native.stdin and native.stdout
            native.stdin.write(b"%d\n" % count)
            native.stdin.flush()
            return statistics.median(map(float, native.stdout.readline().split()))

        def from_python(count: int) -> float:
            return statistics.median(repeat(partial(seconds_of, partial(program, **inputs)), 0, count))

        count = min(max(round(ROUND_SECONDS / max(from_c(3), from_python(3))), 3), 100_000)
        for number, (name, array) in enumerate(expected.items()):
            if (folder / f"out{number}").read_bytes() != array.tobytes():
                sys.exit(f"C and Python give different bits for {name}")
        seconds = in_turns({side: partial(side, count) for side in (from_c, from_python)}, ROUNDS)
    return list(zip(*seconds.values(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an object, or a model to compile")
    parser.add_argument("--inputs", help="an .npz file; the default is seeded random inputs")
    arguments = parser.parse_args()
    program = (oc.load if arguments.model.suffix == ".ocir" else oc.compile)(arguments.model)
    given = np.load(arguments.inputs) if arguments.inputs else random_inputs(program.entries[0], 0)
    inputs = {name: np.array(given[name], port.dtype, order="C") for name, port in program.inputs.items()}
    with tempfile.TemporaryDirectory() as name:
        program.save((folder := Path(name)) / "model.ocir")
        del program
        for number, array in enumerate(inputs.values()):
            array.tofile(folder / f"in{number}")
        subprocess.run([sys.executable, "-m", "ocannlc", "export", folder / "model.ocir", "-o", folder], check=True)
        source = Path(__file__).absolute().with_suffix(".c")
        build = ["cc", "-O2", "-I.", str(source), "libmodel.a", "-lm", "-lpthread", "-o", "timing"]
        subprocess.run(build, cwd=folder, check=True)
        rounds = [pair for _ in range(TRIALS) for pair in trial(folder, inputs)]
    c_ms, python_ms = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles([c / python for c, python in rounds])
    print("| Model | From C, ms | From Python, ms | C over Python | Its quartiles |\n|---|---|---|---|---|")
    print(f"| {arguments.model.stem} | {c_ms:.3g} | {python_ms:.3g} | {middle:.2f} | {low:.2f} to {high:.2f} |")


if __name__ == "__main__":
    main()
