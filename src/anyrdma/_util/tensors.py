"""Finding another library's tensor in memory, and telling that library of our writes."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .cuda import QueuedWork, driver, has_driver
from .storages import Hold
from .views import is_c_order, reach_of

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
_LEGACY_DEFAULT_STREAM = 1


class Tensor(NamedTuple):
    """A tensor's first element, and what it is."""

    address: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]
    itemsize: int
    readonly: bool
    on_host: bool
    #: The memory stays allocated for as long as this lives.
    owner: object
    #: What the program passed.
    value: Any
    is_pytorch: bool = False
    #: For a GPU's memory, what has to be done before a NIC may touch it.
    work: QueuedWork | None = None
    #: In bytes, unless its elements lie end to end in C order.
    strides: tuple[int, ...] | None = None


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


def use_a_copy(copy: str) -> str:
    """Return the remedy for an array that cannot be used. Filling a copy would not fill it."""
    return f"to send it, pass {copy}; to fill it, read into such a copy and then copy that back"


def find_tensor(value: Any, work: QueuedWork | None = None, *, any_strides: bool = False) -> Tensor:
    """Say where a tensor is, without copying it or touching its memory.

    :param work: gets a GPU tensor's stream, and is left for the caller to record
    :raises ValueError: if it has to be contiguous and is not, or its library will not share it
    """
    torch = sys.modules.get("torch")
    if isinstance(value, getattr(torch, "Tensor", ())):
        tensor = _from_pytorch(torch, value, work)
    elif hasattr(value, "__dlpack__"):
        tensor = _from_dlpack(value, work)
    else:
        tensor = _from_cuda_interface(value, work)
    if tensor.strides is not None and not any_strides:
        del tensor
        raise ValueError(f"the tensor is not contiguous; {use_a_copy('tensor.contiguous()')}")
    if tensor.nbytes and not tensor.address:
        raise ValueError(_NO_MEMORY)
    if work is None and tensor.work is not None:
        tensor.work.record()
    return tensor


_NO_MEMORY = "the tensor has no memory: its storage is freed, or was never allocated"
_SHARDED = (
    "a DTensor has no memory of its own; anyrdma.weights moves it between any two shardings, and "
    "its to_local() is this rank's part"
)


def _elsewhere(place: str) -> ValueError:
    return ValueError(
        f"the tensor is in neither the host's memory nor CUDA's ({place}), so it needs "
        f"register_dmabuf or register_address. Or else, {use_a_copy('a copy on the host')}"
    )


def _not_in_place(reason: object) -> ValueError:
    remedy = use_a_copy("a plain, dense copy")
    return ValueError(f"the tensor cannot be used in place ({reason}); {remedy}")


def _from_pytorch(torch: Any, value: Any, work: QueuedWork | None) -> Tensor:
    """DLPack would not hold the memory, and refuses a tensor on any GPU but the current one."""
    if not (on_host := value.is_cpu) and (not value.is_cuda or torch.version.hip):
        raise _elsewhere(f"it is on {value.device}")
    if value.layout is not torch.strided or value.is_quantized or value.is_nested:
        raise _not_in_place("it is sparse, quantized or nested")
    if value.is_neg() or value.is_conj():
        remedy = use_a_copy("tensor.resolve_conj().resolve_neg()")
        raise ValueError(f"the tensor's memory differs from its values; {remedy}")
    address, nbytes, itemsize, hold = 0, value.nbytes, value.itemsize, None
    dtype, shape, strides, reach = _pytorch_name(value.dtype), tuple(value.shape), None, nbytes
    if not value.is_contiguous() and (
        strides := _strides(shape, value.stride(), itemsize, itemsize)
    ):
        _, reach = reach_of(shape, strides, itemsize)
    if nbytes:
        storage, start = value.untyped_storage(), value.storage_offset() * itemsize
        # A subclass that wraps other tensors, such as DTensor, has a storage with no memory.
        if value.data_ptr() == start:
            raise ValueError(_SHARDED if hasattr(value, "to_local") else _NO_MEMORY)
        hold = Hold(storage)
        address = value.data_ptr()
        if start + reach > storage.nbytes():
            del hold
            raise ValueError(_NO_MEMORY)
    if not on_host:
        work = work or QueuedWork()
        work.add(value.device.index, torch.cuda.current_stream(value.device).cuda_stream)
    return Tensor(
        address, nbytes, dtype, shape, itemsize, False, on_host, hold, value, True, work, strides
    )


@functools.cache
def _pytorch_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _from_dlpack(value: Any, work: QueuedWork | None) -> Tensor:
    device_type, gpu = value.__dlpack_device__()
    if device_type not in _ON_HOST | _ON_CUDA:
        raise _elsewhere(f"DLPack device type {int(device_type)}")
    stream = None
    if device_type in _ON_CUDA:
        # This must be a real stream. The standard has -1 for none, but JAX takes that for a handle.
        work = work or QueuedWork()
        stream = work.own_stream(gpu)
    try:
        return _from_capsule(_export(value, stream), value, work)
    except (BufferError, RuntimeError) as error:
        if device_type in _ON_CUDA and hasattr(value, "__cuda_array_interface__"):
            return _from_cuda_interface(value, work)
        raise _not_in_place(error) from None


