"""Classifiers of images."""

from torch import Tensor, nn
from torch.nn import functional

from race.models.common import mlp


def two_convolutions(side: int, channels: tuple[int, int, int], dense: tuple[int, ...]) -> nn.Module:
    """LeNet's layout."""
    colours, first, second = channels
    cells = second * (((side - 4) // 2 - 4) // 2) ** 2
    return nn.Sequential(
        *(nn.Conv2d(colours, first, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *mlp(cells, *dense),
    )


def small_vgg() -> nn.Module:
    def stage(inputs: int, middle: int, outputs: int) -> list[nn.Module]:
        first, second = nn.Conv2d(inputs, middle, 3, padding=1), nn.Conv2d(middle, outputs, 3, padding=1)
        return [first, nn.ReLU(), second, nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(3, 24, 40), *stage(40, 72, 72), nn.Flatten(), *mlp(72 * 7 * 7, 100, 10))


def _feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class MixerBlock(nn.Module):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.across_tokens, self.across_channels = _feed_forward(tokens, 150), _feed_forward(width, 3 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.across_tokens(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.across_channels(self.norm2(x))


class TokenMixer(nn.Module):
    """MLP-Mixer's layout, on 13 by 13 patches."""

    def __init__(self, classes: int, width: int = 200) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, stride=8)
        self.blocks = nn.Sequential(*(MixerBlock(13 * 13, width) for _ in range(4)))
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).transpose(1, 2)).mean(1))


def _normed_convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


def _pooled_head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__()
        self.residual, wide = inputs == outputs and stride == 1, 6 * inputs
        self.layers = nn.Sequential(
            *_normed_convolution(inputs, wide, 1),
            nn.ReLU6(),
            *_normed_convolution(wide, wide, size, stride, groups=wide),
            nn.ReLU6(),
            *_normed_convolution(wide, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)


def inverted_residual() -> nn.Module:
    """MobileNetV2's layout."""
    layers, width = [*_normed_convolution(3, 20, 3, stride=2), nn.ReLU6()], 20
    for outputs, size, stride in ((28, 3, 2), (44, 5, 2), (76, 3, 2), (116, 5, 1)):
        layers += [InvertedResidual(width, outputs, size, stride), InvertedResidual(outputs, outputs, size, 1)]
        width = outputs
    return nn.Sequential(*layers, *_pooled_head(width, 101))


class DepthwiseBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
        return x + self.down(functional.gelu(self.up(normed))).permute(0, 3, 1, 2)


def depthwise_7x7() -> nn.Module:
    """ConvNeXt's layout."""
    return nn.Sequential(
        *(nn.Conv2d(3, 72, 4, stride=4), DepthwiseBlock(72), DepthwiseBlock(72)),
        *(nn.Conv2d(72, 136, 2, stride=2), DepthwiseBlock(136), DepthwiseBlock(136)),
        *_pooled_head(136, 10),
    )
