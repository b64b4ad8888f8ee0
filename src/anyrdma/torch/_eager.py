"""Keeping ``torch.compile`` out of the back end, as it stays out of one that is written in C++.

PyTorch's only public way to do so imports its compiler, which takes over a second. Most jobs pay
that anyway, since DDP and the optimizers import it too.
"""

from __future__ import annotations

from inspect import isfunction
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def eager(cls: _Class) -> _Class:
    """Have a class's public methods, and all that they call, run without being traced."""
    for name, method in list(vars(cls).items()):
        if isfunction(method) and not name.startswith("_"):
            setattr(cls, name, torch.compiler.disable(method))
    return cls
