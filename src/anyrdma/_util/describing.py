"""Turning what a program passes as ``arrays`` into specs and buffers."""

from __future__ import annotations

import functools
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from operator import index
from pickle import PickleBuffer
from traceback import clear_frames
from typing import Any, final

from .buffers import flat_view, is_numpys
from .layout import Arrays, Buffer, Paging, Spec, Structure, label
from .tensors import find_tensor, is_tensor, view_at

_ONE_BUFFER = (bytes, bytearray, memoryview, array, str)
_SEVERAL = (Sequence, Iterator, ValuesView)
_FAMILIES = {
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQNc", "uint"),
    **dict.fromkeys("efd", "float"),
    **dict.fromkeys(["Zf", "Zd"], "complex"),
}
_NATIVE = "@=" + ("<" if sys.byteorder == "little" else ">!")


@final
class Pages:
    """The same pages of one buffer or of many, such as the layers of a KV cache.

    It holds its buffers for as long as it lives, and can be used any number of times. A tensor is
    taken as it is at each use. An offer has one array for each buffer, with a row for each page.

    :param buffers: one array, or a sequence or a mapping of them
    :param indices: the pages, in order: a sequence, an array or a tensor of any integer type
    :param page_bytes: the size of a page
    :param stride: the bytes from the start of one page to that of the next, if not ``page_bytes``
    :raises ValueError: if a page lies outside a buffer
    """

    def __init__(
        self, buffers: Any, indices: Iterable[int], page_bytes: int, stride: int | None = None
    ) -> None:
        page_bytes = index(page_bytes)
        stride = page_bytes if stride is None else index(stride)
        if not 0 < page_bytes <= stride:
            raise ValueError(
                f"Pages: page_bytes ({page_bytes}) must be positive, and at most stride ({stride})"
            )
        numbers = _page_numbers(indices)
        last = max(numbers, default=-1)
        if buffers is None or isinstance(buffers, Pages):
            raise TypeError(f"Pages: buffers must be arrays, not {type(buffers).__name__}")
        self._paging = Paging(array("Q", [each * stride for each in numbers]), page_bytes)
        self._last, self._stride = last, stride
        if isinstance(buffers, Mapping):
            buffers = dict(buffers)
        elif _is_several(buffers):
            buffers = list(buffers)
        self._buffers = buffers
        self._kept: Arrays | None = None
        with self._describe() as arrays:
            self._count = len(arrays.buffers)
            # A tensor can move between uses, and each use has CUDA streams of its own to wait for.
            if not arrays.tensors:
                self._kept, arrays.is_kept = arrays, True

    def _describe(self) -> Arrays:
        if self._kept is not None:
            return self._kept
        arrays = describe(self._buffers)
        arrays.paging = offsets, page_bytes = self._paging
        whole = paged = None
        for position, spec in enumerate(arrays.specs):
            # The layers of a cache are mostly alike.
            if spec is not whole:
                whole = spec
                try:
                    paged = _paged(spec, len(offsets), self._last, page_bytes, self._stride)
                except ValueError as error:
                    arrays.__exit__()
                    where = label(arrays.structure, position, spec.name)
                    raise ValueError(f"Pages: {where} {error}") from None
            arrays.specs[position] = paged or spec
        return arrays

    def __repr__(self) -> str:
        offsets, page_bytes = self._paging
        return f"<Pages: {len(offsets)} of {page_bytes} bytes in each of {self._count} buffers>"


class Ranges(list[Any]):
    """Arrays that are known to get the same bytes wherever they overlap."""


