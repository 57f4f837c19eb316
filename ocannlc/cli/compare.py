import io
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ocannlc.bench.compare import gate
from ocannlc.bench.compare.rows import compare_rows
from ocannlc.bench.compare.verdicts import DEFAULT_THRESHOLD
from ocannlc.cli import options, streams
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import ConfigError, InputError
from ocannlc.formats.ir.unit import require_stage
from ocannlc.formats.results.bench_rows import read_rows

Threshold = Annotated[str, Option(metavar="PERCENT", help="The least change that counts.")]
Seconds = Annotated[float | None, Option(min=0, max=3600, help="How long to time each variant, at first. Default: 1.")]


def compare(
    request: Request,
    trial: options.Trial,
    old: Annotated[str, Argument(metavar="OLD", help="A file of bench rows, or an object.", show_default=False)],
    new: Annotated[str, Argument(metavar="NEW", help="Another of the same kind, or - for standard input.")],
    threshold: Threshold = f"{DEFAULT_THRESHOLD:.0%}",
    as_json: Annotated[bool, Option("--json", help="A line of JSON for each pair in place of the table.")] = False,
    only: Annotated[list[str] | None, Option(metavar="GLOB", help="Compare just the rows with such names.")] = None,
    seconds: Seconds = None,
    name: Annotated[str | None, Option("--name", help="What to call two objects. Default: NEW's name.")] = None,
) -> None:
    """Say whether NEW is slower than OLD. Exits 1 if it is, and 4 if it is too noisy to tell."""
    resolve(request)
    least = gate.parse_threshold(threshold)
    files = [streams.read_bytes(source) for source in (old, new)]
    are_objects = {bool(data) and binary.looks_binary(data) for data, _ in files}
    if are_objects == {False}:
        if seconds is not None or name or trial != options.Trial():
            raise ConfigError("rows are already timed; --seconds, --name, inputs and tolerances are for two objects")
        comparisons = compare_rows(read_rows(*files[0]), read_rows(*files[1]), least, only or ())
    elif are_objects == {True}:
        from ocannlc.bench.compare.objects import Side, compare_objects
        from ocannlc.bench.variants import Variants
        from ocannlc.runtime.inputs import Supplied

        if only:
            raise ConfigError("--only is for files of rows")
        sides = []
        while files:
            data, source = files.pop(0)
            require_stage(unit := read_unit(io.BytesIO(data), source), "compare", "object")
            sides.append(Side(source, unit, resolve(request, unit.settings, running=True)))
        supplied = Supplied.read(trial.inputs, options.pairs("--input", trial.singles))
        variants = Variants(supplied, trial.seed, trial.expect, trial.rtol, trial.atol)
        name = name or Path(old if new == streams.STANDARD else new).stem
        comparisons = compare_objects(name, sides[0], sides[1], variants, 1.0 if seconds is None else seconds, least)
    else:
        raise InputError(f"give two files of rows or two objects; of {old} and {new}, only one is IR")
    lines = map(gate.comparison_line, comparisons) if as_json else [gate.comparison_table(comparisons)]
    streams.write_text("".join(lines))
    gate.require_no_slowdown(comparisons)
