"""What is raced, and against whom. `models` has the models themselves, which need PyTorch."""

import os
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "ocannlc-race"
OURS = "ocannlc"
ENGINES = {
    OURS: "ocannlc",
    "torch": "PyTorch",
    "inductor": "`torch.compile`",
    "ort": "ONNX Runtime",
    "openvino": "OpenVINO",
    "jax": "JAX",
    "openblas": "OpenBLAS",
}
# Each has a table and a geometric mean of its own.
GROUPS = {
    "inference": ("gemm_1024", "gpt2_mini", "minilm", "resnet18", "gpt2_prefill"),
    "training": ("gpt2_mini_train", "mlp_small", "mlp_wide", "lenet", "cifar_conv"),
    "further_inference": ("rotary_gqa", "token_mixer", "inverted_residual", "depthwise_7x7"),
    "further_training": ("rotary_gqa_train", "token_mixer_train", "depthwise_7x7_train", "small_vgg_train"),
}
RACED = [name for group in GROUPS.values() for name in group]
# The learning rate of each workload that is a step of plain SGD.
_RATES = dict.fromkeys([*GROUPS["training"], *GROUPS["further_training"], "gpt2_wide_train"], 0.01)
_RATES |= {"mlp_small": 0.1, "lenet": 0.05, "cifar_conv": 0.02, "token_mixer_train": 0.002, "small_vgg_train": 0.02}
# These engines read neither a PyTorch module nor an ONNX file, so they run only what was written anew for them.
_TWINS = {"jax": ("gemm_1024", "gpt2_mini", *GROUPS["training"]), "openblas": ("gemm_1024",)}


@dataclass(frozen=True)
class Workload:
    """A model that is exported to the user's cache. Beside its ONNX file are these sets of arrays:

    inputs    by name
    wanted    `result`, which is PyTorch's output or its first losses, and `flops`
    moves     what those training steps added to each parameter
    weights   the parameters, where JAX needs them
    """

    name: str

    @property
    def rate(self) -> float | None:
        return _RATES.get(self.name)

    @property
    def engines(self) -> list[str]:
        twins = [engine for engine, names in _TWINS.items() if self.name in names]
        return [OURS, "torch", "inductor", *([] if self.rate else ["ort", "openvino"]), *twins]

    @property
    def onnx(self) -> Path:
        return CACHE / "exported" / self.name / "model.onnx"

    @property
    def stamp(self) -> Path:
        """A file that exists once the workload has been exported from today's sources."""
        here = Path(__file__).parent
        sources = b"".join(path.read_bytes() for path in (here / "export.py", *sorted(here.glob("models/*.py"))))
        digest = sha256(sources + repr((self.rate, self.engines)).encode())
        return self.onnx.with_name(f"from-{digest.hexdigest()[:16]}")

    def read(self, part: str) -> Arrays:
        with np.load(self.onnx.with_name(f"{part}.npz")) as arrays:
            return dict(arrays)

    def write(self, part: str, arrays: Arrays) -> None:
        np.savez(self.onnx.with_name(f"{part}.npz"), **arrays)


@dataclass(frozen=True)
class Case:
    """A workload on an engine."""

    engine: str
    workload: str
    # For ocannlc's compile.
    settings: dict[str, object] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    # These two are for ocannlc and PyTorch. The device is PyTorch's name for it, and ocannlc's is in the settings.
    bf16: bool = False
    device: str = "cpu"
