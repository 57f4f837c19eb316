"""A module's weights and buffers, by PyTorch's names for them."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from ocannlc.formats.errors import InputError, listed
from ocannlc.formats.ir.program import TRAINING_PREFIX
from ocannlc.formats.tensors.arrays import is_float
from ocannlc.formats.tensors.weights import Array
from ocannlc.passes.frontend.torch.tensors import element_type


def identity_of(tensor: torch.Tensor) -> object:
    """Tied weights have the same."""
    address = tensor.const_data_ptr() if tensor.numel() else id(tensor)
    return address, tensor.dtype, tensor.shape, tensor.stride()


def load_state(module: torch.nn.Module, arrays: Mapping[str, Array], source: object) -> None:
    """Loads all of the arrays, or none. One array serves all the names of a tied weight."""
    saved, ties = module.state_dict(), defaultdict(list)
    for name, tensor in saved.items():
        ties[identity_of(tensor)].append(name)
    # A buffer that changes is state of the program, even if a state dict leaves it out.
    tensors = dict(module.named_buffers()) | saved
    given = {name: array for name, array in arrays.items() if name in tensors or not name.startswith(TRAINING_PREFIX)}
    problems = {
        "it lacks": [names[0] for names in ties.values() if given.keys().isdisjoint(names)],
        "the module has no": [name for name in given if name not in tensors],
        "the shapes differ for": [n for n in given if n in tensors and given[n].shape != tuple(tensors[n].shape)],
        "it has floats for the integers": [
            n for n in given if n in tensors and is_float(given[n]) and not tensors[n].is_floating_point()
        ],
        "it has different values for the tied weights": [
            " and ".join(own)
            for own in ([name for name in names if name in given] for names in ties.values())
            if any(given[name].tobytes() != given[own[0]].tobytes() for name in own[1:])
        ],
    }
    if found := [f"{problem} {listed(names)}" for problem, names in problems.items() if names]:
        raise InputError(f"{source} does not fit the module: {'; '.join(found)}")
    with torch.no_grad():
        for name, array in given.items():
            tensor = tensors[name]
            cells = np.array(array, element_type(tensor.dtype).numpy, order="C").reshape(-1)
            if cells.size:
                tensor.copy_(torch.from_numpy(cells.view(np.uint8)).view(tensor.dtype).reshape(tensor.shape))
