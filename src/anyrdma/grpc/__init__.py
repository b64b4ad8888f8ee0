"""gRPC over any anyio stream, for the stubs and servicers that are written for ``grpc.aio``."""

try:
    from ._channel import Channel, open_channel
    from ._server import Server
except ModuleNotFoundError as _error:
    _name = (_error.name or "").partition(".")[0]
    if _name not in ("grpc", "h2", "hpack"):
        raise
    raise ModuleNotFoundError(
        f"anyrdma.grpc needs {_name}. In anyrdma's clone, run: pip install '.[grpc]'", name=_name
    ) from _error

__all__ = ["Channel", "Server", "open_channel"]

Channel.__module__ = Server.__module__ = open_channel.__module__ = __name__
