"""Immediates against a C program: two ends of our own would hide a missing byte swap."""

import struct
import subprocess
from pathlib import Path

import anyio
import pytest
from anyio.abc import SocketAttribute

from anyrdma import Access, Options, RemoteMemoryRegion, open_fabric

pytestmark = [pytest.mark.anyio, pytest.mark.lab]

HOST = "192.0.2.2"
WINDOW = struct.Struct("=QQ")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = Path(__file__).with_name("immediate_peer.c")
    binary = tmp_path_factory.mktemp("peer") / source.stem
    command = ["gcc", "-O0", "-o", binary, source, "-lrdmacm", "-libverbs"]
    subprocess.run(command, check=True, timeout=50)
    return binary


async def test_immediates_keep_their_value_both_ways(program):
    results = []

    async def run_peer(port):
        command = ["timeout", "30", program, HOST, str(port)]
        results.append(await anyio.run_process(command, stderr=None))

    async with open_fabric("verbs") as fabric, anyio.create_task_group() as tasks:
        acceptor = await fabric.create_acceptor(HOST, 0, Options(receive_buffers=2))
        tasks.start_soon(run_peer, acceptor.extra(SocketAttribute.local_port))
        incoming = await acceptor.next_incoming()
        address, rkey = WINDOW.unpack_from(incoming.private_data)
        near = await incoming.connection.register(bytearray(5), Access.REMOTE_WRITE)
        connection = await incoming.accept(WINDOW.pack(near.remote.address, near.remote.rkey))

        await connection.send(b"sent", immediate=0x01020304)
        answer = await connection.receive()
        assert (answer.data, answer.immediate, answer.is_write) == (b"sent", 0x01020305, False)

        await connection.write(b"wrote", RemoteMemoryRegion(address, 8, rkey), immediate=0xA1B2C3FF)
        answer = await connection.receive()
        assert (near.buffer, answer.immediate, answer.is_write) == (b"wrote", 0xA1B2C400, True)

    assert results[0].stdout.splitlines() == [b"SEND sent 01020304", b"WRITE wrote a1b2c3ff"]
