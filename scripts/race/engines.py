"""A workload on each engine, set up as its makers advise for latency in f32. Each imports only its own packages."""

import os
import sys

import numpy as np

from ocannlc.formats.targets.host import usable_cores
from race.checks import RunnerError, Step
from race.workloads import OURS, Case, Workload


def ours(workload: Workload) -> Step:
    import ocannlc as oc

    program, inputs = oc.load("model.ocir"), workload.read("inputs")
    return Step(
        lambda: program(**inputs)["out"],
        lambda: {name: np.array(program.weights[name]) for name in workload.read("moves")},
    )


def pytorch(workload: Workload, compiled: bool = False, device: str = "cpu", bf16: bool = False) -> Step:
    import torch

    from race.models import build

    torch.set_num_threads(usable_cores())
    module, inputs = build(workload.name)
    if inputs[0].ndim == 4:
        module = module.to(memory_format=torch.channels_last)
        inputs = (inputs[0].contiguous(memory_format=torch.channels_last), *inputs[1:])
    forward = module.to(device, torch.bfloat16 if bf16 and not workload.rate else None)
    if compiled:
        from torch._inductor import config

        config.freezing = not workload.rate
        forward = torch.compile(module, mode=None if device == "cpu" else "reduce-overhead")
    if device != "cpu" or bf16:
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        on_device = forward

        def forward(*given: torch.Tensor) -> torch.Tensor:
            """Like ocannlc's, a call copies its inputs to the device and its result back."""
            with torch.autocast(device.partition(":")[0], torch.bfloat16, bf16):
                return on_device(*(tensor.to(device) for tensor in given)).float().cpu()

    torch.set_grad_enabled(bool(workload.rate))
    if not workload.rate:
        return Step(lambda: forward(*inputs).numpy())
    optimizer = torch.optim.SGD(module.parameters(), workload.rate, fused=device != "cpu" or None)

    def train() -> np.ndarray:
        optimizer.zero_grad()
        loss = forward(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach().numpy()

    return Step(train, lambda: {name: w.detach().cpu().numpy().copy() for name, w in module.named_parameters()})


def onnx_runtime(workload: Workload) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session, inputs = onnxruntime.InferenceSession(str(workload.onnx), options), workload.read("inputs")
    return Step(lambda: session.run(None, inputs)[0])


def open_vino(workload: Workload) -> Step:
    # OpenVINO reports its use to its makers, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": usable_cores()}
    request = openvino.Core().compile_model(str(workload.onnx), "CPU", config).create_infer_request()
    inputs = workload.read("inputs")
    return Step(lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0])


def jax(workload: Workload) -> Step:
    from race.jax_twins import twin

    return Step(twin(workload))


def open_blas(workload: Workload) -> Step:
    from threadpoolctl import threadpool_info

    kernels = [library["architecture"] for library in threadpool_info() if library["internal_api"] == "openblas"]
    if not kernels:
        raise RunnerError("this NumPy does not use OpenBLAS")
    if (asked := os.environ.get("OPENBLAS_CORETYPE")) and kernels != [asked]:
        raise RunnerError(f"OpenBLAS uses its kernels for {kernels[0]}, and not those for {asked}")
    x, y = workload.read("inputs").values()
    out = x @ y
    return Step(lambda: np.matmul(x, y, out=out))


def set_up(case: Case) -> Step:
    workload = Workload(case.workload)
    if case.engine in ("torch", "inductor"):
        return pytorch(workload, case.engine == "inductor", case.device, case.bf16)
    others = {OURS: ours, "ort": onnx_runtime, "openvino": open_vino, "jax": jax, "openblas": open_blas}
    return others[case.engine](workload)
