"""Pairing an offer's arrays with their destinations, and finding every mismatch beforehand."""

from __future__ import annotations

from collections.abc import Collection, Hashable, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

from ..._util.abridging import abridge
from ..._util.copying import Cast
from ..._util.layout import Arrays, Spec, Structure, label
from ..._util.ties import repeats_in
from ..._util.trees import Path, name_of, parts_of
from ..._util.views import Layout, View, overlaps_itself
from .._protocol.offers import OfferBody
from .selecting import Part, Route, part_of, route_of, selections

_STRUCTURES = {
    Structure.NONE: "no arrays",
    Structure.SINGLE: "one array",
    Structure.SEQUENCE: "a sequence of arrays",
    Structure.MAPPING: "a mapping of arrays",
    Structure.TREE: "a nested structure",
}


class Match(NamedTuple):
    #: The number in the offer of each array of the destination.
    numbers: Sequence[int]
    #: By number, for the arrays that do not simply move whole, from end to end.
    routes: dict[int, Route]
    casts: dict[int, Cast]
    #: The numbers of those that need not move, since others fill their memory.
    repeats: Collection[int]
    #: What puts the sender's plain values in the destination: containers, keys and values.
    assignments: list[tuple[Any, Any, Any]]


def match(
    offer: OfferBody, destination: Arrays, partial: bool, select: Any = None, cast: bool = False
) -> Match:
    """Pair the arrays.

    :raises ValueError: if they differ in any way but their layout
    """
    numbers, assignments = _pair(offer, destination, partial)
    chosen = None if select is None else selections(select, _paths(destination))
    routes: dict[int, Route] = {}
    casts: dict[int, Cast] = {}
    specs, views, own_views = offer.specs, offer.views, destination.views
    is_plain = not (chosen or views or own_views)
    known: dict[Hashable, Route] = {}
    for position, own in enumerate(destination.specs):
        number = numbers[position]
        spec, buffer = specs[number], destination.buffers[position]
        try:
            if own.nbytes and not buffer.writable:
                raise ValueError("is read-only in the destination")
            if is_plain and own == spec:
                continue
            if own.dtype != spec.dtype or own.itemsize != spec.itemsize:
                casts[number] = _cast(spec, own, destination, position, allowed=cast)
            view, own_view = views.get(number), own_views.get(position)
            selection = chosen[position] if chosen else None
            # The layers of a model or a cache are mostly alike, and share a route.
            key = (
                (spec.shape, spec.itemsize, view and (view[:2], id(view.pages))),
                (own.shape, own.itemsize, own_view and (own_view[:2], id(own_view.pages))),
                id(selection),
                buffer.view is None,
            )
            if (route := known.get(key)) is None:
                part = part_of(spec.shape, selection)
                _check_shape(spec, part, own, own_view)
                if own.nbytes and own_view is not None and not destination.has_been_matched:
                    _check_apart(own, own_view)
                route = known[key] = _route(spec, view, part, own, own_view, buffer.view)
            routes[number] = route
        except (TypeError, ValueError) as error:
            where = label(destination.structure, position, own.name)
            raise type(error)(f"{where} {error}") from None

    def rearrangement(number: int) -> Hashable:
        if (route := routes.get(number)) is None:
            return None
        if route.source is None and route.target is None and number not in casts:
            return None
        dtypes = None
        if number in casts:
            dtypes = specs[number].dtype, destination.specs[numbers.index(number)].dtype
        return _frozen(route.source), _frozen(route.target), route.nbytes, dtypes

    repeats = repeats_in(destination, numbers, offer.ties, rearrangement)
    destination.has_been_matched = True
    return Match(numbers, routes, casts, repeats, assignments)


def parts_in(offer: OfferBody, select: Any) -> list[Part]:
    """Return what ``select`` names of each of the offer's arrays."""
    parts: list[Part] = []
    known: dict[Hashable, Part] = {}
    for spec, selection in zip(offer.specs, selections(select, _paths(offer)), strict=True):
        if (key := (spec.shape, id(selection))) not in known:
            try:
                known[key] = part_of(spec.shape, selection)
            except (TypeError, ValueError) as error:
                where = label(offer.structure, len(parts), spec.name)
                raise type(error)(f"{where} {error}") from None
        parts.append(known[key])
    return parts


def _frozen(layout: Layout | None) -> Hashable:
    return layout and layout._replace(pages=tuple(layout.pages))


def _contrast(what: str, theirs: object, ours: object, remedy: str = "") -> ValueError:
    return ValueError(f"has {what} {theirs} in the offer, and {ours} in the destination{remedy}")


