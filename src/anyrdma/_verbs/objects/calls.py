"""Calling a driver's functions by their addresses, as the inline functions of verbs.h do.

Compiled code takes these two from ``calls.pxd`` instead, where a call costs a tenth of cffi's.
"""

from functools import lru_cache
from typing import Any

from .library import declarations


@lru_cache(maxsize=64)
def _function_at(address: int) -> Any:
    return declarations().cast("int (*)(uintptr_t, uintptr_t, uintptr_t)", address)


def call(address: int, first: int, second: int, third: int) -> int:
    """Call a function of up to three pointers or integers, which 64-bit Linux passes alike."""
    return _function_at(address)(first, second, third)  # type: ignore[no-any-return]


def last_errno() -> int:
    return declarations().errno  # type: ignore[no-any-return]
