"""Runs the operators of the random ONNX models in PyTorch, in float64."""

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def _slice(x, start, end, axis, step):
    positions = range(x.shape[axis])[int(start) : int(end) : int(step)]
    return x.index_select(int(axis), torch.tensor(list(positions)))


def _pad(x, pads, value):
    pairs = [int(pads[axis + side * x.ndim]) for axis in reversed(range(x.ndim)) for side in (0, 1)]
    return functional.pad(x, pairs, value=float(value))


def _window(name, x, *arguments, kernel_shape, strides, pads, **options):
    function = getattr(functional, f"{name}{len(kernel_shape)}d")
    return function(x, *(arguments or [kernel_shape]), stride=strides, padding=pads[: len(strides)], **options)


OPERATORS = {
    **{name: getattr(torch, name.lower()) for name in ("Relu", "Tanh", "Neg", "Sigmoid", "Erf", "Abs", "MatMul")},
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Div")},
    "Gelu": functional.gelu,
    "Max": torch.maximum,
    "Transpose": lambda x, perm: x.permute(perm),
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "ReduceSum": lambda x, keepdims: x.sum(),
    "ReduceMean": lambda x, axes: x.mean(axes.tolist(), keepdim=True),
    "ReduceMax": lambda x, axes: x.amax(axes.tolist(), keepdim=True),
    "ReduceMin": lambda x, axes: x.amin(axes.tolist(), keepdim=True),
    "Softmax": lambda x, axis: x.softmax(axis),
    "LayerNormalization": lambda x, scale, bias, epsilon: functional.layer_norm(x, x.shape[-1:], scale, bias, epsilon),
    "Slice": _slice,
    "Pad": _pad,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Gather": lambda x, indices, axis: x.index_select(axis, indices % x.shape[axis]),
    "MaxPool": lambda x, **options: _window("max_pool", x, **options),
    "AveragePool": lambda x, **options: _window("avg_pool", x, count_include_pad=False, **options),
    "Conv": lambda x, weights, group, **options: _window("conv", x, weights, groups=group, **options),
}


def torch_gradients(model, inputs, names):
    """Of the model's first output."""
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | inputs
    values = {
        name: torch.tensor(array.astype("f8") if array.dtype.kind == "f" else array, requires_grad=name in names)
        for name, array in arrays.items()
    }
    for node in model.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        values[node.output[0]] = OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
    values[model.graph.output[0].name].backward()
    return {
        name: np.zeros(arrays[name].shape) if values[name].grad is None else values[name].grad.numpy() for name in names
    }
