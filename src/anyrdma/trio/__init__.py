"""trio's own streams and listeners, over RDMA."""

try:
    from ._opening import connect, listen, serve
    from ._streams import Listener, Stream
except ModuleNotFoundError as _error:
    if _error.name != "trio":
        raise
    raise ModuleNotFoundError(
        "anyrdma.trio needs trio. In anyrdma's clone, run: pip install '.[trio]'", name="trio"
    ) from _error

__all__ = ["Listener", "Stream", "connect", "listen", "serve"]

for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
