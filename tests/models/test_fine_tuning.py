"""A pretrained ResNet-18 in training mode, with its first layers frozen, follows PyTorch by both routes."""

import copy

import pytest
import torch
from torch import nn

import ocannlc as oc
from tests.models.test_published import resnet
from tests.support.pytorch import compiled

pytestmark = pytest.mark.slow

RATE, MOMENTUM, STEPS = 1e-3, 0.9, 5


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = resnet("timm/resnet18.a1_in1k")[0]
        for frozen in (self.network.conv1, self.network.bn1, self.network.layer1):
            frozen.requires_grad_(False)

    def forward(self, pixels, labels):
        return nn.functional.cross_entropy(self.network(pixels), labels, label_smoothing=0.1)


def in_a_loop(module, batches, run):
    optimizer, losses = torch.optim.SGD(module.parameters(), RATE, MOMENTUM), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := run(*batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def by_torch_compile(module, batches):
    return in_a_loop(module, batches, compiled(module))


def by_export(module, batches):
    keys = {"train.lr": RATE, "train.momentum": MOMENTUM}
    step = oc.compile(torch.export.export(module, batches[0]), optimizer="sgd", set=keys)
    losses = [step(pixels=pixels.numpy(), labels=labels.numpy())["out"].item() for pixels, labels in batches]
    oc.save_checkpoint("tuned.safetensors", step.weights)
    oc.load_into(module, "tuned.safetensors")
    return losses


@pytest.mark.parametrize("route", [by_torch_compile, by_export])
def test_five_steps(route):
    torch.manual_seed(0)
    ours, batches = WithLoss(), [(torch.randn(8, 3, 128, 128), torch.randint(1000, (8,))) for _ in range(STEPS)]
    start, theirs = copy.deepcopy(ours.state_dict()), copy.deepcopy(ours)
    assert route(ours, batches) == pytest.approx(in_a_loop(theirs, batches, theirs), rel=1e-3)
    for name, expected in theirs.state_dict().items():
        move, error = ((expected - other[name]).double().norm() for other in (start, ours.state_dict()))
        # A ReLU near zero may go either way, so gradients agree less well than statistics do.
        assert error <= (1e-3 if "running" in name else 0.05) * move, name
