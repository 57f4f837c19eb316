"""Notices when a weight has been written to, so that a packed copy of it is never stale.

A tensor's version is no guide: a fused optimizer, or a write through `.data`, leaves it as it was. So the weight's
memory is marked as copy-on-write with no second owner. Any write clears that mark, and copies nothing.
"""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

import torch

# Each marking has a number of its own, because several programs may hold copies of one weight.
_markings: "WeakKeyDictionary[torch.UntypedStorage, int]" = WeakKeyDictionary()
_numbers = count()
_borrowed: "WeakSet[torch.UntypedStorage]" = WeakSet()
# The weight, and the Python object of its storage.
_OWN_USES = 2
_MAPS = Path("/proc/self/maps")
_PRIVATE_FILE = re.compile(rb"(?m)^(\w+)-(\w+) ...p \S+ \S+ [1-9]")

Stamp = tuple[int, int]


def _mark(weight: torch.Tensor) -> bool:
    """It fails for memory that PyTorch did not allocate."""
    with suppress(RuntimeError):
        torch._lazy_clone(weight.detach())
    return bool(torch._C._is_cow_tensor(weight))


def _lies_in_a_loaded_file(address: int) -> bool:
    """A loader such as safetensors maps a file privately, and gives up the cells for good."""
    spans = _PRIVATE_FILE.findall(_MAPS.read_bytes()) if _MAPS.exists() else []
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def stamp_of(weight: torch.Tensor) -> Stamp | None:
    """It changes whenever the weight may have. There is none for memory that can change behind PyTorch's back."""
    storage = weight.untyped_storage()
    if not (torch._C._is_cow_tensor(weight) and storage in _markings):
        # Another tensor of this memory may be what keeps a NumPy or DLPack view alive.
        if torch._C._storage_Use_Count(storage._cdata) > _OWN_USES or storage in _borrowed:
            return None
        if not _mark(weight) and _lies_in_a_loaded_file(weight.const_data_ptr()):
            storage._swap_data_ptr_(storage.clone())
        if not _mark(weight):
            _borrowed.add(storage)
            return None
        _markings[storage] = next(_numbers)
    return _markings[storage], weight.storage_offset()
