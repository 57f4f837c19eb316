"""Arrays that stay on a GPU, which other libraries give and take through DLPack."""

import ctypes
from dataclasses import dataclass, field
from math import prod
from typing import Any, NoReturn

import numpy as np

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import Port, Shape
from ocannlc.runtime.program import Program

DEVICE_TYPES = {"cuda": 2, "hip": 10}
# DLPack's codes, by NumPy's kind or else by type.
_KIND_CODES, _FLOAT_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}, {DType.BF16: 4, DType.E4M3: 10, DType.E5M2: 12}


class _Tensor(ctypes.Structure):
    """A `DLTensor`, with its device and its type written out."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _Tensor:
    return _Tensor.from_address(_pointer_in(capsule, b"dltensor"))


def _code(dtype: DType) -> int:
    return _FLOAT_CODES.get(dtype) or _KIND_CODES[np.dtype(dtype.numpy).kind]


class _AsIfOnHost:
    """Lets NumPy make the capsule, and keep the array alive for as long as a consumer needs it. No cell is read."""

    def __init__(self, array: "DeviceArray") -> None:
        self.array = array
        cells = {"typestr": f"<u{array.element_type.size}", "data": (array.address, False)}
        self.__array_interface__ = {"version": 3, "shape": array.shape, **cells}


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Dense cells in a GPU's memory. Pass it to a program, or to a library's `from_dlpack`."""

    shape: Shape
    element_type: DType
    # DLPack's type of device, and its number.
    device: tuple[int, int]
    address: int = field(repr=False)
    # What keeps the memory alive.
    owner: object = field(repr=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.element_type.numpy)

    def __array__(self, *_: object, **__: object) -> Any:
        raise TypeError("it is on a GPU; take it with the from_dlpack of PyTorch, CuPy or JAX")

    def __reduce__(self) -> NoReturn:
        raise TypeError("an array on a GPU cannot be copied or pickled; take it with a library's from_dlpack first")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, *, dl_device: object = None, copy: bool | None = None, **_: object) -> object:
        """Its cells are final, so no stream has to wait."""
        if copy or dl_device not in (None, self.device):
            raise BufferError("the array can only be shared as it is, on its GPU")
        tensor = _tensor_in(capsule := np.asarray(_AsIfOnHost(self)).__dlpack__())
        (tensor.device_type, tensor.device_id), tensor.code = self.device, _code(self.element_type)
        return capsule


def _is_on_a_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in DEVICE_TYPES.values()


def _borrowed(value: Any, port: Port, shape: Shape | None) -> DeviceArray:
    """Another library's array. Nothing is converted on a GPU, so it must be just what the port takes."""
    what = f"the input {port.name}, which is on a GPU,"
    try:
        tensor = _tensor_in(capsule := value.__dlpack__())
    except (BufferError, RuntimeError) as error:
        raise InputError(f"{what} cannot be shared: {error}") from None
    found = tuple(tensor.shape[: tensor.ndim])
    if (tensor.code, tensor.bits, tensor.lanes) != (_code(port.dtype), 8 * port.dtype.size, 1):
        raise InputError(f"{what} must hold {port.dtype}")
    if shape is not None and found != shape:
        raise InputError(f"{what} has the shape {list(found)}, and must have {list(shape)}")
    strided = (n for n, size in enumerate(found) if size > 1 and tensor.strides and prod(found))
    if any(tensor.strides[n] != prod(found[n + 1 :]) for n in strided):
        raise InputError(f"{what} must be contiguous")
    device = tensor.device_type, tensor.device_id
    return DeviceArray(found, port.dtype, device, tensor.data + tensor.byte_offset, capsule)


class TakesDeviceArrays(Program):
    def converted(self, value: Any, port: Port, shape: Shape | None) -> Any:
        return _borrowed(value, port, shape) if _is_on_a_gpu(value) else super().converted(value, port, shape)
