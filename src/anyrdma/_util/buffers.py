"""Seeing the memory of any buffer as flat bytes."""

from __future__ import annotations

from functools import lru_cache
from pickle import PickleBuffer
from traceback import clear_frames
from typing import TYPE_CHECKING, Any, TypeAlias

from .tensors import Tensor, find_tensor, is_tensor, use_a_copy, view_at

if TYPE_CHECKING:
    from typing_extensions import Buffer as _Buffer

    # NumPy declares the buffer protocol to type checkers only from Python 3.12 on.
    Buffer: TypeAlias = _Buffer | Any

_HOLDS_OBJECTS = (
    "the array holds pointers to Python objects, which mean nothing to a peer; "
    "convert it to a type of fixed size, or serialize it"
)


def flat_view(buffer: Buffer) -> memoryview:
    """Return the memory of any contiguous buffer or CPU tensor as bytes, without a copy.

    A traceback keeps its frames' variables alive, and while a view is alive its buffer cannot be
    resized or closed. So a caller that raises releases the result, and deletes its own argument,
    which may be a view that nothing else refers to.
    """
    try:
        found = locate(buffer)
    finally:
        del buffer
    if isinstance(found, Tensor):
        raise TypeError(
            "this call copies with the CPU, which cannot reach a GPU's memory as a connection's "
            f"send, write and read_into can; {use_a_copy('tensor.cpu()')}"
        )
    return found


def locate(buffer: Buffer) -> memoryview | Tensor:
    """As :func:`flat_view`, but a tensor in a GPU's memory is described instead of refused."""
    try:
        if type(buffer) is memoryview:
            return _flatten(buffer)
        if is_numpys(buffer.__class__):
            return _flatten_array(buffer)
        try:
            return _raw(buffer)
        except (TypeError, BufferError):
            if not is_tensor(buffer):
                raise
        tensor = find_tensor(buffer)
        if tensor.nbytes and not tensor.on_host:
            return tensor
        return view_at(tensor.address, tensor.nbytes, tensor, readonly=tensor.readonly)
    except Exception as error:
        del buffer
        clear_frames(error.__traceback__)
        if not isinstance(error, BufferError):
            raise
        remedy = use_a_copy("numpy.ascontiguousarray(array)")
        raise ValueError(f"the buffer is not contiguous; {remedy}") from None


@lru_cache(maxsize=64)
def is_numpys(kind: Any) -> bool:
    """Say whether this is NumPy's array or scalar. Asking a value would build its interface."""
    return hasattr(kind, "__array_interface__") and hasattr(kind, "flags")


def _raw(buffer: Any) -> memoryview:
    try:
        # Unlike memoryview.cast, this takes Fortran order.
        return PickleBuffer(buffer).raw()
    except TypeError:
        raise TypeError(
            f"expected a buffer such as bytes, bytearray, mmap, a NumPy array or a tensor, "
            f"not {type(buffer).__name__}"
        ) from None


def _flatten(view: memoryview) -> memoryview:
    # _raw would hold an export of the view itself, and before Python 3.13 the garbage collector
    # crashes on a cycle that has both, such as a traceback's.
    if view.format == "O":
        raise TypeError(_HOLDS_OBJECTS)
    if not view.nbytes:
        return memoryview(b"" if view.readonly else bytearray())
    if view.c_contiguous:
        return view.cast("B")
    if not view.f_contiguous or len(whole := _raw(view.obj)) != view.nbytes:
        raise BufferError
    return whole.toreadonly() if view.readonly else whole


def _flatten_array(array: Any) -> memoryview:
    if array.dtype.hasobject:
        raise TypeError(_HOLDS_OBJECTS)
    try:
        return _raw(array)
    except ValueError as error:
        # The buffer protocol has no name for some types, such as datetime64.
        error.__traceback__ = None
        return _raw(array.view(f"V{array.dtype.itemsize}"))
