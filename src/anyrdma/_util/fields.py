"""Plain numbers, integers of fixed width, and the versioned records that carry them to a peer."""

from __future__ import annotations

import struct
from contextlib import suppress
from numbers import Integral, Real
from operator import index
from typing import TYPE_CHECKING, Any

from .buffers import flat_view

if TYPE_CHECKING:
    from .buffers import Buffer


def plain(value: Any) -> Any:
    """Return a number as an ``int`` or a ``float``, and anything else as it is.

    A narrow integer would wrap, and a narrow float would round the clock that it is added to.
    """
    if isinstance(value, Integral):
        return index(value)
    return float(value) if isinstance(value, Real) else value


def integer(name: str, value: int) -> int:
    """Return ``value`` as a plain integer, which unlike NumPy's cannot wrap."""
    try:
        return index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def seconds(name: str, value: float) -> float:
    """Return ``value`` as a plain number, which unlike NumPy's cannot round a clock's reading."""
    with suppress(TypeError):
        if isinstance(number := plain(value), int | float):
            return number
    raise TypeError(f"{name} must be a number of seconds, not {value!r}")


def unsigned(name: str, value: int, bits: int) -> int:
    """Return ``value`` as a plain integer, if it fits in an unsigned field."""
    if type(value) is not int:
        value = integer(name, value)
    if value < 0 or value >> bits:
        raise ValueError(f"{name} must fit in {bits} unsigned bits, and {value} does not")
    return value


def unpack_record(
    name: str, layout: struct.Struct, magic: bytes, version: int, data: Buffer
) -> list[Any]:
    """Return the fields of a record that starts with a magic string and a version."""
    try:
        record = flat_view(data)[: layout.size].tobytes()
    finally:
        del data  # See flat_view.
    if len(record) < layout.size:
        raise ValueError(f"a serialized {name} has {layout.size} bytes, not {len(record)}")
    found_magic, found_version, *fields = layout.unpack(record)
    if found_magic != magic:
        raise ValueError(f"not a serialized {name}: it starts with {found_magic!r}")
    if found_version != version:
        raise ValueError(
            f"this {name} has format version {found_version}, and only {version} is known here; "
            f"upgrade anyrdma"
        )
    return fields
