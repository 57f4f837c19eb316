"""PyTorch's own decompositions, which leave a small core of operators to convert."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.utils._pytree import tree_leaves

from ocannlc.passes.frontend.torch.conversion import is_converted
from ocannlc.passes.frontend.torch.fast_paths import FAST_PATHS
from ocannlc.passes.frontend.torch.registry import overloads
from ocannlc.passes.frontend.torch.tensors import TORCH_TYPES

# Those beyond PyTorch's core set that change no tensor in place, and end in operators that are converted.
_FURTHER = """
    native_batch_norm _native_batch_norm_legit _batch_norm_with_update_functional
    _batch_norm_no_update batch_norm_backward arange.default arange.start round.decimals leaky_relu elu
    grid_sampler_2d upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    col2im addmv dist permute_copy alias_copy as_strided_copy diagonal_copy narrow_copy
    unbind_copy view_copy tril_indices triu_indices vdot _euclidean_dist new_empty_strided
"""


def _for_plain_tensors(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """What stays in PyTorch is quicker whole."""

    @wraps(decomposition)
    def decomposed(*arguments: Any, **keywords: Any) -> Any:
        tensors = (leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor))
        if all(x.dtype in TORCH_TYPES.values() and (x.is_cpu or x.is_cuda) and not x.is_nested for x in tensors):
            return decomposition(*arguments, **keywords)
        return NotImplemented

    return decomposed


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    further = {target: decomposition_table[target] for target in overloads(_FURTHER) if target in decomposition_table}
    table = {**core_aten_decompositions(), **further, **FAST_PATHS}
    return {target: _for_plain_tensors(table[target]) for target in table if not is_converted(target)}
