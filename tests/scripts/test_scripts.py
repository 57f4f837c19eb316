"""The shell scripts and the workflows pass their linters."""

from tests.support import ROOT, shell, tool


def test_shellcheck():
    assert shell(f"cd '{ROOT}'; {tool('shellcheck')} --external-sources scripts/*.sh .ci/run >&2").stderr == ""


def test_actionlint():
    assert shell(f"cd '{ROOT}'; {tool('actionlint')} .github/workflows/*.yml >&2").stderr == ""