def _cast(spec: Spec, own: Spec, destination: Arrays, position: int, *, allowed: bool) -> Cast:
    if not allowed:
        raise _contrast("dtype", spec.dtype, own.dtype, "; to convert it, pass cast=True")
    if destination.buffers[position].view is None:
        raise _contrast("dtype", spec.dtype, own.dtype, ", which is a GPU's; cast it at the sender")
    return Cast(spec, own, by_pytorch=any(tensor.is_pytorch for tensor in destination.tensors))


def _check_shape(spec: Spec, part: Part, own: Spec, own_view: View | None) -> None:
    is_paged = own_view is not None and own_view.pages is not None
    if (shape := part.shape) != own.shape:
        if is_paged and shape and shape[0] != own.shape[0]:
            raise _contrast("a page count of", shape[0], own.shape[0])
        if is_paged and len(shape) == len(own.shape) == 2:
            raise _contrast("page_bytes", shape[1] * spec.itemsize, own.shape[1] * own.itemsize)
        if is_paged and shape:
            raise _contrast("pages of shape", shape[1:], own.shape[1:])
        raise _contrast("shape" if shape == spec.shape else "a selection of", shape, own.shape)


def _check_apart(own: Spec, own_view: View) -> None:
    if overlaps_itself(own.shape, own.itemsize, own_view):
        pages = own_view.pages or ()
        twice = "a page twice" if len(set(pages)) < len(pages) else "elements in the same place"
        raise ValueError(f"has {twice} in the destination, so one would overwrite the other")


def _route(
    spec: Spec, view: View | None, part: Part, own: Spec, own_view: View | None, host: object
) -> Route:
    if not own.nbytes:
        return Route(None, None, None, 0)
    return route_of(spec, view, part, own, own_view, on_host=host is not None)


def _paths(arrays: OfferBody | Arrays) -> list[Path]:
    return _parts(arrays)[0]


def _parts(arrays: OfferBody | Arrays) -> tuple[list[Path], dict[Path, Any]]:
    if arrays.structure is Structure.TREE:
        return parts_of(arrays.tree)
    if arrays.structure is Structure.MAPPING:
        return [(spec.name,) for spec in arrays.specs], {}
    is_single = arrays.structure is Structure.SINGLE
    return [() if is_single else (number,) for number in range(len(arrays.specs))], {}


def _pair(
    offer: OfferBody, destination: Arrays, partial: bool
) -> tuple[Sequence[int], list[tuple[Any, Any, Any]]]:
    structures = {offer.structure, destination.structure}
    if len(structures) > 1 and (Structure.TREE not in structures or min(structures) <= 1):
        raise ValueError(
            f"the offer has {_STRUCTURES[offer.structure]}, and the destination is "
            f"{_STRUCTURES[destination.structure]}"
        )
    if max(structures) <= Structure.SEQUENCE:
        if len(offer.specs) != len(destination.specs):
            counts = len(offer.specs), len(destination.specs)
            raise ValueError("the offer has {} arrays, and the destination {}".format(*counts))
        return range(len(offer.specs)), []
    (paths, values), (own_paths, own_values) = _parts(offer), _parts(destination)
    numbers = {path: number for number, path in enumerate(paths)}
    unknown = [path for path in own_paths if path not in numbers]
    found = [numbers.pop(path, 0) for path in own_paths]
    lacking = [*numbers, *(path for path in values if path not in own_values)]
    if odd := [path for path in unknown if path in values]:
        raise ValueError(f"{_some(odd[:1])} is a plain value in the offer, and an array here")
    if odd := [path for path in own_values if path in numbers]:
        raise ValueError(f"{_some(odd[:1])} is an array in the offer, and a plain value here")
    if lacking and not (partial or unknown):
        raise ValueError(
            f"the destination lacks {_some(lacking)}; to read only some of the arrays, pass "
            f"partial=True, and to make new ones, use read"
        )
    if unknown := unknown or [path for path in own_values if path not in values]:
        raise ValueError(f"the offer lacks {_some(unknown)}")
    changed = [path for path, own in own_values.items() if repr(own) != repr(values[path])]
    return found, [_assignment(destination.root, path, values[path]) for path in changed]


def _assignment(container: Any, path: Path, value: Any) -> tuple[Any, Any, Any]:
    for key in path[:-1]:
        container = container[key]
    if not isinstance(container, MutableMapping | MutableSequence):
        raise ValueError(
            f"{name_of(path)!r} is {value!r:.80} in the offer, and the destination has another "
            f"value in a {type(container).__name__}, which cannot be changed; use a list or a dict"
        )
    return container, path[-1], value


def _some(paths: list[Path]) -> str:
    return abridge(paths, lambda path: repr(path[0] if len(path) == 1 else name_of(path)))
