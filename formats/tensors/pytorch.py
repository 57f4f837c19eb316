"""Files of `torch.save`, read by PyTorch's `weights_only` loader. Nothing else here imports PyTorch."""

import pickle
import zipfile
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np

from ocannlc.formats.errors import FormatError, UnsupportedError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.dtypes import BY_NUMPY_NAME
from ocannlc.formats.tensors.numpy_files import pickled
from ocannlc.formats.tensors.weights import Array

_LEGACY_START = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9"
# Training scripts save the state dict under one of these, beside the optimizer's state.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
# Before it, a file could run code even under `weights_only`.
_FIRST_SAFE_VERSION = "2.6"


def is_torch_file(file: BinaryIO, start: bytes) -> bool:
    if not start.startswith(b"PK\3\4"):
        return start.startswith(_LEGACY_START)
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())


def _check_crcs(file: BinaryIO) -> None:
    """PyTorch writes them, unless it is told to leave them zero, and does not check them."""
    with zipfile.ZipFile(file) as archive:
        if any(member.CRC for member in archive.infolist()) and (member := archive.testzip()):
            raise ValueError(f"the CRC of {member} is wrong")


def _array(torch: Any, value: Any) -> Array:
    dtype = BY_NUMPY_NAME.get(str(value.dtype).removeprefix("torch.")) if isinstance(value, torch.Tensor) else None
    if dtype is None:
        return value.numpy(force=True) if isinstance(value, torch.Tensor) else pickled()
    # By way of bytes, because `Tensor.numpy` knows no bf16 and no 8-bit floats.
    cells = value.detach().to_dense().flatten().contiguous().view(torch.uint8).numpy()
    return np.asarray(cells.view(dtype.numpy).reshape(value.shape))


def read_torch_file(file: BinaryIO, path: PathLike) -> Array | dict[str, Array]:
    """One tensor, or tensors by name."""
    torch: Any = import_module("torch") if find_spec("torch") else None
    if torch is None or torch.__version__ < _FIRST_SAFE_VERSION:
        problem = f"{path} was pickled by torch.save, and only PyTorch {_FIRST_SAFE_VERSION} or later reads that safely"
        raise UnsupportedError(f"{problem}; install it, or save the tensors as .safetensors")
    if zipfile.is_zipfile(file):
        _check_crcs(file)
    file.seek(0)
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise FormatError(f"{path} holds pickled objects, which are never loaded; save a state_dict()") from None
    if isinstance(loaded, torch.Tensor):
        return _array(torch, loaded)
    if not isinstance(loaded, Mapping):
        raise FormatError(f"{path} holds a {type(loaded).__name__}; save a dict of tensors by name")
    named = next((loaded[key] for key in _STATE_DICT_KEYS if isinstance(loaded.get(key), Mapping)), loaded)
    return {str(name): _array(torch, value) for name, value in named.items()}
