"""Dask's ``rdma://`` addresses. Dask finds this by its entry point; nobody need import it."""

try:
    from ._backend import Backend
except ModuleNotFoundError as _error:
    if (_error.name or "").partition(".")[0] not in ("dask", "distributed", "psutil"):
        raise
    raise ModuleNotFoundError(
        f"anyrdma.dask needs {_error.name}. In anyrdma's clone, run: pip install '.[dask]'",
        name=_error.name,
    ) from _error

__all__ = ["Backend"]

Backend.__module__ = __name__
