"""Showing tensors to a group as flat arrays: in place if their layout allows, or else as copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from .._util.tensors import find_tensor, use_a_copy, view_at

#: NumPy costs less for each call than PyTorch, and starts no threads. Its float16 is slow, though.
_IN_NUMPY = {
    getattr(torch, name): numpy.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float32", "float64", "complex64", "complex128"),
    )
}


def checked(tensor: Tensor, *, may_be_sparse: bool = False) -> Tensor:
    """Return the tensor that holds the data, or refuse it before any other rank is involved."""
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        # This is the pending result of a functional collective.
        tensor = tensor.trigger_wait()
    if not tensor.is_cpu:
        raise ValueError(
            f"the anyrdma back end takes CPU tensors, and this one is on {tensor.device}; "
            f"give those a group of their own, as with new_group(backend='nccl')"
        )
    if tensor.layout != torch.strided:
        if not (may_be_sparse and tensor.is_sparse):
            remedy = use_a_copy("tensor.to_dense()")
            raise ValueError(f"this call takes no {tensor.layout} tensor; {remedy}")
    elif tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        raise ValueError(
            f"this {type(tensor).__name__} has no memory of its own; of a DTensor, pass to_local()"
        )
    return tensor


def dense(tensor: Tensor) -> Tensor:
    """Return the tensor if its bytes are its elements in order, or else such a copy."""
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a dense tensor's memory. ``tensor.numpy()`` would stop FSDP from ever freeing it."""
    found = find_tensor(tensor)
    return view_at(found.address, found.nbytes, found.owner)


def flat(tensor: Tensor) -> Any:
    """Return a dense tensor as an array of one dimension, since ranks may differ in shape."""
    if (dtype := _IN_NUMPY.get(tensor.dtype)) is None:
        # Unlike detach(), this has a version of its own, so every dtype looks alike to autograd.
        return tensor.data.view(-1)
    return numpy.frombuffer(bytes_of(tensor), dtype)


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Return a new flat tensor with all their elements."""
    parts = [tensor.detach().reshape(-1) for tensor in tensors]
    # With an output given, the caller's autocast has no say in the dtype.
    return torch.cat(parts, out=parts[0].new_empty(sum(map(len, parts))))


def store(tensor: Tensor, result: Tensor) -> None:
    """Put a result where it belongs, unless it is there. Autograd does not see this."""
    if result is not tensor:
        with torch.inference_mode():
            # The elements along an expanded dimension are all one, and copy_ refuses those.
            distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor.data[distinct].copy_(result.view(tensor.shape)[distinct])
