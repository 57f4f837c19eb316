import os
import sys
from pathlib import Path
from textwrap import indent
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from ocannlc.cli import options, streams
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.files import is_stream

Arguments = Annotated[
    Literal["compile", "bench"] | None,
    Option(help="Check nothing: print one fixture's arguments for that command, each ended by NUL."),
]


def check(
    request: Request,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Fixtures, or folders to search for them.")],
    update: Annotated[bool, Option("--update", help="Rewrite the goldens where the numbers are right.")] = False,
    junit: Annotated[str | None, Option(metavar="FILE", help="Also write the verdicts as JUnit XML.")] = None,
    shrink: Annotated[Path | None, Option(metavar="FOLDER", help="Write a small fixture for each mismatch.")] = None,
    arguments: Arguments = None,
    backend: options.Backend = None,
) -> None:
    """Run fixtures: their numbers on a back end, and the text of their stages."""
    from ocannlc.check.runner import Checker, exit_status, tally
    from ocannlc.check.stages import command_arguments
    from ocannlc.formats.config.fixtures import find_fixtures, read_fixture
    from ocannlc.formats.results.junit import Verdict, write_junit

    suite, verdicts = f"ocannlc.{resolve(request).text('backend')}", []
    if arguments:
        if len(found := find_fixtures(paths)) > 1 or update or junit or shrink:
            raise ConfigError("--arguments takes one fixture, and no --update, --junit or --shrink")
        words = command_arguments(read_fixture(found[0]), arguments, request)
        with streams.destination(streams.STANDARD) as file:
            file.writelines(os.fsencode(f"{word}\0") for word in words)
        return
    if junit is not None and not is_stream(junit):
        # Else a run that stops early would leave the last run's verdicts standing.
        write_junit([Verdict("check", "error", "it stopped before it had checked every fixture", 2)], suite, junit)
    for verdict in map(Checker(request, update, shrink).verdict, find_fixtures(paths)):
        verdicts.append(verdict)
        streams.write_text(f"{verdict.status:<5} {verdict.name}\n")
        print(indent(verdict.detail, " " * 6), file=sys.stderr)
    print(f"ocannlc check: {tally(verdicts)}", file=sys.stderr)
    if junit is not None:
        write_junit(verdicts, suite, junit)
    raise Exit(exit_status(verdicts))
