"""An HTTP client over RDMA streams: a transport for httpx2."""

try:
    from ._transport import Transport
except ModuleNotFoundError as _error:
    _name = (_error.name or "").partition(".")[0]
    if _name not in ("h2", "httpcore2", "httpx2"):
        raise
    raise ModuleNotFoundError(
        f"anyrdma.http needs {_name}. In anyrdma's clone, run: pip install '.[http]'", name=_name
    ) from _error

__all__ = ["Transport"]

Transport.__module__ = __name__
