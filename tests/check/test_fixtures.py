"""Each bundled model is also a regression check."""

import pytest

from tests.support import FIXTURES, shell


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FIXTURES.glob("*/fixture.yaml")))
def test_fixture(name):
    assert "1 passed" in shell(f"ocannlc check '{FIXTURES / name}'").stderr
