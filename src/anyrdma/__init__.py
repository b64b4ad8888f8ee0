"""RDMA for Python with structured concurrency."""

from ._core.connections.connection import Connection, ConnectionStatistics, RdmaAttribute
from ._core.connections.pending import PendingWork
from ._core.connections.plans import Batch
from ._core.connections.requests import (
    CompareSwapWorkRequest,
    FetchAddWorkRequest,
    ReadWorkRequest,
    ReceiveWorkRequest,
    SendWorkRequest,
    WorkRequest,
    WriteWorkRequest,
)
from ._core.memory.domain import Domain
from ._core.memory.regions import GatherElement, MemoryRegion, ScatterElement
from ._core.setup.accepting import Acceptor, IncomingConnection
from ._core.setup.addressing import ProviderChoice, choose_provider
from ._core.setup.connecting import OutgoingConnection
from ._core.setup.out_of_band import PreparedConnection, exchange_endpoints
from ._fabric import Fabric, connect, listen, open_fabric
from ._model.addresses import Endpoint
from ._model.completions import Message, WorkCompletion, WorkStatus
from ._model.devices import (
    DeviceInfo,
    DeviceLimits,
    GidEntry,
    GidType,
    LinkLayer,
    PortInfo,
    PortState,
    Transport,
)
from ._model.errors import ConnectionRejectedError, RdmaError, UnsupportedError, WorkError
from ._model.options import Options
from ._model.provider import Access, Capability
from ._model.remote_region import RemoteMemoryRegion
from ._stream.listener import RdmaListener
from ._stream.stream import RdmaStream, StreamStatistics
from ._util import signals as _signals
from ._verbs.kind import devices

#: Whether the hot path was compiled when anyrdma was installed.
COMPILED: bool = not _signals.__file__.endswith(".py")

__all__ = [
    "COMPILED",
    "Acceptor",
    "Access",
    "Batch",
    "Capability",
    "CompareSwapWorkRequest",
    "Connection",
    "ConnectionRejectedError",
    "ConnectionStatistics",
    "DeviceInfo",
    "DeviceLimits",
    "Domain",
    "Endpoint",
    "Fabric",
    "FetchAddWorkRequest",
    "GatherElement",
    "GidEntry",
    "GidType",
    "IncomingConnection",
    "LinkLayer",
    "MemoryRegion",
    "Message",
    "Options",
    "OutgoingConnection",
    "PendingWork",
    "PortInfo",
    "PortState",
    "PreparedConnection",
    "ProviderChoice",
    "RdmaAttribute",
    "RdmaError",
    "RdmaListener",
    "RdmaStream",
    "ReadWorkRequest",
    "ReceiveWorkRequest",
    "RemoteMemoryRegion",
    "ScatterElement",
    "SendWorkRequest",
    "StreamStatistics",
    "Transport",
    "UnsupportedError",
    "WorkCompletion",
    "WorkError",
    "WorkRequest",
    "WorkStatus",
    "WriteWorkRequest",
    "choose_provider",
    "connect",
    "devices",
    "exchange_endpoints",
    "listen",
    "open_fabric",
]

# Tracebacks and pickles should name the public module, which stays put when files move.
for _name in set(__all__) - {"COMPILED"}:
    globals()[_name].__module__ = __name__
del _name


def _lend_sources_to_tracebacks() -> None:
    """Python asks a module's loader for its source, and a compiled module's loader has none."""
    import linecache
    from importlib.machinery import SourceFileLoader
    from pathlib import Path

    package = Path(__file__).parent
    for compiled in package.rglob("*.so"):
        source = compiled.with_name(f"{compiled.name.partition('.')[0]}.py")
        name = str(source.relative_to(package.parent))
        loader = SourceFileLoader(name, str(source))
        linecache.lazycache(name, {"__name__": name, "__loader__": loader})


if COMPILED:
    _lend_sources_to_tracebacks()

from . import testing as testing  # noqa: E402  (it is written on the names above)
