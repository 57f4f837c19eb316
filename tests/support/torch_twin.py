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


def _window(name, x, kernel_shape, strides, pads, ceil_mode=0, **options):
    function = getattr(functional, f"{name}{len(kernel_shape)}d")
    return function(x, kernel_shape, stride=strides, padding=pads[: len(strides)], ceil_mode=bool(ceil_mode), **options)


def _conv(x, *weights, group, strides, pads, dilations=1, kernel_shape=None):
    padded = _pad(x, [0, 0, *pads[: len(strides)], 0, 0, *pads[len(strides) :]], 0)
    return getattr(functional, f"conv{len(strides)}d")(
        padded, *weights, stride=strides, dilation=dilations, groups=group
    )


def _tensor(array, **options):
    return torch.tensor(array.astype("f8") if array.dtype.kind == "f" else array, **options)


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
    "Conv": _conv,
    "Where": torch.where,
    "Constant": lambda value: _tensor(numpy_helper.to_array(value)),
}


def torch_values(model, inputs, varied=()):
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | inputs
    values = {name: _tensor(array, requires_grad=name in varied) for name, array in arrays.items()}
    for node in model.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        values[node.output[0]] = OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
        if node.op_type == "Constant" and node.output[0] in varied:
            values[node.output[0]].requires_grad_()
    return values


def gradients_of(loss, values, names):
    if loss.requires_grad:
        loss.backward()
    return {
        name: np.zeros(values[name].shape) if values[name].grad is None else values[name].grad.numpy() for name in names
    }


def torch_gradients(model, inputs, names):
    """Of the model's first output."""
    values = torch_values(model, inputs, names)
    return gradients_of(values[model.graph.output[0].name], values, names)
