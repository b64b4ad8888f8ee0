"""Pairing an offer's arrays with their destinations, or making destinations for them."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..._util.layout import Arrays, Spec, Structure, label

_STRUCTURES = {
    Structure.NONE: "no arrays",
    Structure.SINGLE: "one array",
    Structure.SEQUENCE: "a sequence of arrays",
    Structure.MAPPING: "a mapping of arrays",
}
#: The names that are worth asking NumPy about.
_PLAIN_DTYPE = re.compile(r"[<>|]?(?!a\d)[A-Za-z]\w*(\[\w+\])?", re.ASCII)
_NAMES_SHOWN = 3


def match(
    structure: Structure, specs: Sequence[Spec], destination: Arrays, partial: bool
) -> Sequence[int]:
    """Return the position in the offer of each array of ``destination``.

    :raises ValueError: if they differ in any way
    """
    if destination.structure is not structure:
        raise ValueError(
            f"the offer has {_STRUCTURES[structure]}, and the destination is "
            f"{_STRUCTURES[destination.structure]}"
        )
    positions: Sequence[int]
    if structure is Structure.MAPPING:
        positions = _by_name(specs, destination.specs, partial)
    elif len(specs) != len(destination.specs):
        raise ValueError(
            f"the offer has {len(specs)} arrays, and the destination {len(destination.specs)}"
        )
    else:
        positions = range(len(specs))
    for position, own, buffer in zip(
        positions, destination.specs, destination.buffers, strict=True
    ):
        if own != specs[position]:
            problem = _difference(specs[position], own, destination.paging is not None)
        elif own.nbytes and not buffer.writable:
            problem = "is read-only in the destination"
        else:
            continue
        raise ValueError(f"{label(structure, position, own.name)} {problem}")
    if (paging := destination.paging) and len(set(paging.offsets)) != len(paging.offsets):
        raise ValueError("the destination has a page twice, so one would overwrite the other")
    return positions


def _by_name(offered: Sequence[Spec], wanted: Sequence[Spec], partial: bool) -> list[int]:
    positions = {spec.name: position for position, spec in enumerate(offered)}
    if unknown := [spec.name for spec in wanted if spec.name not in positions]:
        raise ValueError(f"the offer lacks {_some(unknown)}")
    found = [positions.pop(spec.name) for spec in wanted]
    if positions and not partial:
        raise ValueError(
            f"the destination lacks {_some(list(positions))}; to read only some of the arrays, "
            f"pass partial=True"
        )
    return found


def _some(names: list[str | None]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def _difference(offered: Spec, own: Spec, is_paged: bool) -> str:
    def contrast(what: str, theirs: object, ours: object) -> str:
        return f"has {what} {theirs} in the offer, and {ours} in the destination"

    if (offered.dtype, offered.itemsize) != (own.dtype, own.itemsize):
        return contrast("dtype", offered.dtype, own.dtype)
    if offered.shape == own.shape:
        return contrast("memory order", offered.order, own.order)
    if not is_paged or len(offered.shape) != 2:
        return contrast("shape", offered.shape, own.shape)
    if offered.shape[0] != own.shape[0]:
        return contrast("a page count of", offered.shape[0], own.shape[0])
    return contrast("page_bytes", offered.shape[1] * own.itemsize, own.shape[1] * own.itemsize)


def allocate(structure: Structure, specs: Sequence[Spec]) -> list[Any]:
    """Return an uninitialized NumPy array for each spec."""
    if structure is Structure.NONE:
        return []
    try:
        import numpy
    except ModuleNotFoundError as error:
        error.add_note("Offer.read needs NumPy. Install it, or use read_into.")
        raise

    def dtype_of(spec: Spec) -> Any:
        is_plain = _PLAIN_DTYPE.fullmatch(spec.dtype)
        # A peer chose the text, and the parsers refuse bad text in many ways.
        with suppress(Exception):
            dtype = numpy.dtype(spec.dtype if is_plain else _fields_in(spec.dtype))
            # NumPy would widen strings of no length, and so allocate more than the offer has.
            has_size = spec.itemsize or dtype.names is not None
            if has_size and dtype.itemsize == spec.itemsize and not dtype.hasobject:
                return dtype
        # A number that NumPy lacks comes as its bits, and anything else as opaque bytes.
        return f"{'u' if is_plain and spec.itemsize in (1, 2, 4, 8) else 'V'}{spec.itemsize}"

    return [
        numpy.empty(spec.shape, dtype_of(spec), "F" if spec.order == "F" else "C") for spec in specs
    ]


def _fields_in(name: str) -> Any:
    """Return the list or the dict that NumPy printed as a structured dtype. No code is run."""
    fields = ast.literal_eval(name.replace("(numpy.record, ", "("))
    if not isinstance(fields, list | dict):
        raise ValueError("the dtype has no fields")
    return fields


def arrange(structure: Structure, specs: Sequence[Spec], arrays: list[Any]) -> Any:
    """Put ``arrays`` in the structure that the sender's had."""
    if structure is Structure.MAPPING:
        return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
    return arrays if structure is Structure.SEQUENCE else next(iter(arrays), None)
