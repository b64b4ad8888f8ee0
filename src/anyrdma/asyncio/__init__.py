"""asyncio's streams, transports and servers, over RDMA."""

from ._client import create_connection
from ._fabric import StartedFabric, start_fabric
from ._loop import EventLoop, new_event_loop
from ._server import Server, create_server
from ._streams import open_connection, start_server

__all__ = [
    "EventLoop",
    "Server",
    "StartedFabric",
    "create_connection",
    "create_server",
    "new_event_loop",
    "open_connection",
    "start_fabric",
    "start_server",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
