"""Making destinations for an offer's arrays."""

from __future__ import annotations

import ast
import importlib
import math
import re
from contextlib import suppress
from typing import Any

from ..._util.copying import pytorch_dtype
from ..._util.layout import Spec, Structure, label
from ..._util.trees import fill
from .._protocol.offers import OfferBody
from .matching import parts_in
from .selecting import order_of

#: The names that are worth asking NumPy about.
_PLAIN_DTYPE = re.compile(r"[<>|]?(?!a\d)[A-Za-z]\w*(\[\w+\])?", re.ASCII)


def allocate(
    offer: OfferBody, select: Any, like: str, max_bytes: int
) -> tuple[list[Any], list[Spec]]:
    """Return an uninitialized array for each of the offer's, in its memory order; and their specs.

    :raises ValueError: if they would take more than ``max_bytes``
    """
    if like not in ("numpy", "torch"):
        raise ValueError(f'like must be "numpy" or "torch", not {like!r}')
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
        if like == "numpy":
            arrays.append(_new_array(spec, order))
        elif (tensor := _new_tensor(spec, order)) is not None:
            arrays.append(tensor)
        else:
            where = label(offer.structure, number, spec.name)
            raise ValueError(f"{where} has dtype {spec.dtype}, which PyTorch lacks")
    return arrays, specs


def _new_tensor(spec: Spec, order: Any) -> Any:
    torch = importlib.import_module("torch")
    if (dtype := pytorch_dtype(torch, spec)) is None:
        return None
    return torch.empty_permuted(spec.shape, list(order), dtype=dtype, device="cpu")


def _new_array(spec: Spec, order: Any) -> Any:
    try:
        import numpy
    except ModuleNotFoundError as error:
        error.add_note("Offer.read needs NumPy. Install it, or use read_into.")
        raise
    if (axes := sorted(order)) == list(order):
        return numpy.empty(spec.shape, _numpy_dtype(numpy, spec))
    dense = numpy.empty([spec.shape[axis] for axis in order], _numpy_dtype(numpy, spec))
    return dense.transpose([order.index(axis) for axis in axes])


def _numpy_dtype(numpy: Any, spec: Spec) -> Any:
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


def _fields_in(name: str) -> Any:
    """Return the list or the dict that NumPy printed as a structured dtype. No code is run."""
    fields = ast.literal_eval(name.replace("(numpy.record, ", "("))
    if not isinstance(fields, list | dict):
        raise ValueError("the dtype has no fields")
    return fields


def arrange(offer: OfferBody, arrays: list[Any]) -> Any:
    """Put ``arrays`` in the structure that the sender's had."""
    if offer.structure is Structure.TREE:
        return fill(offer.tree, iter(arrays))
    if offer.structure is Structure.MAPPING:
        return {spec.name: array for spec, array in zip(offer.specs, arrays, strict=True)}
    return arrays if offer.structure is Structure.SEQUENCE else next(iter(arrays), None)
