"""The tour shows what its commands really print."""

import re
from pathlib import Path

import pytest

from tests.support import ROOT, TARGETS, ocannlc, shell

PAGE = (ROOT / "docs/tour.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def squeezed(text):
    """Whole lines, whatever their tabs and spaces."""
    return "".join(f"\n{' '.join(line.split())}" for line in text.splitlines() if line.strip()) + "\n"


@pytest.mark.skipif("x86-64-v3" not in TARGETS, reason="the tour runs AVX2 code")
def test_each_command_prints_what_the_tour_shows(monkeypatch, capfd):
    Path("model.py").write_text(blocks("py")[0])
    _, export, *steps = re.split(r"(?m)^\$ ", "".join(blocks("console")))
    for setting in export.split()[1:]:
        monkeypatch.setenv(*setting.split("="))
    assert len(steps) > 10
    for command, shown in (step.split("\n", 1) for step in steps):
        if command.startswith(("echo", "ocannlc check")):
            done = shell(command)
            printed = squeezed(done.stdout + done.stderr)
        else:
            assert not ocannlc(command.removeprefix("ocannlc "))
            printed = squeezed("".join(capfd.readouterr()))
        for excerpt in re.split(r"(?m)^\.\.\.$", shown):
            assert squeezed(excerpt) in printed, f"`{command}` prints something else now; update docs/tour.md"
