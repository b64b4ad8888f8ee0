"""Checking a collective's arrays, cutting them into blocks and chunks, and letting go of them.

While there is a view of it, a ``bytearray`` cannot be resized, nor an ``mmap`` closed. Views would
outlive a failed call in its traceback, and in those of the cancellations that the event loop holds.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import wraps
from itertools import accumulate, pairwise
from traceback import clear_frames
from typing import Any, NamedTuple, ParamSpec, TypeVar

from .._util.describing import Ranges, describe
from .._util.layout import Arrays, Structure, label
from .._util.tensors import Tensor, tensor_of, use_a_copy
from .._util.views import Layout, View, blocks_in, is_c_order
from ..transfer import Spec

#: In a signature, more specs than this are replaced by a digest.
_SPECS_SHOWN = 3
_LONGEST_TEXT = 400
#: A chunk has at most this many ranges, or pages of each array, so that it fits in one offer.
_MOST_PARTS = 1 << 19


_P = ParamSpec("_P")
_T = TypeVar("_T")


class Operand(NamedTuple):
    """One array in the host's memory."""

    data: memoryview
    spec: Spec


def _checked(name: str, value: Any, *, writable: bool) -> Arrays:
    try:
        arrays = describe(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    try:
        if writable and not all(buffer.writable or not buffer.size for buffer in arrays.buffers):
            raise ValueError(f"{name} is read-only, and the result has to go there")
        _check_flat(name, arrays)
    except BaseException:
        arrays.__exit__()
        raise
    return arrays


def _check_flat(name: str, arrays: Arrays) -> None:
    """Refuse what only a transfer takes. In a collective, each rank must cut its bytes alike."""
    if arrays.structure is Structure.TREE:
        raise TypeError(f"{name} must not nest, and must hold only arrays, with strings for keys")
    first, checked = arrays.views.get(0), None
    is_paged = first is not None and first.pages is not None
    for position, spec in enumerate(arrays.specs if arrays.views else ()):
        view = arrays.views.get(position)
        if view is None or view.pages is None:
            is_flat = not is_paged and (view is None or spec.order == "F")
        elif is_paged and view == first and spec.nbytes == arrays.specs[0].nbytes:
            is_flat = spec is checked or is_c_order(spec.shape[1:], view.strides[1:], spec.itemsize)
        else:
            is_flat = False
        if not is_flat:
            remedy = use_a_copy("numpy.ascontiguousarray(array) or tensor.contiguous()")
            where = label(arrays.structure, position, spec.name)
            raise ValueError(
                f"{name}: {where} is not contiguous, nor pages like the rest; {remedy}"
            )
        checked = spec


def pages_of(arrays: Arrays) -> Layout | None:
    """Return the pages that all the arrays have, if they are paged."""
    view = arrays.views.get(0)
    if view is None or view.pages is None:
        return None
    page_bytes = math.prod(arrays.specs[0].shape[1:]) * arrays.specs[0].itemsize
    return Layout(view.offset, view.pages, (), page_bytes or 1, page_bytes or 1)


def any_arrays(name: str, value: Any, *, writable: bool) -> Arrays:
    if value is None:
        raise TypeError(f"{name} must be arrays on every rank, not None")
    return _in_order_of_names(_checked(name, value, writable=writable))


def _operands(name: str, arrays: Arrays) -> list[Operand]:
    operands = []
    for buffer, spec in zip(arrays.buffers, arrays.specs, strict=True):
        if buffer.view is None:
            raise TypeError(f"{name} is in a GPU's memory, which only broadcast can use")
        operands.append(Operand(buffer.view, spec))
    return operands


def one_array(name: str, value: Any, *, writable: bool) -> Operand:
    arrays = _checked(name, value, writable=writable)
    if arrays.structure is not Structure.SINGLE or pages_of(arrays):
        raise TypeError(f"{name} must be one array, not {type(value).__name__}")
    return _operands(name, arrays)[0]


def blocks_of(name: str, value: Any, size: int, *, writable: bool) -> list[Operand]:
    """Return a block for each rank: those of a sequence, or equal parts of one array."""
    arrays = _checked(name, value, writable=writable)
    if arrays.structure not in (Structure.SINGLE, Structure.SEQUENCE) or pages_of(arrays):
        raise TypeError(
            f"{name} must be an array or a sequence of them, not {type(value).__name__}"
        )
    blocks = _operands(name, arrays)
    if arrays.structure is Structure.SEQUENCE:
        if len(blocks) != size:
            raise ValueError(f"{name} has {len(blocks)} arrays, and the group {size} ranks")
        return blocks
    ((data, spec),) = blocks
    check_c_order(name, spec)
    if spec.nbytes % (size * spec.itemsize):
        raise ValueError(
            f"{name} has {spec.nbytes // spec.itemsize} elements, which {size} ranks cannot share "
            f"equally; pass a sequence with an array for each rank"
        )
    length = spec.nbytes // size
    spec = spec._replace(shape=(length // spec.itemsize,), nbytes=length)
    return [Operand(data[rank * length :][:length], spec) for rank in range(size)]


def check_c_order(name: str, spec: Spec) -> None:
    if spec.order != "C":
        remedy = use_a_copy(f"numpy.ascontiguousarray({name})")
        raise ValueError(f"{name} is in Fortran order; {remedy}")


def check_pages_apart(name: str, arrays: Arrays) -> None:
    if (layout := pages_of(arrays)) and len(set(layout.pages)) != len(layout.pages):
        raise ValueError(f"{name} has a page twice, so one would overwrite the other")


def check_fit(name: str, blocks: Sequence[Operand], own: Operand, rank: int) -> None:
    """Check that ``blocks`` are of the kind of ``own``, and that this rank's is as long."""
    for block in blocks:
        if (block.spec.dtype, block.spec.order) != (own.spec.dtype, own.spec.order):
            raise ValueError(
                f"{name} has {summary([block.spec])}, which does not go with {summary([own.spec])}"
            )
    if len(blocks[rank].data) != len(own.data):
        counts = (len(each.data) // own.spec.itemsize for each in (blocks[rank], own))
        raise ValueError("{} has {} elements for this rank, not {}".format(name, *counts))


def _in_order_of_names(arrays: Arrays) -> Arrays:
    """Return a mapping's arrays sorted, since its order may differ between ranks."""
    if arrays.structure is not Structure.MAPPING:
        return arrays
    ordered = Arrays(arrays.structure)
    ordered.is_kept, ordered.tensors, ordered.work = arrays.is_kept, arrays.tensors, arrays.work
    for position in sorted(range(len(arrays.specs)), key=lambda at: arrays.specs[at].name or ""):
        if position in arrays.views:
            ordered.views[len(ordered.specs)] = arrays.views[position]
        ordered.specs.append(arrays.specs[position])
        ordered.buffers.append(arrays.buffers[position])
    return ordered


def tensors_in(views: Iterable[memoryview]) -> list[Tensor]:
    return [tensor for view in views if (tensor := tensor_of(view))]


def even_counts(count: int, size: int) -> list[int]:
    """Share out elements as ``numpy.array_split`` does."""
    return [count // size + (rank < count % size) for rank in range(size)]


def cut(operand: Operand, counts: Sequence[int]) -> list[memoryview]:
    ends = accumulate((count * operand.spec.itemsize for count in counts), initial=0)
    return [operand.data[start:end] for start, end in pairwise(ends)]


def summary(specs: Sequence[Spec]) -> str:
    """Describe arrays for a signature: briefly, and differently for any that differ."""
    texts = [
        f"{'' if name is None else f'{name!r}: '}{dtype}{list(shape)}"
        + (" in Fortran order" if order == "F" else "")
        for name, dtype, shape, _, _, order in specs
    ]
    return shorten(texts, "arrays")


def shorten(texts: Sequence[str], what: str) -> str:
    whole = ", ".join(texts)
    if len(texts) <= _SPECS_SHOWN and len(whole) <= _LONGEST_TEXT:
        return whole or f"no {what}"
    digest = hashlib.blake2b(whole.encode(), digest_size=8).hexdigest()
    return f"{len(texts)} {what} ({texts[0][:80]}, ...; digest {digest})"


def chunks_of(arrays: Arrays, longest: int) -> list[Ranges]:
    """Cut any arrays into lists of byte ranges, each with at most ``longest`` bytes."""
    chunks = [Ranges()]
    room, layout = longest, pages_of(arrays)
    for buffer, spec in zip(arrays.buffers, arrays.specs, strict=True):
        for offset, _, length in blocks_in(layout, 0, spec.nbytes):
            while length:
                if not room or len(chunks[-1]) == _MOST_PARTS:
                    chunks.append(Ranges())
                    room = longest
                size = min(length, room)
                chunks[-1].append(buffer.part(offset, size, writable=buffer.writable).registrable)
                offset, length, room = offset + size, length - size, room - size
    return chunks


def chunks_to_lend(arrays: Arrays, longest: int) -> Sequence[Ranges | Arrays]:
    """As :func:`chunks_of`, but pages stay pages, which cost a transfer far less than ranges."""
    layout = pages_of(arrays)
    if layout is None or layout.page_bytes * len(arrays.specs) > longest:
        return chunks_of(arrays, longest)
    offsets, page_bytes = layout.pages, layout.page_bytes
    step = min(longest // (page_bytes * len(arrays.specs)), _MOST_PARTS)
    chunks = []
    for start in range(0, len(offsets), step):
        chunks.append(chunk := Arrays(Structure.SEQUENCE))
        view = View(layout.offset, (0, 1), pages := offsets[start : start + step])
        chunk.views, count = dict.fromkeys(range(len(arrays.specs)), view), len(pages)
        spec = Spec(None, "uint8", (count, page_bytes), count * page_bytes, 1, "C")
        chunk.specs, chunk.buffers = [spec] * len(arrays.specs), arrays.buffers
        # The broadcast holds the memory, and has itself checked how the arrays overlap.
        chunk.is_kept = chunk.are_apart = True
    return chunks


def letting_go(
    function: Callable[_P, Coroutine[Any, Any, _T]],
) -> Callable[_P, Coroutine[Any, Any, _T]]:
    """Make ``function`` leave no variables in the traceback of whatever it raises."""

    @wraps(function)
    async def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            return await function(*arguments, **keywords)
        except BaseException as error:
            del arguments, keywords
            clear_traceback(error)
            raise

    return call


def clear_traceback(error: BaseException) -> None:
    clear_frames(error.__traceback__)
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        clear_traceback(inner)


def release(values: Iterable[object]) -> None:
    """Release the views among nested lists. Clearing a frame does not empty its closure."""
    for value in values:
        if isinstance(value, memoryview):
            value.release()
        elif isinstance(value, list):
            release(value)
