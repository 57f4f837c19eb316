"""The races that are not against every peer: single figures, and growth."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ocannlc.formats.targets.host import features, usable_cores
from race.results import Run
from race.workloads import OURS, Case

# The workloads of the inference and training tables that have more than a GFLOP.
LARGE = ("gemm_1024", "gpt2_mini", "minilm", "resnet18", "gpt2_prefill", "gpt2_mini_train", "mlp_wide", "cifar_conv")


@dataclass(frozen=True)
class Figure:
    title: str
    cases: Mapping[str, Case]
    # The least and the most value that `--targets` accepts.
    target: tuple[float, float]
    # From the runs in the order of the cases, and the peak.
    value: Callable[[list[Run], float], float] = lambda runs, _: runs[0].ms / runs[1].ms
    form: str = "{:.2f}"


THREADS = {
    f"threads_{name}": Figure(
        f"Two threads' speed over one's, {name}",
        {"one": Case(OURS, name, {"threads": 1}), "two": Case(OURS, name, {"threads": 2})},
        (1.8, math.inf),
    )
    for name in LARGE
}
FIGURES = {
    "peak": Figure(
        "Share of the peak, product of 2048² matrices",
        {"ocannlc": Case(OURS, "gemm_2048"), "OpenBLAS": Case("openblas", "gemm_2048")},
        (0.85, math.inf),
        lambda runs, peak: runs[0].share_of(peak),
        "{:.1%}",
    ),
    "avx2": Figure(
        "Speed over OpenBLAS's with both held to AVX2, gemm_1024",
        {
            "OpenBLAS": Case("openblas", "gemm_1024", environment={"OPENBLAS_CORETYPE": "Haswell"}),
            "ocannlc": Case(OURS, "gemm_1024", {"cpu.target": "x86-64-v3"}),
        },
        (0.9, math.inf),
    ),
    "call": Figure(
        "A call from Python that adds two numbers",
        {"ocannlc": Case(OURS, "one_addition"), "ONNX Runtime": Case("ort", "one_addition")},
        (0, 10),
        lambda runs, _: 1e3 * runs[0].ms,
        "{:.1f} µs",
    ),
    **THREADS,
}
GROWTH = {
    "Batch 8, 4 layers": Case(OURS, "gpt2_mini"),
    "Ten times the batch": Case(OURS, "gpt2_mini_batch_80"),
    "Ten times the depth": Case(OURS, "gpt2_mini_depth_40"),
}


def lacking(name: str) -> str | None:
    """What this machine would need for that race."""
    if name == "avx2" and "avx2" not in features():
        return "AVX2"
    return "a second core" if name in THREADS and usable_cores() < 2 else None
