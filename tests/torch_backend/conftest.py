import pytest
import torch

from ocannlc import driver


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def objects(monkeypatch):
    """Every object that is compiled."""
    made, codegen = [], driver.codegen
    monkeypatch.setattr(driver, "codegen", lambda *given: made.append(codegen(*given)) or made[-1])
    return made
