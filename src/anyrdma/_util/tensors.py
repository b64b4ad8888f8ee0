"""Finding another library's tensor in memory, through DLPack or CUDA's array interface."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

# DLPack's device types. Page-locked memory of CUDA and ROCm is the host's.
_ON_HOST = {1, 3, 11}
_ON_CUDA = {2, 13}
_READ_ONLY_FLAG = 1
# DLPack's type codes. The first few are followed by their width.
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FIXED_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    15: "float6_e2m3fn",
    16: "float6_e3m2fn",
    17: "float4_e2m1fn",
}
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


class Tensor(NamedTuple):
    """A tensor whose elements lie end to end, in C order."""

    address: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]
    itemsize: int
    readonly: bool
    on_host: bool
    #: The memory stays allocated for as long as this lives.
    owner: object


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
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


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


# Prototypes of our own, since the functions of ctypes.pythonapi are shared with all other users.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def find_tensor(value: Any) -> Tensor:
    """Say where a tensor is, without copying it or touching its memory.

    :raises ValueError: if it is not contiguous, or its library will not share it
    """
    if getattr(value, "requires_grad", False):
        # PyTorch shares only tensors that autograd does not track. This one has the same memory.
        value = value.detach()
    is_pytorch = hasattr(value, "untyped_storage")
    if is_pytorch and (value.is_neg() or value.is_conj()):
        raise ValueError(
            "the tensor's memory differs from its values; pass tensor.resolve_conj().resolve_neg()"
        )
    tensor = _find(value)
    # PyTorch shares even a tensor whose storage has been shrunk, as FSDP does to parameters.
    if tensor.nbytes and (not tensor.address or (is_pytorch and not _fits_storage(value, tensor))):
        raise ValueError("the tensor has no memory: its storage is freed, or was never allocated")
    return tensor


def _fits_storage(value: Any, tensor: Tensor) -> bool:
    end = value.storage_offset() * value.element_size() + tensor.nbytes
    return bool(end <= value.untyped_storage().nbytes())


def _find(value: Any) -> Tensor:
    if not hasattr(value, "__dlpack__"):
        return _from_cuda_interface(value)
    device_type, _ = value.__dlpack_device__()
    if device_type not in _ON_HOST | _ON_CUDA:
        raise ValueError(
            f"the tensor is in neither the host's memory nor CUDA's (DLPack device type "
            f"{int(device_type)}); copy it to the host, or use register_dmabuf or register_address"
        )
    try:
        return _from_capsule(_export(value, on_host=device_type in _ON_HOST))
    except (BufferError, RuntimeError) as error:
        # PyTorch's DLPack refuses a tensor on any GPU but the current one.
        if device_type in _ON_CUDA and hasattr(value, "__cuda_array_interface__"):
            return _from_cuda_interface(value)
        raise ValueError(
            f"the tensor cannot be used in place ({error}); pass a plain, dense copy"
        ) from None


def view_at(address: int, length: int, owner: object, *, readonly: bool = False) -> memoryview:
    """Return host memory as bytes. The view, and any made from it, keeps ``owner`` alive."""
    if not length:
        return memoryview(b"" if readonly else bytearray())
    memory = (ctypes.c_ubyte * length).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    view = memoryview(memory).cast("B")
    return view.toreadonly() if readonly else view


def _export(value: Any, *, on_host: bool) -> object:
    # -1 asks for no synchronization. That is the caller's job, since a NIC has no CUDA stream.
    stream = None if on_host else -1
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:
        # This is how the standard says to find out that a library predates version 1.
        return value.__dlpack__(stream=stream)


def _from_capsule(capsule: object) -> Tensor:
    """The capsule is not consumed, so its own destructor frees the tensor when it is dropped."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(pointer)
        if managed.major != 1:
            raise BufferError(f"it comes as version {managed.major} of DLPack")
        tensor, readonly = managed.dl_tensor, bool(managed.flags & _READ_ONLY_FLAG)
    else:
        tensor, readonly = _DLTensor.from_address(pointer), False
    code, bits, lanes = tensor.code, tensor.bits, tensor.lanes
    if bits * lanes % 8:
        raise BufferError("its elements are not whole bytes")
    dtype = _FIXED_TYPES.get(code) or f"{_FAMILIES.get(code, 'void')}{bits}"
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        _check_contiguous(shape, tensor.strides[: tensor.ndim], 1)
    return Tensor(
        tensor.data + tensor.byte_offset,
        math.prod(shape) * bits * lanes // 8,
        dtype if lanes == 1 else f"{dtype}_x{lanes}",
        shape,
        bits * lanes // 8,
        readonly,
        tensor.device_type in _ON_HOST,
        capsule,
    )


def _from_cuda_interface(value: Any) -> Tensor:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("the array has a mask, which would be lost; pass its data")
    kind, size = interface["typestr"][1], int(interface["typestr"][2:].partition("[")[0])
    shape = tuple(interface["shape"])
    if interface.get("strides") is not None:
        _check_contiguous(shape, interface["strides"], size)
    if kind in _KINDS:
        dtype = f"{_KINDS[kind]}{8 * size}"
    else:
        # The interface has no name for types such as bfloat16, but the library has.
        own_name = str(getattr(value, "dtype", f"void{8 * size}"))
        dtype = "bool" if kind == "b" else own_name.rpartition(".")[2]
    address, readonly = interface["data"]
    return Tensor(address, math.prod(shape) * size, dtype, shape, size, readonly, False, value)


def _check_contiguous(shape: Sequence[int], strides: Sequence[int], step: int) -> None:
    if 0 in shape:
        return
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step:
            raise ValueError(
                "the tensor is not contiguous; pass a contiguous copy, such as tensor.contiguous()"
            )
        step *= size
