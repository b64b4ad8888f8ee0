"""A peer on a plain stream, written from docs/wire-transfer.md and sharing no code with agents."""

import hmac
import ipaddress
import os
import struct
from contextlib import asynccontextmanager

import anyio
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

import anyrdma
from anyrdma import transfer

HOST = "127.0.0.1"
HELLO, OFFER, RETURN, WITHDRAW, WANT, GRANT, RELEASE, DONE, DECLINE, CONFIRM, JOIN, JOINING = range(
    1, 13
)
PROOF, SELECT, REFUSE, PROGRESS, PULL, FILLED, FREED, TAKEN, WINDOW = range(13, 22)
CALL, REPLY, FETCH, FETCH_NOW = range(1, 5)
FOR_STREAM, FOR_CONNECT, FOR_ACCEPT, FOR_JOIN, FOR_JOINING = range(5)


def start_of(kind, number, length):
    return struct.pack(">B3xIQ", kind, length, number)


def message(kind, number, body=b""):
    return start_of(kind, number, len(body)) + body


def hello(end=0, version=2, rest=b""):
    return message(HELLO, end, b"ARTR" + bytes([version, 0]) + os.urandom(32) + rest)


def keyed(key, data):
    return hmac.digest(key, data, "sha256")


def spec(*shape, dtype=b"uint8", itemsize=1, name=b""):
    start = struct.pack(">HHIBB", len(name), len(dtype), itemsize, 0, len(shape))
    return start + name + dtype + struct.pack(f">{len(shape)}Q", *shape)


def view(*strides, offset=0, pages=None, arrays=(0,)):
    start = struct.pack(">IIQ", len(arrays), 0 if pages is None else len(pages) + 1, offset)
    layout = f">{len(arrays)}IB{len(strides)}q{len(pages or ())}Q"
    return start + struct.pack(layout, *arrays, len(strides), *strides, *(pages or ()))


def offer(
    number,
    *specs,
    header=b"",
    structure=None,
    tree=b"",
    views=(),
    role=0,
    call=0,
    data=None,
    can_be_pulled=False,
):
    if structure is None:
        structure = 4 if tree else min(len(specs), 2)
    counts = len(header), len(tree), len(specs), len(views), 0
    flags = (data is not None) + 2 * can_be_pulled
    start = struct.pack(">BBBBQIIIII", structure, 0, role, flags, call, *counts)
    return message(OFFER, number, b"".join([start, header, tree, *specs, *views, data or b""]))


def cut(*axes, positions=(), arrays=(0,)):
    """Each axis is a dimension's number, a first index, a step and a count."""
    start = struct.pack(f">IIB{len(arrays)}I", len(arrays), len(positions), len(axes), *arrays)
    listed = b"".join(struct.pack(">BQqQ", *axis) for axis in axes)
    return start + listed + struct.pack(f">{len(positions)}Q", *positions)


def select(number, *cuts):
    return message(SELECT, number, b"".join(cuts))


def done(number, moved=0):
    return message(DONE, number, struct.pack(">Q", moved))


def want(number, ticket, *spans, rail=0):
    listed = b"".join(struct.pack(">IQI", *span) for span in spans)
    return message(WANT, number, struct.pack(">QB", ticket, rail) + listed)


def grant(ticket, size, *places):
    listed = b"".join(struct.pack(">IQB", *place) for place in places)
    return message(GRANT, ticket, struct.pack(">I", size) + listed)


def pull(number, *arrays):
    return message(PULL, number, struct.pack(f">{len(arrays)}I", *arrays))


def filled(number, offset, length):
    return message(FILLED, number, struct.pack(">II", offset, length))


def taken(number, moved=0):
    return message(TAKEN, number, struct.pack(">Q", moved))


def release(number, ticket):
    return message(RELEASE, number, struct.pack(">Q", ticket))


def open_agent(secret=None, **options):
    options = anyrdma.Options(**options)
    return transfer.open_agent(HOST, secret=secret, provider="soft", spin=0, options=options)


