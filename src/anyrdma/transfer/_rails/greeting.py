"""The first message each way, which settles the rails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import anyio

from ... import Options, RdmaStream, UnsupportedError
from .._protocol import wire
from .._protocol.wire import ProtocolError
from .joining import Route
from .nics import Nic, pair_up

#: In seconds. A cancelled read waits this long for its READs, and then gives up their connection.
_CANCEL_TIMEOUT = 0.5


async def greet(
    stream: RdmaStream, nics: Sequence[Nic], options: Options, *, dials: bool
) -> list[Route]:
    """Swap greetings, and read nothing beyond the peer's."""
    ours = [nic.terms for nic in nics]
    own_end, other_end = (
        (wire.CONNECTED, wire.ACCEPTED) if dials else (wire.ACCEPTED, wire.CONNECTED)
    )
    await stream.send(wire.frame(wire.HELLO, own_end, wire.encode_hello(ours)))
    theirs = await _receive_hello(stream, other_end)
    routes = [
        Route(
            nics[own],
            own,
            peer,
            _rail_options(options, nics[own], theirs[peer]),
            out_of_band=not (ours[own].has_address and theirs[peer].has_address),
            dials=dials,
        )
        for own, peer in pair_up(ours, theirs)
    ]
    if not routes:
        raise UnsupportedError(
            f"this agent's rails are on {_networks(ours)}, and the peer's on {_networks(theirs)}; "
            f"give both agents rails on one kind of network"
        )
    return routes


async def _receive_hello(stream: RdmaStream, end: int) -> list[wire.NicTerms]:
    # Another kind of server may answer with less than a frame, and then wait.
    if (start := await _receive_exactly(stream, 1))[0] != wire.HELLO:
        raise ProtocolError(wire.NO_AGENT)
    start += await _receive_exactly(stream, wire.FRAME.size - 1)
    try:
        _, length, number = wire.unpack_frame(start)
    except ProtocolError:
        raise ProtocolError(wire.NO_AGENT) from None
    if number != end:
        raise ProtocolError(wire.NO_AGENT)
    return wire.decode_hello(await _receive_exactly(stream, length))


def _rail_options(options: Options, own: Nic, peer: wire.NicTerms) -> Options:
    reads = min(own.reads, peer.reads)
    return replace(
        options,
        close_timeout=min(options.close_timeout, _CANCEL_TIMEOUT),
        connect_timeout=min(options.connect_timeout, options.handshake_timeout),
        max_reads=min(options.max_reads or reads, reads),
        send_depth=max(options.send_depth, own.depth),
        max_elements=1,
        receive_depth=1,
        receive_buffers=0,
    )


def _networks(nics: Sequence[wire.NicTerms]) -> str:
    names = {1: "iWARP or soft", 2: "RoCE", 3: "InfiniBand"}
    return " and ".join(sorted({names.get(nic.network, "another kind") for nic in nics}))


async def _receive_exactly(stream: RdmaStream, size: int) -> bytes:
    data = b""
    try:
        while len(data) < size:
            data += await stream.receive(size - len(data))
    except anyio.EndOfStream:
        raise ProtocolError("it disconnected without greeting as a transfer agent") from None
    return data
