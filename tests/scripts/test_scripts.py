"""The shell scripts and the workflows pass their linters."""

import pytest
import yaml

from tests.support import ROOT, shell, tool


def test_shellcheck():
    assert shell(f"cd '{ROOT}'; {tool('shellcheck')} --external-sources scripts/*.sh .ci/run >&2").stderr == ""


def test_actionlint():
    assert shell(f"cd '{ROOT}'; {tool('actionlint')} .github/workflows/*.yml >&2").stderr == ""


@pytest.mark.parametrize(
    ("name", "days", "words"),
    [
        ("tests", 0, ["push:", "pull_request:", "bash .ci/run"]),
        ("platforms", 2, ["windows-latest", "macos-latest", "pytest"]),
        ("sweep", 7, ["scripts/sweep.sh --commit"]),
    ],
)
def test_workflows_run_what_and_when_the_manual_says(name, days, words):
    text = (ROOT / f".github/workflows/{name}.yml").read_text()
    weekdays = [when["cron"].split()[4] for when in yaml.load(text, yaml.BaseLoader)["on"].get("schedule", [])]
    assert sum(7 if found == "*" else len(found.split(",")) for found in weekdays) == days
    assert all(word in text for word in words)
