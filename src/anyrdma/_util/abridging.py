"""Naming the first few of many things in a message."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def abridge(items: Sequence[_T], show: Callable[[_T], str] = str, *, most: int = 3) -> str:
    """Return text such as ``a, b, c and 4 more``."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(show, items[:most])) + more
