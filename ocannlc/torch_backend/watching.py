"""Notices when a weight has been written to, so that a packed copy of it is never stale.

A tensor's version is no guide: a fused optimizer, or a write through `.data`, leaves it as it was. So the weight's
memory is marked as copy-on-write with no second owner. Any write clears that mark, and copies nothing.
"""

from contextlib import suppress
from itertools import count
from weakref import WeakKeyDictionary

import torch

# Each marking has a number of its own, because several programs may hold copies of one weight.
_markings: "WeakKeyDictionary[torch.UntypedStorage, int]" = WeakKeyDictionary()
_numbers = count()
# The weight, and the Python object of its storage.
_OWN_USES = 2

Stamp = tuple[int, int]


def stamp_of(weight: torch.Tensor) -> Stamp | None:
    """It changes whenever the weight may have. There is none for memory that can change behind PyTorch's back."""
    storage = weight.untyped_storage()
    if not (torch._C._is_cow_tensor(weight) and storage in _markings):
        # Memory that NumPy has seen is no longer resizable, and an array of it may live on.
        if not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > _OWN_USES:
            return None
        # This fails for memory that PyTorch did not allocate, such as a mapped file.
        with suppress(RuntimeError):
            torch._lazy_clone(weight.detach())
        if not torch._C._is_cow_tensor(weight):
            return None
        _markings[storage] = next(_numbers)
    return _markings[storage], weight.storage_offset()
