"""What one rank holds of a model: for each name, a box within a whole tensor."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from operator import index
from typing import Any, NamedTuple, Self, final

from .._util.describing import describe, is_one_array
from .._util.layout import Arrays

Shape = tuple[int, ...]


@final
class Shard:
    """A box within a whole tensor. A ``DTensor`` is taken as one, and any other array as a whole.

    :param local: the box's elements: an array or a tensor, with any strides
    :param shape: that of the whole tensor
    :param offset: where the box starts, in each dimension
    """

    __slots__ = ("local", "offset", "shape")

    def __init__(self, local: Any, shape: Iterable[int], offset: Iterable[int]) -> None:
        self.local = local
        try:
            self.shape: tuple[int, ...] = tuple(map(index, shape))
            self.offset: tuple[int, ...] = tuple(map(index, offset))
        except TypeError as error:
            raise TypeError(
                f"a shard's shape and offset are sequences of integers: {error}"
            ) from None

    def __repr__(self) -> str:
        size = tuple(getattr(self.local, "shape", ()))
        return f"<Shard of shape {size} at {self.offset} in {self.shape}>"


class Box(NamedTuple):
    """All that planning knows of a shard."""

    whole: Shape
    start: Shape
    size: Shape
    dtype: str
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.itemsize


class Shards:
    """Holds the memory of a state dict, for the length of a ``with`` block.

    It is made in the caller's thread, which has the CUDA streams, and may free the tensors next.
    """

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        if not isinstance(tensors, Mapping):
            advice = "; pass its state_dict()" if hasattr(tensors, "state_dict") else ""
            raise TypeError(f"expected a mapping of tensors, not {type(tensors).__name__}{advice}")
        shards = {name: _as_shard(name, value) for name, value in tensors.items()}
        self.names = list(shards)
        self.locals = [each.local if type(each) is Shard else each for each in shards.values()]
        self.arrays: Arrays = describe(dict(zip(self.names, self.locals, strict=True)))
        try:
            self.boxes = list(map(_box_of, shards.values(), self.arrays.specs))
        except BaseException:
            self.arrays.__exit__()
            raise
        #: For each name that is tied to an earlier one, by position: the position of the first.
        self.ties: dict[int, int] = {}
        firsts: dict[object, int] = {}
        for position, buffer in enumerate(self.arrays.buffers):
            if buffer.size:
                key = buffer.address, self.arrays.views.get(position), self.boxes[position]
                if (first := firsts.setdefault(key, position)) != position:
                    self.ties[position] = first
        gpus = {each.value.device for each in self.arrays.tensors if is_on_gpu(each.value)}
        self._streams = [sys.modules["torch"].cuda.current_stream(gpu) for gpu in gpus]

    def on_callers_streams(self) -> AbstractContextManager[object]:
        """Put this thread's work on GPUs in line with the caller's."""
        stack = ExitStack()
        for stream in self._streams:
            stack.enter_context(sys.modules["torch"].cuda.stream(stream))
        return stack

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.arrays.__exit__()
        self.locals.clear()


def is_pytorchs(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_on_gpu(value: Any) -> bool:
    return is_pytorchs(value) and bool(value.is_cuda)


def _as_shard(name: object, value: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r:.80}")
    if is_pytorchs(value) and hasattr(value, "placements"):
        return _from_dtensor(name, value)
    local = value.local if type(value) is Shard else value
    if not is_one_array(local):
        raise TypeError(f"{name!r} is a {type(local).__name__}, and weights are all tensors")
    return value


def _from_dtensor(name: str, tensor: Any) -> Shard:
    placements, mesh = tensor.placements, tensor.device_mesh
    for number, placement in enumerate(placements):
        if placement.is_partial():
            raise ValueError(
                f"{name!r} is a DTensor with a Partial placement, so no rank has its values; "
                f"redistribute it first"
            )
        # FSDP over tensor parallelism has strided shards, which the later placements make a box.
        if (splits := getattr(placement, "split_factor", 1)) != 1:
            later = [
                n for n in range(number + 1, mesh.ndim) if _dim(placements[n]) == placement.dim
            ]
            if splits != math.prod(map(mesh.size, later)):
                raise ValueError(f"{name!r} is sharded in stripes; redistribute it to Shard first")
    # detach() would do as well, but a DTensor's raises in inference mode.
    with sys.modules["torch"].no_grad():
        local = tensor.to_local()
    if not local.numel():
        return Shard(local.new_empty((0,) * max(tensor.ndim, 1)), tensor.shape, (0,) * tensor.ndim)
    # This is how PyTorch's checkpoints ask a tensor where its part is.
    chunks = tensor.__create_chunk_list__()
    if len(chunks) != 1 or tuple(chunks[0].sizes) != tuple(local.shape):
        raise ValueError(
            f"{name!r} has a local shape {tuple(local.shape)} that its placements do not give; "
            f"pass a weights.Shard"
        )
    return Shard(local, tensor.shape, chunks[0].offsets)


def _dim(placement: object) -> int | None:
    return getattr(placement, "dim", None)


def _box_of(shard: Any, spec: Any) -> Box:
    size = spec.shape
    whole, start = (shard.shape, shard.offset) if type(shard) is Shard else (size, (0,) * len(size))
    fits = len(whole) == len(start) == len(size) and all(
        0 <= at <= at + length <= limit
        for at, length, limit in zip(start, size, whole, strict=True)
    )
    if not fits and (0 not in size or min(whole, default=0) < 0):
        raise ValueError(
            f"{spec.name!r} has a shard of shape {size} at {start}, which is not within {whole}"
        )
    return Box(whole, start, size, spec.dtype, spec.itemsize)
