"""What anyrdma's own packages may use of transfers, beyond the public API.

This is not for programs, and may change in any release.
"""

from ._arrays.describing import describe
from ._arrays.layout import Arrays, Buffer, Structure, extents_of
from ._rails.nics import Host, RailNames

__all__ = ["Arrays", "Buffer", "Host", "RailNames", "Structure", "describe", "extents_of"]
