"""Integers of fixed width, and the versioned records that carry them to a peer."""

from __future__ import annotations

import struct
from operator import index
from typing import TYPE_CHECKING, Any

from .buffers import flat_view

if TYPE_CHECKING:
    from .buffers import Buffer


def unsigned(name: str, value: int, bits: int) -> int:
    """Return ``value`` as a plain integer, if it fits in an unsigned field."""
    try:
        value = index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if value < 0 or value >> bits:
        raise ValueError(f"{name} must fit in {bits} unsigned bits, and {value} does not")
    return value


def unpack_record(
    name: str, layout: struct.Struct, magic: bytes, version: int, data: Buffer
) -> list[Any]:
    """Return the fields of a record that starts with a magic string and a version."""
    view = flat_view(data)
    if len(view) < layout.size:
        raise ValueError(f"a serialized {name} has {layout.size} bytes, not {len(view)}")
    found_magic, found_version, *fields = layout.unpack_from(view)
    if found_magic != magic:
        raise ValueError(f"not a serialized {name}: it starts with {found_magic!r}")
    if found_version != version:
        raise ValueError(
            f"this {name} has format version {found_version}, and only {version} is known here; "
            f"upgrade anyrdma"
        )
    return fields
