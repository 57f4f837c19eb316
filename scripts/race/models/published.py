"""Models of the transformers package, which takes seconds to import."""

from torch import Tensor, nn


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        model.config.use_cache = False

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def minilm() -> nn.Module:
    from transformers import AutoModel

    return FirstOutput(AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))


def gpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return FirstOutput(AutoModelForCausalLM.from_pretrained("openai-community/gpt2"))


def resnet18() -> nn.Module:
    """With random weights."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000)
    return FirstOutput(ResNetForImageClassification(config))
