"""A gRPC channel, whatever a server sends: every call ends, with responses or an RpcError."""

from contextlib import suppress
from typing import Any

import anyio
import grpc
from anyio.abc import ByteStreamConnectable

import anyrdma.grpc

from ._grpc_peer import LIMIT, Peer, run
from ._script import Script

_START = [(b":status", b"200"), (b"content-type", b"application/grpc")]
_END = [(b"grpc-status", b"0")]

SEEDS = [
    bytes([0, 0, 0, 2, 1, call, 0, 0, 0, 0, 0, 0, call, 0, 1, 0, 0, 0, 1, call, 1, 1]) + bytes(20)
    for call in range(3)
]


class _Peers(ByteStreamConnectable):
    def __init__(self, script: Script) -> None:
        self.made: list[Peer] = []
        self._script = script

    async def connect(self) -> Peer:
        self.made.append(Peer(self._script, b"", [_START, _END, _START + _END, []]))
        return self.made[-1]


async def _read(call: Any) -> None:
    with suppress(grpc.RpcError):
        if isinstance(call, grpc.aio.UnaryUnaryCall):
            assert len(await call) <= LIMIT
        else:
            async for response in call:
                assert len(response) <= LIMIT
    assert isinstance(await call.code(), grpc.StatusCode)


async def _trickle() -> Any:
    for _ in range(3):
        yield b"x"
        await anyio.sleep(0.015)


def check(data: bytes) -> None:
    peers = _Peers(Script(data))

    async def main() -> None:
        async with (
            anyrdma.grpc.open_channel(peers, max_receive_message_length=LIMIT) as channel,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_read, channel.unary_unary("/f/one")(b"x"))
            tasks.start_soon(_read, channel.unary_stream("/f/many")(bytes(70_000), timeout=0.1))
            tasks.start_soon(_read, channel.stream_stream("/f/both")(_trickle()))

    run(main)
    assert all(peer.closed for peer in peers.made)
