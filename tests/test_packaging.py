"""The package as users install it."""

import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

from tests.support import ROOT, shell

SOURCES = {
    "ocannlc": "ocannlc",
    "formats": "ocannlc.formats",
    "passes": "ocannlc.passes",
    "profiles": "ocannlc.profiles",
}


def test_the_listed_packages_are_those_of_the_tree():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join((package, *path.parent.relative_to(ROOT / folder).parts))
        for folder, package in SOURCES.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(listed) == found


def test_a_wheel_holds_one_package_that_runs_outside_the_checkout():
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, f"source/{folder}", symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    shell(f"{sys.executable} -m build --wheel --outdir dist source")
    zipfile.ZipFile(next(Path("dist").glob("*.whl"))).extractall("installed")
    assert sorted(path.name.partition("-")[0] for path in Path("installed").iterdir()) == ["ocannlc", "ocannlc"]
    in_wheel, in_tree = (
        sorted(path.name for path in top.glob("passes/export/library/*")) for top in (Path("installed/ocannlc"), ROOT)
    )
    assert in_wheel == in_tree != []
    done = shell(
        """
        python -c 'import ocannlc.passes.lower as module; print(module.__file__)'
        python -m ocannlc compile --einsum 'i=>0' --operand 40 --profile reproducible |
            python -m ocannlc bench --seconds 0
        """,
        PYTHONPATH=str(Path("installed").absolute()),
    )
    assert "installed/ocannlc/passes/lower" in done.stdout
    assert "checked against the reference" in done.stdout
