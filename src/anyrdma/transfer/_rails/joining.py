"""Making a rail's connection. The two ends swap one greeting each over the header stream.

Each end proves the secret again, since a rail opens the agent's memory to whoever is at its other
end. Through RDMA CM the proofs are the private data. Out of band nobody listens: a queue pair talks
only to the endpoint that it is given, so the proofs come with the endpoints.
"""

from __future__ import annotations

import errno
import ipaddress
import secrets
import struct
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import anyio
from anyio.abc import SocketAttribute

from ... import Connection, Domain, Endpoint, Fabric, Options, ReadWorkRequest, RemoteMemoryRegion
from .._protocol.proofs import Proofs, Purpose
from .._protocol.wire import PROOF_SIZE
from .nics import Nic

#: A challenge, a port and an IP address.
_INVITATION = struct.Struct(">16sH16s")


class Route(NamedTuple):
    """One rail, as this end sees it."""

    nic: Nic
    #: The numbers of the two NICs, as the agents listed them.
    own_number: int
    peer_number: int
    options: Options
    out_of_band: bool
    #: Connections go the way that the stream went, which a firewall has been seen to allow.
    dials: bool
    proofs: Proofs
    #: Whether it is used only while no other rail works.
    is_spare: bool = False


async def join(
    fabric: Fabric,
    domain: Domain,
    route: Route,
    swap: Callable[[bytes], Awaitable[bytes]],
    greeting: bytes | None = None,
) -> Connection:
    """Return the connection, for the caller to close.

    :param swap: sends this end's greeting, and returns the peer's
    :param greeting: the peer's, at the end that answers
    """
    if route.out_of_band:
        return await _shake_hands(fabric, domain, route, swap, greeting)
    if route.dials:
        return await _dial(fabric, domain, route, await swap(b""))
    return await _listen(fabric, domain, route, swap)


async def _shake_hands(
    fabric: Fabric,
    domain: Domain,
    route: Route,
    swap: Callable[[bytes], Awaitable[bytes]],
    greeting: bytes | None,
) -> Connection:
    nic, proofs = route.nic, route.proofs
    if greeting is not None:
        asker = _proven_endpoint(proofs, Purpose.JOIN, b"", greeting)
    prepared = await fabric.prepare_handshake(
        address=nic.address, device_port=nic.port, options=route.options, domain=domain
    )
    try:
        own = prepared.endpoint.to_bytes()
        if greeting is None:
            request = proofs.make(Purpose.JOIN, own) + own
            answerer = _proven_endpoint(proofs, Purpose.JOINING, request, await swap(request))
            connection = await prepared.handshake(answerer)
            # A device can be told to retry for ever, which would keep the other rails waiting.
            with anyio.move_on_after(route.options.connect_timeout) as probing:
                await _probe(connection)
            if probing.cancelled_caught:
                raise TimeoutError(errno.ETIMEDOUT, "the peer's device did not answer")
        else:
            # The end that answers must be ready before its answer lets the other start.
            await prepared.handshake(asker)
            await swap(proofs.make(Purpose.JOINING, greeting + own) + own)
    except BaseException:
        await anyio.aclose_forcefully(prepared)
        raise
    return prepared.connection


def _proven_endpoint(proofs: Proofs, purpose: Purpose, request: bytes, greeting: bytes) -> Endpoint:
    endpoint = greeting[PROOF_SIZE:]
    _check(proofs, purpose, request + endpoint, greeting)
    return Endpoint.from_bytes(endpoint)


def _check(proofs: Proofs, purpose: Purpose, subject: bytes, data: bytes) -> None:
    if not proofs.is_proven(purpose, subject, data):
        raise PermissionError(errno.EACCES, "the rail's other end did not prove the secret")


async def _dial(fabric: Fabric, domain: Domain, route: Route, invitation: bytes) -> Connection:
    if len(invitation) != _INVITATION.size:
        raise ValueError("the peer's invitation is malformed")
    _, port, packed = _INVITATION.unpack(invitation)
    address = ipaddress.IPv6Address(packed)
    host, source = str(address.ipv4_mapped or address), route.nic.address
    if source and "%" in source:
        host += source[source.index("%") :]
    outgoing = await fabric.prepare_connect(host, port, route.options, domain, local_host=source)
    try:
        connection = await outgoing.connect(route.proofs.make(Purpose.CONNECT, invitation))
        _check(route.proofs, Purpose.ACCEPT, invitation, connection.peer_private_data)
        await _probe(connection)
    except BaseException:
        await anyio.aclose_forcefully(outgoing)
        raise
    return outgoing.connection


async def _listen(
    fabric: Fabric, domain: Domain, route: Route, swap: Callable[[bytes], Awaitable[bytes]]
) -> Connection:
    assert route.nic.address is not None
    address = ipaddress.ip_address(route.nic.address)
    packed = (
        ipaddress.IPv6Address(f"::ffff:{address}") if address.version == 4 else address
    ).packed
    proofs, connection = route.proofs, None
    try:
        async with await fabric.create_acceptor(address, 0, route.options, domain) as acceptor:
            port = acceptor.extra(SocketAttribute.local_port)
            invitation = _INVITATION.pack(secrets.token_bytes(16), port, packed)
            await swap(invitation)
            with anyio.move_on_after(route.options.connect_timeout):
                while connection is None:
                    incoming = await acceptor.next_incoming()
                    if proofs.is_proven(Purpose.CONNECT, invitation, incoming.private_data):
                        connection = await incoming.accept(proofs.make(Purpose.ACCEPT, invitation))
                    else:
                        await incoming.reject()
    except BaseException:
        if connection is not None:
            await anyio.aclose_forcefully(connection)
        raise
    if connection is None:
        raise TimeoutError(errno.ETIMEDOUT, f"the peer did not connect to {address}")
    return connection


async def _probe(connection: Connection) -> None:
    """READ nothing. That shows that the rail works, and on iWARP lets the other end send."""
    await connection.execute(ReadWorkRequest((), RemoteMemoryRegion(0, 0, 1)))
