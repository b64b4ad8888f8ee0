"""Copies of a rank's shards, which stay as they are while the originals change."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy

from ._shards import Shape, Shards, is_pytorchs

_ALIGNMENT = 64


class _Room(NamedTuple):
    #: PyTorch's device, or None for NumPy.
    device: Any
    shape: Shape
    dtype: Any


#: For each shard, the room that its copy takes, or the position of the shard that it is tied to.
Form = list[_Room | int]


def form_of(shards: Shards, dtype: Any = None) -> Form:
    """Return what a copy takes, with its floating-point numbers in ``dtype`` if that is given."""
    form: Form = []
    for position, local in enumerate(shards.locals):
        name = shards.names[position]
        if position in shards.ties:
            form.append(shards.ties[position])
        elif is_pytorchs(local):
            is_cast = dtype is not None and local.is_floating_point()
            kind = _pytorch_dtype(dtype) if is_cast else local.dtype
            form.append(_Room(local.device, tuple(local.shape), kind))
        elif shards.arrays.buffers[position].view is None:
            raise ValueError(f"{name!r} is in a GPU's memory, where only PyTorch's can be copied")
        else:
            kind = _as_array(local).dtype
            is_cast = dtype is not None and "float" in kind.name
            kind = _numpy_dtype(dtype, name) if is_cast else kind
            form.append(_Room(None, shards.boxes[position].size, kind))
    return form


def _name_of(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _pytorch_dtype(dtype: Any) -> Any:
    torch = sys.modules["torch"]
    found = vars(torch).get(_name_of(dtype))
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ValueError(f'dtype must be a floating-point type such as "bfloat16", not {dtype!r}')
    return found


def _numpy_dtype(dtype: Any, name: str) -> Any:
    found = numpy.sctypeDict.get(_name_of(dtype))
    if found is None or "float" not in numpy.dtype(found).name:
        raise ValueError(
            f"{name!r} is NumPy's, which has no floating-point type {dtype!r}; "
            f"for bfloat16, import ml_dtypes"
        )
    return numpy.dtype(found)


def _as_array(local: Any) -> Any:
    return numpy.asarray(local if hasattr(local, "__array__") else memoryview(local))


class Snapshot:
    """All its tensors on one device lie in one block, so that one registration serves them."""

    def __init__(self, form: Form) -> None:
        self.form = form
        sizes: dict[Any, int] = {}
        starts = []
        for room in form:
            start = 0
            if isinstance(room, _Room):
                start = sizes.get(room.device, 0)
                sizes[room.device] = start + -(-_nbytes(room) // _ALIGNMENT) * _ALIGNMENT
            starts.append(start)
        self.blocks = {device: _new_block(device, size) for device, size in sizes.items()}
        self.tensors: list[Any] = []
        for room, start in zip(form, starts, strict=True):
            if isinstance(room, _Room):
                block = self.blocks[room.device][start : start + _nbytes(room)]
                self.tensors.append(block.view(room.dtype).reshape(room.shape))
            else:
                self.tensors.append(self.tensors[room])

    def fill_from(self, shards: Shards) -> None:
        self._copy(shards, zip(self.tensors, shards.locals, strict=True))

    def copy_to(self, shards: Shards) -> None:
        self._copy(shards, zip(shards.locals, self.tensors, strict=True))

    def _copy(self, shards: Shards, pairs: Iterable[tuple[Any, Any]]) -> None:
        with shards.on_callers_streams(), numpy.errstate(all="ignore"):
            for room, (target, source) in zip(self.form, pairs, strict=True):
                if isinstance(room, int):
                    continue
                if room.device is None:
                    numpy.copyto(_as_array(target), _as_array(source), "unsafe")
                    continue
                # Unlike no_grad, this can also write to the tensors of a model that only infers.
                with sys.modules["torch"].inference_mode():
                    target.copy_(source)


def _nbytes(room: _Room) -> int:
    return math.prod(room.shape) * int(room.dtype.itemsize)


def _huge_pages(size: int) -> mmap.mmap:
    """Such pages are quicker to fill, to pin and to copy from."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A kernel may have been built without them.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _new_block(device: Any, size: int) -> Any:
    size = max(size, _ALIGNMENT)
    if device is None:
        return numpy.frombuffer(_huge_pages(size), "u1")
    torch = sys.modules["torch"]
    if device.type == "cpu":
        return torch.frombuffer(_huge_pages(size), dtype=torch.uint8)
    return torch.empty(size, dtype=torch.uint8, device=device)
