"""Making a NumPy array or a PyTorch tensor for what a peer has described."""

from __future__ import annotations

import ast
import importlib
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .copying import pytorch_dtype
from .layout import Spec

#: The names that are worth asking NumPy about.
_PLAIN_DTYPE = re.compile(r"[<>|]?(?!a\d)[A-Za-z]\w*(\[\w+\])?", re.ASCII)


def check_library(like: str) -> None:
    if like not in ("numpy", "torch"):
        raise ValueError(f'like must be "numpy" or "torch", not {like!r}')


def new_array(spec: Spec, order: Sequence[int], like: str, name: str) -> Any:
    """Return an uninitialized array, whose dimensions lie in memory in that order."""
    if like == "numpy":
        return _new_numpy_array(spec, order)
    torch = importlib.import_module("torch")
    if (dtype := pytorch_dtype(torch, spec)) is None:
        raise ValueError(f"{name} has dtype {spec.dtype}, which PyTorch lacks")
    return torch.empty_permuted(spec.shape, list(order), dtype=dtype, device="cpu")


def _new_numpy_array(spec: Spec, order: Sequence[int]) -> Any:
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
