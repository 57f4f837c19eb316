"""scripts/sweep.sh, on a small repository of its own. Its `ssh` is a script that runs the command here."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, opencl, shell, tool, write

MODEL = "import ocannlc as oc\ndef main():\n    return oc.exp(oc.input('x', '9'))"
# It says when it is running, by a lock that only its death releases.
HANGS = "import fcntl, os, time\nfcntl.flock(held := open(os.environ['HANGING'], 'w'), fcntl.LOCK_EX)\ntime.sleep(9999)"
GIT = "git -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"

SSH = """\
#!/bin/sh
while [ "$1" != -- ]; do shift; done
echo "$2" >> "$HOSTS/calls"
[ -d "$HOSTS/$2" ] || { echo "ssh: connect to host $2: Connection refused" >&2; exit 255; }
cd "$HOSTS/$2" && XDG_CACHE_HOME=$PWD exec sh -c "$3"
"""

# For the tests of the script's own logic, it stands in for Python, and answers as the fixture's name says.
# It also fails to be prepared unless the host's lock is held.
STAND_IN = """\
#!/bin/bash
echo "${*:4}" >> "$HOSTS/commands"
case "${*:4}" in
*--arguments*) printf '%s\\0' "$5" ;;
check*opencl*) exit 3 ;;
check*hangs*) exec flock "$HANGING" sleep 9999 ;;
check*broken*) exit 2 ;;
bench*miscompiled*) exit 1 ;;
bench*unsupported*) exit 3 ;;
bench*untidy*) flock "$HANGING" sleep 90 >/dev/null 2>&1 & while flock -n "$HANGING" true; do :; done; echo '{}' ;;
--version) ! flock -n "$XDG_CACHE_HOME/ocannlc-sweep/lock" true ;;
bench*) echo '{}' ;;
report*) [ -z "${NO_REPORT:-}" ] && cp "$5" "$7" ;;
esac
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Committed with its bytecode, since every process of a sweep would otherwise compile the sources."""
    for name in ("git", "flock", "timeout"):
        tool(name)
    folder = tmp_path_factory.mktemp("it's a répository")
    for name in ("ocannlc", "formats", "passes", "profiles", "scripts"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    models = {"right 'one'": MODEL, "broken": "def main(:", "hangs": HANGS, "miscompiled": MODEL}
    for name in ("unsupported", "untidy"):
        (folder / "stand-ins" / name).mkdir(parents=True)
        write(folder / "stand-ins" / name / "fixture.yaml", "")
    for name, model in models.items():
        (fixture := folder / "fixtures" / name).mkdir(parents=True)
        write(fixture / "model.py", model)
        write(fixture / "fixture.yaml", "source: model.py")
    write(fixture / "fixture.yaml", "source: model.py\nexpect: wrong.npy")
    np.save(fixture / "wrong.npy", np.zeros(9))
    shell(
        f"""
        cd "$REPOSITORY"; python -m compileall -q --invalidation-mode unchecked-hash ocannlc formats passes
        git init -q; git add -f .; {GIT} commit -qm first
        echo 'not committed' > "fixtures/right 'one'/model.py"
        """,
        REPOSITORY=str(folder),
    )
    return folder


@pytest.fixture(autouse=True)
def machines(repository, tmp_path, monkeypatch):
    for name in ("bin", "hosts/up", "hosts/other"):
        Path(name).mkdir(parents=True)
    for name, text in (("ssh", SSH), ("stand-in", STAND_IN)):
        Path(write(f"bin/{name}", text)).chmod(0o755)
    places = {"REPOSITORY": repository, "HOSTS": "hosts", "HANGING": "hanging", "XDG_CACHE_HOME": "cache"}
    for name, place in places.items():
        monkeypatch.setenv(name, str(tmp_path / place))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


SWEEP = '"$REPOSITORY/scripts/sweep.sh" --out out --profiles reproducible --seconds 0 --python stand-in'
RIGHT = "\"fixtures/right 'one'\""


def table():
    rows = [line.split("\t") for line in Path("out/table.tsv").read_text().splitlines()[1:]]
    return {(host, Path(fixture).name, backend): verdict for verdict, host, fixture, backend, *_ in rows}


def is_hanging():
    with open("hanging", "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def eventually(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def test_a_sweep_reports_exactly_the_broken_fixture_and_the_one_that_hangs():
    opencl()
    real = f"{SWEEP} --python {sys.executable} --hosts up"
    # In two parts, so that only the cells that hang have a limit that a busy machine could reach.
    shell(f"{real} fixtures/hangs --timeout 2", 1)
    eventually(lambda: not is_hanging())
    done = shell(f"{real} --resume", 1)
    assert table() == {
        ("up", name, backend): verdict
        for name, verdicts in {
            "right 'one'": ("pass", "pass"),
            "broken": ("error", "error"),
            "hangs": ("timeout", "timeout"),
            "miscompiled": ("fail", "fail"),
        }.items()
        for backend, verdict in zip(("cpu", "opencl"), verdicts, strict=True)
    }
    assert "2 pass, 2 fail, 2 timeout, 2 error, 0 skip" in done.stderr
    assert "cells differ" in done.stdout
    rows = map(json.loads, Path("out/rows.jsonl").read_text().splitlines())
    assert [(row["name"], row["backend"], row["checked"], row["pass"]) for row in rows] == [
        ("right 'one' reproducible on up", backend, True, "replay") for backend in ("cpu", "opencl")
    ]
    assert "reproducible on up" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (RIGHT, 0, "1 pass, 0 fail, 0 timeout, 0 error, 1 skip"),
        (f"{RIGHT} fixtures/broken", 1, "1 pass, 0 fail, 0 timeout, 1 error"),
        (f"{RIGHT} fixtures/miscompiled", 1, "1 pass, 1 fail, 0 timeout, 0 error"),
        (f"{RIGHT} stand-ins/unsupported --backends cpu", 1, "1 pass, 0 fail, 0 timeout, 1 error"),
        (f"{RIGHT} --backends opencl", 1, "nothing ran"),
        (f"{RIGHT} --hosts ,", 1, "nothing ran"),
        (f"{RIGHT} --python false", 1, "could not prepare local"),
        (f"{RIGHT} scripts", 2, "there is no fixture under scripts"),
        ("--commit absent", 2, "there is no commit absent"),
        ("--timeout 0", 2, "a whole number of seconds"),
    ],
)
def test_it_is_green_only_if_something_passed_and_nothing_went_wrong(arguments, status, message):
    assert message in shell(f"{SWEEP} {arguments}", status).stderr


@pytest.mark.slow
def test_a_baseline_is_timed_in_turns_if_its_objects_are_there_and_else_by_its_rows():
    real = f"{SWEEP} {RIGHT} --python {sys.executable} --backends cpu --hosts up"

    def compared():
        return [line.split("\t")[::5] for line in Path("out/comparison.tsv").read_text().splitlines()[1:]]

    shell(f"{real} --out old")
    # No load on this machine can make the new row half again as slow as this.
    row = json.loads(Path("old/rows.jsonl").read_text()) | {"samples_ms": [1e3] * 50}
    write("old/rows.jsonl", json.dumps(row))
    shell(f"{real} --baseline old/rows.jsonl")
    assert compared() == [["same", "objects"]]
    quicker = row | {"program_sha256": "0" * 64, "samples_ms": [1e-6] * 50}
    write("old/rows.jsonl", json.dumps([quicker, row | {"name": "other"}], indent=2))
    assert "slower against the baseline" in shell(f"{real} --resume --baseline old/rows.jsonl", 1).stderr
    assert compared() == [["slower", "rows"], ["absent", "rows"]]
    # A cell that has become a skip no longer gives its row.
    write("old/rows.jsonl", json.dumps([row, row | {"backend": "metal"}]))
    shell(f"{real} --resume --backends cpu,metal --baseline old/rows.jsonl", 4)
    assert compared() == [["same", "rows"], ["inconclusive", "rows"]]
    assert "is not JSON" in shell(f"{real} --resume --baseline {write('damaged', 'oops')}", 2).stderr
    assert "would replace" in shell(f"{real} --resume --baseline out/rows.jsonl", 2).stderr


def test_nothing_outlives_its_cell():
    shell(f"{SWEEP} stand-ins/untidy --backends cpu")
    eventually(lambda: not is_hanging())


def test_a_timeout_alone_is_red():
    shell(f"{SWEEP} {RIGHT}")
    assert "1 pass, 0 fail, 1 timeout" in shell(f"{SWEEP} {RIGHT} fixtures/hangs --resume --timeout 1", 1).stderr


def test_the_report_has_the_history_and_its_failure_is_red():
    shell(f"{SWEEP} {RIGHT} --history {write('old.jsonl', '[]')}")
    assert Path("out/report.html").read_text() == "[]\n{}\n"
    assert "report could not be made" in shell(f"{SWEEP} {RIGHT} --resume", 1, NO_REPORT="1").stderr
    assert not Path("out/report.html").exists()


def test_a_host_that_is_down_is_an_error_and_is_tried_again():
    sweep = f"{SWEEP} {RIGHT} --backends cpu --hosts up,down,other"
    assert "could not prepare down: ssh: connect" in shell(sweep, 1).stderr
    assert list(table().values()) == ["pass", "error", "pass"]
    Path("hosts/down").mkdir()
    shell(f"{sweep} --resume")
    assert Path("hosts/commands").read_text().count("\nbench") == 3
    assert len(Path("out/rows.jsonl").read_text().splitlines()) == 3


def test_a_sweep_is_locked_stops_its_cell_and_resumes_at_its_own_commit():
    shell('git clone -q "$REPOSITORY" clone')
    sweep = f"REPOSITORY=clone; exec {SWEEP} fixtures/broken fixtures/hangs --backends cpu"
    with subprocess.Popen(["bash", "-c", sweep]) as running:
        try:
            eventually(is_hanging)
            assert "another sweep is running" in shell(f"{sweep} --resume".replace("exec", "timeout 60", 1), 2).stderr
        finally:
            running.terminate()
    assert running.returncode == 143
    eventually(lambda: not is_hanging())

    shell(f"cd clone; git rm -qr fixtures/hangs; {GIT} commit -qm second")
    assert "already holds a sweep" in shell(sweep, 2).stderr
    assert "cannot go on with" in shell(f"{sweep} --resume --commit HEAD", 2).stderr
    shell(f"{sweep} --resume --timeout 1", 1)
    assert list(table().values()) == ["error", "timeout"]
    assert Path("hosts/commands").read_text().count("check fixtures/broken") == 1
