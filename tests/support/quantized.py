"""Small quantized ONNX models."""

import numpy as np
from onnx import helper, numpy_helper


def model_of(nodes, inputs, weights, outputs=("out",), free=None):
    """`inputs` and `weights` are arrays by name. `free` names the first axis of every input."""
    ports = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [free, *x.shape[1:]] if free else x.shape
        )
        for name, x in inputs.items()
    ]
    tensors = [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()]
    graph = helper.make_graph(
        nodes, "quantized", ports, list(map(helper.make_empty_tensor_value_info, outputs)), tensors
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def node(operator, inputs, output="out", **attributes):
    """`inputs` are names with commas between them. An operator of ONNX Runtime's starts with `ms.`."""
    domain = "com.microsoft" if operator.startswith("ms.") else ""
    names = [name.strip() for name in inputs.split(",")]
    return helper.make_node(operator.removeprefix("ms."), names, output.split(), domain=domain, **attributes)


def codes(draw, dtype, *shape):
    """Many are at the ends of their range, where an instruction that saturates would."""
    limits = np.iinfo(dtype)
    return draw.integers(limits.min - 60, limits.max + 61, shape).clip(limits.min, limits.max).astype(dtype)


def relative_error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(got.astype("f8") - expected.astype("f8")) / np.linalg.norm(expected.astype("f8"))
