"""Making destinations for an offer's arrays."""

from __future__ import annotations

import math
from typing import Any

from ..._util.allocating import check_library, new_array
from ..._util.layout import Spec, Structure, label
from ..._util.trees import fill
from .._protocol.offers import OfferBody
from .matching import parts_in
from .selecting import order_of


def allocate(
    offer: OfferBody, select: Any, like: str, max_bytes: int
) -> tuple[list[Any], list[Spec]]:
    """Return an uninitialized array for each of the offer's, in its memory order; and their specs.

    :raises ValueError: if they would take more than ``max_bytes``
    """
    check_library(like)
    specs, orders = list(offer.specs), {}
    if select is not None or offer.views:
        for number, part in enumerate(parts_in(offer, select)):
            spec, shape = specs[number], part.shape
            orders[number] = order_of(spec, offer.views.get(number), part)
            specs[number] = spec._replace(shape=shape, nbytes=math.prod(shape) * spec.itemsize)
    if (nbytes := sum([spec.nbytes for spec in specs])) > max_bytes:
        raise ValueError(
            f"the offer has {nbytes} bytes, and max_bytes is {max_bytes}; raise that, "
            f"or use read_into"
        )
    arrays = []
    for number, spec in enumerate(specs):
        order = orders.get(number, range(len(spec.shape)))
        arrays.append(new_array(spec, order, like, label(offer.structure, number, spec.name)))
    return arrays, specs


def arrange(offer: OfferBody, arrays: list[Any]) -> Any:
    """Put ``arrays`` in the structure that the sender's had."""
    if offer.structure is Structure.TREE:
        return fill(offer.tree, iter(arrays))
    if offer.structure is Structure.MAPPING:
        return {spec.name: array for spec, array in zip(offer.specs, arrays, strict=True)}
    return arrays if offer.structure is Structure.SEQUENCE else next(iter(arrays), None)
