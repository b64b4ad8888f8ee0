"""Connected pairs, for testing code that uses anyrdma. By default they need no RDMA device."""

from __future__ import annotations

from collections.abc import AsyncIterator

from anyio.abc import SocketAttribute

from . import Connection, Options, RdmaStream, open_fabric
from ._util.scopes import open_task_group, scope

__all__ = ["connection_pair", "stream_pair"]


@scope("anyrdma.testing")
async def stream_pair(
    provider: str | None = "soft",
    *,
    host: str = "127.0.0.1",
    options: Options | None = None,
    spin: float | None = None,
) -> AsyncIterator[tuple[RdmaStream, RdmaStream]]:
    """Yield the connecting and the accepting end of a stream, in one fabric.

    :param host: a local address. For ``"verbs"``, one on an RDMA device.
    """
    async with open_fabric(provider, spin) as fabric:
        async with await fabric.listen(host, 0, options) as listener:
            port = listener.extra(SocketAttribute.local_port)
            pair = await fabric.connect(host, port, options), await listener.accept()
        yield pair


@scope("anyrdma.testing")
async def connection_pair(
    provider: str | None = "soft",
    *,
    host: str = "127.0.0.1",
    options: Options | None = None,
    spin: float | None = None,
) -> AsyncIterator[tuple[Connection, Connection]]:
    """Yield the connecting and the accepting end of a connection. See :func:`stream_pair`."""
    async with open_fabric(provider, spin) as fabric:
        async with await fabric.create_acceptor(host, 0, options) as acceptor:
            port = acceptor.extra(SocketAttribute.local_port)
            outgoing = await fabric.prepare_connect(host, port, options)
            async with open_task_group() as tasks:
                tasks.start_soon(outgoing.connect)
                accepted = await (await acceptor.next_incoming()).accept()
        yield outgoing.connection, accepted
