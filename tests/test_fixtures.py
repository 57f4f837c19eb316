"""Each bundled model is also a regression check: natively, it must agree with the reference evaluator."""

import pytest
import yaml

from tests.support import FIXTURES, shell


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in FIXTURES.glob("*/fixture.yaml")), ids=lambda p: p.name
)
def test_fixture(folder):
    fixture = yaml.safe_load((folder / "fixture.yaml").read_text())
    defines, dims = (
        " ".join(f"{option} {name}={value}" for name, value in fixture.get(key, {}).items())
        for key, option in (("define", "-D"), ("dims", "--dim"))
    )
    done = shell(
        f"""
        ocannlc frontend {folder / fixture["source"]} {defines} | ocannlc shapes {dims} -o shaped.ocir
        ocannlc run shaped.ocir --random-inputs -o want.npz
        ocannlc lower shaped.ocir | ocannlc schedule | ocannlc codegen | ocannlc run --random-inputs --expect want.npz
        """
    )
    assert "as expected" in done.stderr
