"""Ranks, and operations on all of them at once, built on :mod:`anyrdma.transfer`."""

from ._group import Group
from ._opening import open_group
from ._wire import GroupError

__all__ = ["Group", "GroupError", "open_group"]

# Tracebacks and pickles should name the public module, which stays put when files move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
