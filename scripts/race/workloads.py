"""What is raced, and against whom. `models` has the models themselves, which need PyTorch."""

from dataclasses import dataclass

OURS = "ocannlc"
# Where ocannlc's process finds the compiled model.
OBJECT = "model.ocir"
ENGINES = {
    OURS: "ocannlc",
    "torch": "PyTorch",
    "inductor": "`torch.compile`",
    "ort": "ONNX Runtime",
    "openvino": "OpenVINO",
    "jax": "JAX",
    "openblas": "OpenBLAS",
}


@dataclass(frozen=True)
class Workload:
    # Of a step of plain SGD. Inference has none.
    rate: float | None = None
    # The engines that read neither the PyTorch module nor its ONNX file, and have a version written for them.
    twins: tuple[str, ...] = ()

    @property
    def engines(self) -> tuple[str, ...]:
        return (OURS, "torch", "inductor", *(() if self.rate else ("ort", "openvino")), *self.twins)


_JAX = ("jax",)
_PRODUCT = Workload(twins=("jax", "openblas"))

# Each has a table and a geometric mean of its own.
GROUPS = {
    "inference": {
        "gemm_1024": _PRODUCT,
        "gpt2_mini": Workload(twins=_JAX),
        "minilm": Workload(),
        "resnet18": Workload(),
        "gpt2_prefill": Workload(),
    },
    "training": {
        "gpt2_mini_train": Workload(0.01, _JAX),
        "mlp_small": Workload(0.1, _JAX),
        "mlp_wide": Workload(0.01, _JAX),
        "lenet": Workload(0.05, _JAX),
        "cifar_conv": Workload(0.02, _JAX),
    },
    "further_inference": {
        "rotary_gqa": Workload(),
        "token_mixer": Workload(),
        "inverted_residual": Workload(),
        "depthwise_7x7": Workload(),
    },
    "further_training": {
        "rotary_gqa_train": Workload(0.01),
        "token_mixer_train": Workload(0.002),
        "depthwise_7x7_train": Workload(0.01),
        "small_vgg_train": Workload(0.02),
    },
}
RACED = {name: workload for group in GROUPS.values() for name, workload in group.items()}
# The rest are for `figures`.
WORKLOADS = RACED | {
    "gemm_2048": _PRODUCT,
    "one_addition": Workload(),
    "gpt2_mini_batch_80": Workload(),
    "gpt2_mini_depth_40": Workload(),
}