def _paged(whole: Spec, count: int, last: int, page_bytes: int, stride: int) -> Spec:
    """Return the spec of ``count`` pages of an array, of which the last has that index."""
    name, dtype, _, size, itemsize, order = whole
    if order != "C":
        raise ValueError("is in Fortran order; pass its transpose")
    if page_bytes % itemsize or stride % itemsize:
        raise ValueError(f"has elements of {itemsize} bytes, which these pages would split")
    if count and last * stride + page_bytes > size:
        pages = max(0, (size - page_bytes) // stride + 1)
        raise ValueError(f"has {pages} pages, so index {last} lies outside it")
    return Spec(name, dtype, (count, page_bytes // itemsize), count * page_bytes, itemsize, order)


def _page_numbers(indices: Any) -> list[int]:
    """Return Python's integers, which no multiplication can wrap."""
    if isinstance(indices, Set | Mapping):
        raise TypeError(
            f"Pages: indices must have an order, which a {type(indices).__name__} lacks"
        )
    try:
        numbers = list(indices.tolist() if hasattr(indices, "tolist") else indices)
        kinds = set(map(type, numbers))
        if bool in kinds:
            raise TypeError("they are booleans; turn a mask into indices with nonzero()")
        if kinds != {int}:
            numbers = list(map(index, numbers))
    except TypeError as error:
        raise TypeError(f"Pages: indices must be a flat sequence of integers: {error}") from None
    if (least := min(numbers, default=0)) < 0:
        raise ValueError(f"Pages: index {least} is negative")
    return numbers


def _is_several(value: object) -> bool:
    return isinstance(value, _SEVERAL) and not isinstance(value, _ONE_BUFFER)


def describe(value: Any) -> Arrays:
    """Return the arrays in ``value``, for the caller to use in a ``with`` block.

    This is what holds their memory, and notes the work on the calling thread's CUDA streams. So it
    comes before a call first waits. What it has returned passes through it unchanged.
    """
    if type(value) is Arrays:
        return value
    if type(value) is Pages:
        return value._describe()
    items: Iterable[tuple[Any, Any]]
    if value is None:
        return Arrays(Structure.NONE)
    if isinstance(value, Mapping):
        arrays, items = Arrays(Structure.MAPPING), value.items()
    elif _is_several(value):
        arrays, items = Arrays(Structure.SEQUENCE), ((None, each) for each in value)
    else:
        arrays, items = Arrays(Structure.SINGLE), ((None, value),)
    name = each = None
    try:
        for name, each in items:
            if arrays.structure is Structure.MAPPING and not isinstance(name, str):
                raise TypeError(f"a name must be a string, not {type(name).__name__}")
            _add(arrays, name, each)
        if arrays.work is not None:
            arrays.work.record()
        arrays.are_apart = type(value) is Ranges
    except BaseException as error:
        arrays.__exit__()
        del value, items, each
        clear_frames(error.__traceback__)
        if type(error) in (TypeError, ValueError) and arrays.structure is not Structure.SINGLE:
            where = label(arrays.structure, len(arrays.specs), name)
            raise type(error)(f"{where}: {error}") from None
        raise
    return arrays


def _add(arrays: Arrays, name: str | None, value: Any) -> None:
    if _is_numpy_array(value.__class__):
        own_dtype, is_c = value.dtype, value.flags.c_contiguous
        # This is what flat_view comes to for most arrays, of which a call may have thousands.
        is_plain = is_c and own_dtype.kind in "biufc" and own_dtype.isbuiltin == 1
        view = PickleBuffer(value).raw() if is_plain else flat_view(value)
        dtype, shape, itemsize = _numpy_name(own_dtype), value.shape, value.itemsize
        buffer = Buffer(view, len(view), not view.readonly)
    elif is_tensor(value):
        # One set of events serves all the tensors, but most calls have none on a GPU.
        tensor = find_tensor(value, arrays.work)
        arrays.work = tensor.work or arrays.work
        arrays.tensors.append(tensor)
        address, size, dtype, shape, itemsize, readonly, on_host = tensor[:7]
        is_c = True
        if on_host or not size:
            view = view_at(address, size, tensor, readonly=readonly)
            buffer = Buffer(view, size, not readonly, address)
        else:
            buffer = Buffer(None, size, not readonly, address, tensor.owner)
    else:
        view = flat_view(value)
        with memoryview(value) as typed:
            shape, itemsize, is_c = typed.shape, typed.itemsize, typed.c_contiguous
            dtype = _format_name(typed.format, itemsize)
        buffer = Buffer(view, len(view), not view.readonly)
    arrays.buffers.append(buffer)
    fields, specs = (name, dtype, shape, buffer.size, itemsize, "C" if is_c else "F"), arrays.specs
    repeats = bool(specs) and fields == specs[-1]
    specs.append(specs[-1] if repeats else tuple.__new__(Spec, fields))


@functools.lru_cache(maxsize=64)
def _is_numpy_array(kind: Any) -> bool:
    if is_numpys(kind) and hasattr(kind, "filled"):
        raise ValueError("the array has a mask, which would be lost; pass its data and its mask")
    return is_numpys(kind)


@functools.lru_cache(maxsize=256)
def _numpy_name(dtype: Any) -> str:
    # This is "float32" or "bfloat16" for a plain type, and says all there is of any other.
    return str(dtype)


def _format_name(code: str, itemsize: int) -> str:
    code = code.lstrip(_NATIVE)
    if code == "?":
        return "bool"
    return f"{_FAMILIES[code]}{8 * itemsize}" if code in _FAMILIES else code