class Scripted:
    def __init__(self, fabric, stream):
        self.fabric = fabric
        self.stream = stream
        self.send = stream.send
        self._buffered = BufferedByteReceiveStream(stream)

    async def next(self):
        kind, length, number = struct.unpack(">B3xIQ", await self._buffered.receive_exactly(16))
        return kind, number, await self._buffered.receive_exactly(length) if length else b""

    async def expect(self, kind):
        """Return the number and the body of the next message, which must be of this kind."""
        found, number, body = await self.next()
        assert found == kind
        return number, body

    async def swap_hellos(self, end=0, secret=None, **fields):
        own = hello(end, **fields)
        await self.send(own)
        first, second = own[16:], (await self.expect(HELLO))[1]
        if end:
            first, second = second, first
        key = keyed(b"anyrdma secret", secret or os.environb[b"ANYRDMA_SECRET"])
        hellos = struct.pack(">H", len(first)) + first + second
        self._keys = [keyed(key, bytes([each]) + hellos) for each in (end, 1 - end)]
        self._end = end
        return own

    def own_proof(self, purpose, subject):
        return keyed(self._keys[0], bytes([purpose]) + subject)

    def agents_proof(self, purpose, subject):
        return keyed(self._keys[1], bytes([purpose]) + subject)

    def proof_message(self, nics=((1, 1, 16),), rest=b""):
        listed = bytes([len(nics)]) + b"".join(struct.pack(">BBH", *nic) for nic in nics) + rest
        return message(PROOF, self._end, self.own_proof(FOR_STREAM, listed) + listed)

    async def greet(self, end=0, version=2, nics=((1, 1, 16),), rest=b"", memory=b""):
        await self.swap_hellos(end, version=version, rest=rest)
        await self.send(self.proof_message(nics, memory + rest))
        _, body = await self.expect(PROOF)
        assert body[:32] == self.agents_proof(FOR_STREAM, body[32:])

    async def join(self, invitation):
        """Answer a JOIN for rail 0, and return the connection."""
        await self.send(message(JOINING, 0, b"\0"))
        connection = await self.connect_to(invitation)
        await self.send(message(JOINING, 0, b"\2"))
        return connection

    async def connect_to(self, invitation):
        _, port, address = struct.unpack(">16sH16s", invitation)
        assert str(ipaddress.IPv6Address(address).ipv4_mapped) == HOST
        outgoing = await self.fabric.prepare_connect(HOST, port)
        connection = await outgoing.connect(self.own_proof(FOR_CONNECT, invitation))
        assert connection.peer_private_data == self.agents_proof(FOR_ACCEPT, invitation)
        await connection.execute(anyrdma.ReadWorkRequest((), anyrdma.RemoteMemoryRegion(0, 0, 1)))
        return connection

    async def wait_until_dropped(self):
        try:
            async for _ in self.stream:
                pass
        except anyio.BrokenResourceError:
            return
        raise AssertionError("the agent closed the stream gracefully")


@asynccontextmanager
async def scripted(agent):
    """Connect to ``agent``, and say nothing yet."""
    async with anyrdma.open_fabric("soft", 0) as fabric:
        stream = await fabric.connect(HOST, agent.port)
        try:
            yield Scripted(fabric, stream)
        finally:
            await anyio.aclose_forcefully(stream)


@asynccontextmanager
async def greeted(agent, **greeting):
    """Yield the script's end and the agent's."""
    async with scripted(agent) as script:
        await script.greet(**greeting)
        yield script, await agent.accept()


@asynccontextmanager
async def serving(handler):
    async with (
        anyrdma.open_fabric("soft", 0) as fabric,
        anyio.create_task_group() as tasks,
    ):
        listener = await fabric.listen(HOST, 0)
        tasks.start_soon(listener.serve, handler)
        yield listener.extra(SocketAttribute.local_port)
        tasks.cancel_scope.cancel()
