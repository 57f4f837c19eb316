"""Each workload as a PyTorch module and its inputs. The further models have sizes that divide badly."""

from collections.abc import Callable

import torch
from torch import Tensor, nn, randn

from race.models import published
from race.models.common import Increment, Product, WithLoss, mlp
from race.models.language import Gpt, rotary_gqa
from race.models.vision import TokenMixer, depthwise_7x7, inverted_residual, small_vgg, two_convolutions

Built = tuple[nn.Module, tuple[Tensor, ...]]


def _ids(limit: int, *shape: int) -> Tensor:
    return torch.randint(0, limit, shape)


def _classifying(model: nn.Module, classes: int, batch: int, *shape: int) -> Built:
    return WithLoss(model), (randn(batch, *shape), _ids(classes, batch))


def _predicting(model: nn.Module, vocabulary: int, *shape: int) -> Built:
    return WithLoss(model), (_ids(vocabulary, *shape), _ids(vocabulary, *shape))


def _gpt2_mini(batch: int = 8, layers: int = 4) -> Built:
    return _predicting(Gpt(layers, width=256, heads=8, hidden=1024, vocabulary=1024, length=128), 1024, batch, 128)


def _gpt2_wide() -> Built:
    """Two layers of GPT-2's own size, on enough tokens to fill a GPU."""
    return _predicting(Gpt(2, width=768, heads=12, hidden=3072, vocabulary=8192, length=1024), 8192, 8, 1024)


_BUILDERS: dict[str, Callable[[], Built]] = {
    "gemm_1024": lambda: (Product(), (randn(1024, 1024), randn(1024, 1024))),
    "gpt2_mini": _gpt2_mini,
    "minilm": lambda: (published.minilm(), (_ids(30000, 1, 128),)),
    "resnet18": lambda: (published.resnet18(), (randn(1, 3, 224, 224),)),
    "gpt2_prefill": lambda: (published.gpt2(), (_ids(50000, 1, 128),)),
    "gpt2_mini_train": _gpt2_mini,
    "mlp_small": lambda: _classifying(mlp(2, 64, 64, 2), 2, 64, 2),
    "mlp_wide": lambda: _classifying(mlp(256, 1024, 1024, 10), 10, 256, 256),
    "lenet": lambda: _classifying(two_convolutions(32, (1, 6, 16), (120, 84, 10)), 10, 64, 1, 32, 32),
    "cifar_conv": lambda: _classifying(two_convolutions(44, (3, 32, 64), (128, 84, 10)), 10, 64, 3, 44, 44),
    "rotary_gqa": lambda: (rotary_gqa(3, 2003, 197), (_ids(2003, 2, 197),)),
    "token_mixer": lambda: (TokenMixer(37), (randn(3, 3, 104, 104),)),
    "inverted_residual": lambda: (inverted_residual(), (randn(1, 3, 202, 202),)),
    "depthwise_7x7": lambda: (depthwise_7x7(), (randn(2, 3, 152, 152),)),
    "rotary_gqa_train": lambda: _predicting(rotary_gqa(2, 2003, 101), 2003, 3, 101),
    "token_mixer_train": lambda: _classifying(TokenMixer(37), 37, 3, 3, 104, 104),
    "depthwise_7x7_train": lambda: _classifying(depthwise_7x7(), 10, 6, 3, 88, 88),
    "small_vgg_train": lambda: _classifying(small_vgg(), 10, 25, 3, 30, 30),
    "gemm_2048": lambda: (Product(), (randn(2048, 2048), randn(2048, 2048))),
    "gpt2_wide": _gpt2_wide,
    "gpt2_wide_train": _gpt2_wide,
    "resnet18_batch_64": lambda: (published.resnet18(), (randn(64, 3, 224, 224),)),
    "one_addition": lambda: (Increment(), (randn(1),)),
    "gpt2_mini_batch_80": lambda: _gpt2_mini(batch=80),
    "gpt2_mini_depth_40": lambda: _gpt2_mini(layers=40),
}


def build(name: str) -> Built:
    """Every process gets the same weights and inputs."""
    torch.manual_seed(42)
    module, inputs = _BUILDERS[name]()
    return module.eval(), inputs
