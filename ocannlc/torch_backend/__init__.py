"""`torch.compile(model, backend="ocannlc")`, which finds `compile_graph` by its entry point.

AOTAutograd turns each of Dynamo's graphs into functional graphs of ATen operators, forward and backward. Each run of
operators that can be converted becomes one program, and PyTorch runs whatever lies between them.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from ocannlc.formats.config.settings import Request, Settings, resolve
from ocannlc.formats.errors import ConfigError, UnsupportedError, suggestion
from ocannlc.passes.frontend.torch.conversion import described
from ocannlc.passes.frontend.torch.decompositions import decompositions
from ocannlc.torch_backend.saving import forward_and_backward
from ocannlc.torch_backend.segments import mark_what_converts, with_segments

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class FallbackWarning(UserWarning):
    """Some operators run in PyTorch."""


def place_of(device: torch.device) -> dict[str, str]:
    """The settings that name a device. PyTorch calls AMD's `cuda` too."""
    if device.type == "cpu":
        return {"backend": "cpu"}
    return {"backend": "hip" if torch.version.hip else "cuda", "gpu.device": str(device.index)}


def device_of(module: GraphModule) -> torch.device:
    """The first GPU that a graph uses, or else the CPU."""
    examples = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return next((x.device for x in examples if torch.is_tensor(x) and x.is_cuda), torch.device("cpu"))


def _settings(options: Mapping[str, object], mode: str, device: torch.device) -> Settings:
    if mode not in _MODES:
        raise ConfigError(f"there is no mode {mode!r}{suggestion(mode, _MODES)}")
    search = {"schedule.search": "measure"} if mode.startswith("max-autotune") else {}
    keys = {"threads": torch.get_num_threads(), **(place := place_of(device)), **search, **options}
    settings = resolve(Request(keys, source="torch.compile's options"))
    for key, value in place.items():
        if settings.text(key) != value:
            raise ConfigError(f"under torch.compile, {key} follows the tensors, and theirs is {value}")
    return settings


def compile_graph(
    module: GraphModule, examples: Sequence[Any], *, options: Mapping[str, object] | None = None, mode: str = "default"
) -> Callable[..., Any]:
    """With the option `strict`, an operator that would run in PyTorch is an error. Other options are settings."""
    keys = dict(options or {})
    if not isinstance(strict := keys.pop("strict", False), bool):
        raise ConfigError(f"the option strict is {strict!r}; expected True or False")
    settings = _settings(keys, mode, device := device_of(module))

    def survey(*graphs: GraphModule) -> None:
        if lacking := {node: why for each in graphs for node, why in mark_what_converts(each.graph, device).items()}:
            if strict:
                raise UnsupportedError(f"ocannlc lacks these operators: {described(lacking)}")
            warnings.warn(f"ocannlc leaves these operators to PyTorch: {described(lacking)}", FallbackWarning, 1)

    def partition(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
        survey(*(graphs := forward_and_backward(joint, inputs, **keywords)))
        return graphs

    def compiled(graph: GraphModule, _: Any, *, is_inference: bool = False) -> Any:
        if is_inference:
            survey(graph)
        packs_weights = is_inference and settings.text("backend") == "cpu"
        return make_boxed_func(with_segments(graph, settings, packs_weights=packs_weights))

    compiler: Callable[..., Callable[..., Any]] = aot_autograd(
        fw_compiler=compiled,
        inference_compiler=partial(compiled, is_inference=True),
        partition_fn=partition,
        decompositions=decompositions(),
    )
    return compiler(module, examples)