def mark_written(tensors: Iterable[Tensor]) -> None:
    """Tell autograd of a write, so that it refuses to go backward through the old values.

    Call this before a write and after it, since other tasks and threads compute meanwhile.
    """
    if values := [tensor.value for tensor in tensors if tensor.is_pytorch]:
        sys.modules["torch"].autograd.graph.increment_version(values)


def check_in_place(tensors: Iterable[Tensor]) -> None:
    """Raise if a tensor has left the memory in which it was found, and so misses what is there."""
    for tensor in tensors:
        if tensor.is_pytorch and tensor.nbytes and tensor.value.data_ptr() != tensor.address:
            raise RuntimeError(
                "the tensor's storage was resized, freed or replaced while it was registered or "
                "being filled, so the tensor is no longer in that memory; register or read it again"
            )


def tensor_of(view: memoryview) -> Tensor | None:
    """Return the tensor that is the owner of a view from :func:`view_at`, if one is."""
    owner = getattr(view.obj, "owner", None)
    return owner if type(owner) is Tensor else None


def view_at(address: int, length: int, owner: object, *, readonly: bool = False) -> memoryview:
    """Return host memory as bytes. The view, and any made from it, keeps ``owner`` alive."""
    if not length:
        return memoryview(b"" if readonly else bytearray())
    memory = (ctypes.c_ubyte * length).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    view = memoryview(memory).cast("B")
    return view.toreadonly() if readonly else view


def _export(value: Any, stream: int | None) -> object:
    if getattr(value, "requires_grad", False):
        # Libraries share only tensors whose gradients they do not track. This has the same memory.
        value = value.detach()
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:
        # This is how the standard says to find out that a library predates version 1.
        return value.__dlpack__(stream=stream)


def _is_immutable(value: Any) -> bool:
    """Say what DLPack could not before its version 1."""
    kind = type(value)
    # JAX has a __setitem__, which only raises.
    if kind.__module__.partition(".")[0] in ("jax", "jaxlib"):
        return True
    return hasattr(kind, "__getitem__") and not hasattr(kind, "__setitem__")


def _from_capsule(capsule: object, value: Any, work: QueuedWork | None) -> Tensor:
    """The capsule is not consumed, so its own destructor frees the tensor when it is dropped."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(pointer)
        if managed.major != 1:
            raise BufferError(f"it comes as version {managed.major} of DLPack")
        tensor, readonly = managed.dl_tensor, bool(managed.flags & _READ_ONLY_FLAG)
    else:
        tensor, readonly = _DLTensor.from_address(pointer), _is_immutable(value)
    code, bits, lanes = tensor.code, tensor.bits, tensor.lanes
    if bits * lanes % 8:
        raise BufferError("its elements are not whole bytes")
    dtype = _FIXED_TYPES.get(code) or f"{_FAMILIES.get(code, 'void')}{bits}"
    shape = tuple(tensor.shape[: tensor.ndim])
    itemsize = bits * lanes // 8
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    return Tensor(
        tensor.data + tensor.byte_offset,
        math.prod(shape) * itemsize,
        dtype if lanes == 1 else f"{dtype}_x{lanes}",
        shape,
        itemsize,
        readonly,
        tensor.device_type in _ON_HOST,
        capsule,
        value,
        work=work,
        strides=_strides(shape, steps, itemsize, itemsize),
    )


def _from_cuda_interface(value: Any, work: QueuedWork | None) -> Tensor:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("the array has a mask, which would be lost; pass its data")
    kind, size = interface["typestr"][1], int(interface["typestr"][2:].partition("[")[0])
    shape = tuple(interface["shape"])
    strides = _strides(shape, interface.get("strides"), 1, size)
    if kind in _KINDS:
        dtype = f"{_KINDS[kind]}{8 * size}"
    else:
        # The interface has no name for types such as bfloat16, but the library has.
        own_name = str(getattr(value, "dtype", f"void{8 * size}"))
        dtype = "bool" if kind == "b" else own_name.rpartition(".")[2]
    address, readonly = interface["data"]
    nbytes = math.prod(shape) * size
    # Before version 3 the interface named no stream. Since then, none means that there is no work.
    stream = interface.get("stream") if interface["version"] >= 3 else _LEGACY_DEFAULT_STREAM
    if stream is not None and nbytes and has_driver():
        work = work or QueuedWork()
        work.add(driver().gpu_of(address), stream)
    return Tensor(
        address, nbytes, dtype, shape, size, readonly, False, value, value, False, work, strides
    )


def _strides(
    shape: Sequence[int], steps: Sequence[int] | None, unit: int, itemsize: int
) -> tuple[int, ...] | None:
    """Return strides in bytes from ``steps`` of ``unit`` bytes, unless they are C order's."""
    if steps is None:
        return None
    strides = tuple([step * unit for step in steps])
    return None if is_c_order(shape, strides, itemsize) else strides
