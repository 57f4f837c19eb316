"""Writes workloads as ONNX, with their inputs and PyTorch's results. A training step's model gives its loss."""

import math
import shutil
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from race.checks import first_results
from race.engines import pytorch
from race.models import build
from race.workloads import Workload


def _convolution_gradients(outputs: Sequence[int], _: object, weights: Sequence[int], *rest: Any, **__: Any) -> int:
    """Each costs what the convolution does. PyTorch's own formula overlooks groups."""
    of_input, of_weights, _ = rest[-1]
    return 2 * math.prod(outputs) * math.prod(weights[1:]) * (of_input + of_weights)


def direct_flops(module: torch.nn.Module, inputs: Sequence[torch.Tensor], training: bool) -> int:
    """Of products and convolutions by their definitions, with every masked score of attention."""
    formulas = {torch.ops.aten.convolution_backward: _convolution_gradients}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with torch.set_grad_enabled(training), sdpa_kernel(SDPBackend.MATH), counter:
        result = module(*inputs)
        if training:
            result.backward()
    return counter.get_total_flops()


def export(workload: Workload) -> None:
    module, inputs = build(workload.name)
    named, training = dict(zip("xy", inputs, strict=False)), bool(workload.rate)
    shutil.rmtree(workload.onnx.parent, ignore_errors=True)
    workload.onnx.parent.mkdir(parents=True)
    workload.write("inputs", {name: tensor.numpy() for name, tensor in named.items()})
    if "jax" in workload.engines:
        workload.write("weights", {name: weight.detach().numpy() for name, weight in module.named_parameters()})
    with torch.no_grad():
        result = module(*inputs).numpy()
        # The optimizer would fold parameters into constants, which cannot be trained.
        options = {"opset_version": 20, "dynamo": True, "verbose": False, "optimize": not training}
        torch.onnx.export(module, inputs, workload.onnx, input_names=list(named), output_names=["out"], **options)
    if training:
        result, _, moves = first_results(pytorch(workload), training)
        workload.write("moves", moves)
    workload.write("wanted", {"result": result, "flops": np.array(direct_flops(module, inputs, training))})
    workload.stamp.touch()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        export(Workload(name))
