"""PyTorch's element types, values and memory layouts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.weights import Array

TORCH_TYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.numpy_name) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the element type {dtype} is not supported")
    return _DTYPES[dtype]


def as_array(tensor: torch.Tensor) -> Array:
    """A copy. A view would keep PyTorch from ever resizing the tensor, and NumPy has no bf16 of its own."""
    dense = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    cells = dense.reshape(-1).view(torch.uint8).numpy()
    return np.frombuffer(cells, element_type(tensor.dtype).numpy).reshape(tensor.shape)


def memory_order(example: torch.Tensor) -> list[int]:
    """Its axes, from the outermost in memory to the innermost. One of a single cell stays where it is."""
    placed = [axis for axis, size in enumerate(example.shape) if not statically_known_true(size == 1)]
    by_stride = iter(sorted(placed, key=lambda axis: -optimization_hint(example.stride(axis))))
    return [next(by_stride) if axis in placed else axis for axis in range(example.ndim)]


def inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def is_dense(example: torch.Tensor) -> bool:
    """Whether its cells fill a block of memory, in any order of its axes."""
    step = 1
    for axis in reversed(memory_order(example)):
        if not (statically_known_true(example.shape[axis] == 1) or statically_known_true(example.stride(axis) == step)):
            return False
        step *= example.shape[axis]
    return True
