"""Keeping Ctrl-C out of code that works for several connections, or is half way through a post.

trio raises ``KeyboardInterrupt`` wherever a task happens to be, unless the function is protected,
and then at the main task's next checkpoint instead. asyncio cancels the main task, and needs none
of this. The functions are only listed here, since trio may not be installed.

trio tells by Python's frames, and compiled code has none. So it is the plain Python function that
calls into compiled code that has to be protected.
"""

from collections.abc import Callable
from typing import TypeVar

_F = TypeVar("_F", bound=Callable[..., object])

PROTECTED: list[Callable[..., object]] = []


def defers_ctrl_c(function: _F) -> _F:
    """Protect ``function``, and all that it calls, at no cost to a call."""
    PROTECTED.append(function)
    return function
