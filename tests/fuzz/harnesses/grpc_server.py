"""A gRPC server, whatever a client sends: serve() returns, and no message is over the limit."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from anyio.abc import Listener

import anyrdma.grpc

from ._grpc_peer import LIMIT, Peer, run
from ._script import Script

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_BLOCKS = [
    [
        (b":method", b"POST"),
        (b":scheme", b"http"),
        (b":path", path),
        (b"content-type", b"application/grpc"),
    ]
    for path in (b"/f/one", b"/f/many", b"/f/none")
] + [[]]

SEEDS = [
    bytes([0, 2, 1, 0, 0, method, 0, 0, 0, 0, 0, end, 1, 0, 0, 0]) + bytes(20)
    for method in (0, 1)
    for end in (0, 1)
]


class _OnePeer(Listener[Peer]):
    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    async def serve(self, handler: Any, task_group: Any = None) -> None:
        await handler(self._peer)

    async def aclose(self) -> None:
        pass


def check(data: bytes) -> None:
    sizes = [0]

    async def one(request: bytes, context: Any) -> bytes:
        sizes.append(len(request))
        return request

    async def many(requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        async for request in requests:
            sizes.append(len(request))
            yield request * 100

    server = anyrdma.grpc.Server(max_receive_message_length=LIMIT, max_concurrent_streams=3)
    methods = {
        "one": grpc.unary_unary_rpc_method_handler(one),
        "many": grpc.stream_stream_rpc_method_handler(many),
    }
    server.add_registered_method_handlers("f", methods)
    peer = Peer(Script(data), _PREFACE, _BLOCKS)
    run(lambda: server.serve(_OnePeer(peer)))
    assert peer.closed
    assert max(sizes) <= LIMIT
