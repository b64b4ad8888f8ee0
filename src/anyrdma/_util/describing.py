"""Turning what a program passes as ``arrays`` into specs, buffers and views."""

from __future__ import annotations

import enum
import functools
import io
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from pickle import PickleBuffer
from traceback import clear_frames
from typing import Any, Self, TypeAlias, final

from .buffers import flat_view, is_numpys
from .layout import Arrays, Buffer, Spec, Structure, label
from .pages import ByteRanges, Paging, Slices, page_numbers
from .tensors import find_tensor, is_tensor, use_a_copy, view_at
from .trees import DEEPEST, SCALARS, Path, name_of
from .views import View, is_c_order, reach_of

_ONE_BUFFER = (bytes, bytearray, memoryview, array)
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
    Here a page is a range of bytes, and with :meth:`of` it keeps its shape.

    :param buffers: one array, or a sequence or a mapping of them
    :param indices: the pages, in order: a sequence, an array or a tensor of any integer type
    :param page_bytes: the size of a page
    :param stride: the bytes from the start of one page to that of the next, if not ``page_bytes``
    :raises ValueError: if a page lies outside a buffer
    """

    def __init__(
        self, buffers: Any, indices: Iterable[int], page_bytes: int, stride: int | None = None
    ) -> None:
        self._hold(buffers, ByteRanges(page_numbers(indices), page_bytes, stride))

    @classmethod
    def of(cls, buffers: Any, indices: Iterable[int], *, dim: int = 0) -> Self:
        """Return the slices at ``indices`` along dimension ``dim`` of arrays with any strides.

        In an offer that dimension comes first, so the two ends may have it in different places.
        """
        pages = cls.__new__(cls)
        pages._hold(buffers, Slices(page_numbers(indices), dim))
        return pages

    def _hold(self, buffers: Any, paging: Paging) -> None:
        kind = _kind_of(buffers.__class__)
        if kind in (_Kind.SCALAR, _Kind.PAGES):
            raise TypeError(f"Pages: buffers must be arrays, not {type(buffers).__name__}")
        if kind is not _Kind.ARRAY:
            buffers = dict(buffers) if kind is _Kind.MAPPING else list(buffers)
        self._buffers, self._paging = buffers, paging
        self._kept: Arrays | None = None
        with describe(self) as arrays:
            self._count = len(arrays.buffers)
            # A tensor can move between uses, and each use has CUDA streams of its own to wait for.
            if not arrays.tensors:
                self._kept, arrays.is_kept = arrays, True

    def __repr__(self) -> str:
        return f"<Pages: {self._paging} in each of {self._count} buffers>"


#: An array's name, the array, and which pages of it are meant.
_Leaf: TypeAlias = tuple[str | None, Any, Paging | None]


class _Kind(enum.Enum):
    ARRAY, MAPPING, SEQUENCE, SCALAR, PAGES = range(5)


_ONLY_ARRAYS = {_Kind.ARRAY}


class Ranges(list[Any]):
    """Arrays that are known to get the same bytes wherever they overlap."""


@functools.lru_cache(maxsize=256)
def _kind_of(kind: Any) -> _Kind:
    if kind is Pages:
        return _Kind.PAGES
    # A file iterates over its lines, but is no sequence of arrays. As an array it is refused.
    if is_numpys(kind) or issubclass(kind, (*_ONE_BUFFER, io.IOBase)):
        return _Kind.ARRAY
    if issubclass(kind, SCALARS):
        return _Kind.SCALAR
    if issubclass(kind, Mapping):
        return _Kind.MAPPING
    return _Kind.SEQUENCE if issubclass(kind, Sequence | Iterator | ValuesView) else _Kind.ARRAY


def is_one_array(value: Any) -> bool:
    """Say whether ``value`` would be taken for an array, and not for a structure or a number."""
    return _kind_of(value.__class__) is _Kind.ARRAY


def describe(value: Any) -> Arrays:
    """Return the arrays in ``value``, for the caller to use in a ``with`` block.

    This is what holds their memory, and notes the work on the calling thread's CUDA streams. So it
    comes before a call first waits. What it has returned passes through it unchanged.
    """
    if type(value) is Arrays:
        return value
    if type(value) is Pages and value._kept is not None:
        return value._kept
    arrays = Arrays(Structure.NONE)
    if value is None:
        return arrays
    leaves: list[_Leaf] = []
    name = each = pages = None
    try:
        leaves = _leaves_of(value, arrays)
        for position, (name, each, pages) in enumerate(leaves):
            try:
                _add(arrays, name, each)
            except (TypeError, ValueError) as error:
                if (
                    type(error) not in (TypeError, ValueError)
                    or arrays.structure is Structure.SINGLE
                ):
                    raise
                raise type(error)(f"{label(arrays.structure, position, name)}: {error}") from None
            if pages is not None:
                pages.narrow(arrays, position)
        if arrays.work is not None:
            arrays.work.record()
        arrays.are_apart = type(value) is Ranges
    except BaseException as error:
        arrays.__exit__()
        del value, leaves, each, pages
        clear_frames(error.__traceback__)
        if error.__context__ is not None:
            clear_frames(error.__context__.__traceback__)
        raise
    return arrays


def _leaves_of(value: Any, arrays: Arrays) -> list[_Leaf]:
    """Return the arrays in ``value``, and note its structure in ``arrays``."""
    root, pages = (value._buffers, value._paging) if type(value) is Pages else (value, None)
    kind = _kind_of(root.__class__)
    if kind in (_Kind.ARRAY, _Kind.SCALAR):
        arrays.structure = Structure.SINGLE
        return [(None, root, pages)]
    if kind is _Kind.SEQUENCE and not isinstance(root, Sequence):
        root = list(root)
    # The walk would come to the same for a flat structure, which may have thousands of arrays.
    members = root.values() if kind is _Kind.MAPPING else root
    if set(map(_kind_of, set(map(type, members)))) <= _ONLY_ARRAYS:
        if kind is _Kind.SEQUENCE:
            arrays.structure = Structure.SEQUENCE
            return [(None, each, pages) for each in root]
        if set(map(type, root)) <= {str}:
            arrays.structure = Structure.MAPPING
            return [(name, each, pages) for name, each in root.items()]
    leaves: list[_Leaf] = []
    arrays.structure, arrays.root = Structure.TREE, root
    arrays.tree = _walk(root, (), pages, leaves)
    return leaves


def _walk(value: Any, path: Path, pages: Paging | None, leaves: list[_Leaf]) -> Any:
    """Return the tree of ``value``, and append its arrays to ``leaves``."""
    kind = _kind_of(value.__class__)
    if kind is _Kind.PAGES:
        return _walk(value._buffers, path, value._paging, leaves)
    if kind is _Kind.SCALAR:
        return value
    if kind is _Kind.ARRAY:
        # A schedule that uses NumPy leaves such a number in an optimizer's state.
        if pages is None and _is_numpy_scalar(value) and isinstance(item := value.item(), SCALARS):
            return item
        leaves.append((name_of(path), value, pages))
        return ...
    if len(path) >= DEEPEST:
        raise ValueError(f"{name_of(path)!r:.200} is nested more than {DEEPEST} deep")
    if kind is _Kind.MAPPING:
        return {
            _key(key, path): _walk(child, (*path, key), pages, leaves)
            for key, child in value.items()
        }
    children = [_walk(child, (*path, key), pages, leaves) for key, child in enumerate(value)]
    return tuple(children) if isinstance(value, tuple) else children


def _is_numpy_scalar(value: Any) -> bool:
    is_scalar = is_numpys(value.__class__) and isinstance(value, sys.modules["numpy"].generic)
    return is_scalar and value.dtype.kind in "biufcU"


def _key(key: Any, path: Path) -> Any:
    if isinstance(key, tuple) and len(path) + 1 < DEEPEST:
        return tuple([_key(each, (*path, key)) for each in key])
    if is_numpys(key.__class__):
        key = key.item()
    if not isinstance(key, SCALARS):
        raise TypeError(
            f"a key of {name_of(path) or 'the mapping'} is a {type(key).__name__}, and must be a "
            f"string, a number, None or a tuple of those"
        )
    return key


def _add(arrays: Arrays, name: str | None, value: Any) -> None:
    strides = None
    if _is_numpy_array(value.__class__):
        own_dtype, is_c = value.dtype, value.flags.c_contiguous
        dtype, shape, itemsize = _numpy_name(own_dtype), value.shape, value.itemsize
        nbytes = value.nbytes
        if own_dtype.names is not None:
            _check_whole_records(value)
        if is_c or own_dtype.hasobject:
            # This is what flat_view comes to for most arrays, of which a call may have thousands.
            is_plain = own_dtype.kind in "biufc" and own_dtype.isbuiltin == 1
            view = PickleBuffer(value).raw() if is_plain else flat_view(value)
        else:
            view, strides = _memory_around(value), value.strides
        buffer = Buffer(view, len(view), not view.readonly)
    elif is_tensor(value):
        # One set of events serves all the tensors, but most calls have none on a GPU.
        tensor = find_tensor(value, arrays.work, any_strides=True)
        arrays.work = tensor.work or arrays.work
        arrays.tensors.append(tensor)
        address, nbytes, dtype, shape, itemsize, readonly, on_host = tensor[:7]
        strides = tensor.strides
        before, size = (0, nbytes) if strides is None else reach_of(shape, strides, itemsize)
        if on_host or not size:
            view = view_at(address - before, size, tensor, readonly=readonly)
            buffer = Buffer(view, size, not readonly, address - before)
        else:
            buffer = Buffer(None, size, not readonly, address - before, tensor.owner)
    else:
        with _typed_view(value) as typed:
            shape, itemsize, nbytes = typed.shape, typed.itemsize, typed.nbytes
            dtype = _format_name(typed.format, itemsize)
            strides = None if typed.c_contiguous or not nbytes else typed.strides
        view = flat_view(value) if strides is None else _memory_around(value)
        buffer = Buffer(view, len(view), not view.readonly)
    order = "C"
    if strides is not None:
        arrays.views[len(arrays.buffers)] = View(reach_of(shape, strides, itemsize)[0], strides)
        order = "F" if is_c_order(shape[::-1], strides[::-1], itemsize) else "C"
    arrays.buffers.append(buffer)
    fields, specs = (name, dtype, shape, nbytes, itemsize, order), arrays.specs
    repeats = bool(specs) and fields == specs[-1]
    specs.append(specs[-1] if repeats else tuple.__new__(Spec, fields))


def _check_whole_records(records: Any) -> None:
    """A view of some fields still spans the others, which would be sent or overwritten too."""
    own, whole = records.dtype, getattr(records.base, "dtype", records.dtype)
    if own.itemsize == whole.itemsize and {*own.names} < {*(whole.names or ())}:
        remedy = use_a_copy("numpy.lib.recfunctions.repack_fields(array)")
        raise ValueError(f"the array has only some of its records' fields; {remedy}")


def _typed_view(value: Any) -> memoryview:
    try:
        return memoryview(value)
    except TypeError:
        raise TypeError(
            f"expected a buffer such as bytes, bytearray, mmap, a NumPy array or a tensor, not "
            f"{type(value).__name__}. Mappings and sequences may also hold numbers, strings and "
            f"None, and nothing is pickled"
        ) from None


def _memory_around(value: Any) -> memoryview:
    """Return the bytes from a strided buffer's lowest element to its highest."""
    import numpy

    owner = numpy.asarray(value)
    if owner.dtype.hasobject:
        return flat_view(owner)
    before, size = reach_of(owner.shape, owner.strides, owner.itemsize)
    return view_at(owner.ctypes.data - before, size, owner, readonly=not owner.flags.writeable)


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
