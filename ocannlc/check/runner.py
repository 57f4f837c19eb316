"""Gives each fixture its verdict."""

import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ocannlc import driver
from ocannlc.check.assertions import Mismatch, assert_numbers, assert_same_results
from ocannlc.check.goldens import Golden, goldens_of
from ocannlc.check.isolation import Died, isolated
from ocannlc.check.stages import Skipped, own_settings, settings_of
from ocannlc.formats.config.fixtures import FIXTURE_NAME, Fixture, read_fixture
from ocannlc.formats.config.settings import Request, Settings
from ocannlc.formats.errors import CheckError, Error
from ocannlc.formats.results.junit import Status, Verdict
from ocannlc.runtime.inputs import Supplied

_BUG = 70
_WORST_FIRST = (_BUG, CheckError.exit_status, Error.exit_status, Skipped.exit_status, 0)


@dataclass(frozen=True)
class Checker:
    request: Request
    update: bool = False
    shrink_into: Path | None = None

    def verdict(self, path: Path) -> Verdict:
        """Each fixture gets a process of its own: two may each have a `helper.py`, and wrong code may crash."""
        for name in ("frontend.python", "shapes", "lower", "schedule", "codegen"):
            driver.preload(name)
        start = time.perf_counter()
        try:
            verdict = isolated(partial(self._judged, path))
        except Died as death:
            verdict = Verdict(_name(path), "error", str(death), Error.exit_status)
        if verdict.status == "fail" and self.shrink_into:
            verdict = replace(verdict, detail=f"{verdict.detail}\n{self._shrunk(path, self.shrink_into)}")
        return replace(verdict, seconds=time.perf_counter() - start)

    def _judged(self, path: Path) -> Verdict:
        status: Status
        try:
            return Verdict(_name(path), "pass", self._check(path), 0)
        except CheckError as error:
            status, detail, code = "fail", str(error), error.exit_status
        except Skipped as error:
            status, detail, code = "skip", str(error), error.exit_status
        except (Error, MemoryError) as error:
            status, detail, code = "error", str(error) or "this machine has run out of memory", Error.exit_status
        except Exception:
            status, detail, code = "error", f"this is a bug in ocannlc\n{traceback.format_exc().rstrip()}", _BUG
        return Verdict(_name(path), status, detail, code)

    def _check(self, path: Path) -> str:
        fixture = read_fixture(path)
        settings, own = settings_of(fixture, self.request), own_settings(fixture, self.request)
        supplied = Supplied.read(fixture.inputs, {})
        report = assert_numbers(fixture, settings, supplied)
        goldens = goldens_of(fixture, own, supplied.arrays)
        differences = {golden.path: found for golden in goldens if (found := golden.difference())}
        if differences and not self.update:
            raise CheckError("\n".join(differences.values()))
        stale = [golden for golden in goldens if golden.path in differences or not golden.is_of_this_model()]
        if not (stale and self.update):
            return f"{report}, and with {_names(goldens)}" if goldens else report
        if differences and _values(own) != _values(settings):
            # What is about to be promoted is the program under the fixture's own settings.
            assert_numbers(fixture, own, supplied)
        for golden in stale:
            _refuse_changed_results(golden, fixture, own, supplied)
        for golden in stale:
            golden.write()
        return f"{report}; updated {_names(stale)}"

    def _shrunk(self, path: Path, parent: Path) -> str:
        try:
            folder, achieved = isolated(partial(self._shrink, path, parent))
        except Died as death:
            folder, achieved = None, str(death)
        if folder is None:
            return f"it was not shrunk: {achieved}"
        if Checker(self.request).verdict(folder / FIXTURE_NAME).status != "fail":
            return f"{folder} holds a smaller program, which failed once but does not fail as a fixture"
        return f"{folder} still fails, shrunk {achieved}"

    def _shrink(self, path: Path, parent: Path) -> tuple[Path | None, str]:
        from ocannlc.check.shrinking import shrink

        try:
            fixture = read_fixture(path)
            try:
                assert_numbers(fixture, settings_of(fixture, self.request), Supplied.read(fixture.inputs, {}))
            except Mismatch as mismatch:
                return shrink(mismatch.trial, parent, path.parent.resolve().name)
        except Error as error:
            return None, str(error)
        return None, "its numbers are right"


def _name(path: Path) -> str:
    return (path.parent if path.name == FIXTURE_NAME else path).as_posix()


def _names(goldens: Sequence[Golden]) -> str:
    return ", ".join(golden.path.name for golden in goldens)


def _refuse_changed_results(golden: Golden, fixture: Fixture, settings: Settings, supplied: Supplied) -> None:
    """The reference evaluator cannot see a fault in `frontend` or `shapes`, but a golden of the same model can."""
    if not (golden.is_of_this_model() and (kept := golden.runnable())):
        return
    try:
        assert_same_results(fixture, settings, supplied, kept, golden.unit)
    except Error as error:
        raise CheckError(
            f"the model is the same, and its results differ from those of {golden.path.name}, so nothing is updated; "
            f"if the new ones are right, delete that file first\n{error}"
        ) from None


def _values(settings: Settings) -> dict[str, object]:
    return {key: setting.value for key, setting in settings.chosen.items()}


def exit_status(verdicts: Sequence[Verdict]) -> int:
    """0 only if every fixture passed."""
    return min((verdict.exit_status for verdict in verdicts), key=_WORST_FIRST.index)


def tally(verdicts: Sequence[Verdict]) -> str:
    counts = {"passed": "pass", "failed": "fail", "in error": "error", "skipped": "skip"}
    return ", ".join(f"{sum(v.status == status for v in verdicts)} {word}" for word, status in counts.items())
