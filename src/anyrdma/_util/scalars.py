"""NumPy's scalars as Python's numbers, for arguments that the adapters pass on unchecked."""

from numbers import Integral, Real
from operator import index
from typing import Any


def plain(value: Any) -> Any:
    """Return a number as an ``int`` or a ``float``, and anything else as it is.

    A narrow integer would wrap, and a narrow float would round the clock that it is added to.
    """
    if isinstance(value, Integral):
        return index(value)
    return float(value) if isinstance(value, Real) else value
