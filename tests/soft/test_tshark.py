"""Wireshark's dissectors, an independent reading of the RFCs, understand what soft sends."""

import os
import shutil
import struct
import subprocess

import pytest
from soft.wiring import operation, pair

from anyrdma._model import operations as op
from anyrdma._soft import mpa

pytestmark = pytest.mark.host


def pcap(segments):
    """Wrap (from_client, bytes) in a TCP conversation over raw IPv4."""
    records = [struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101)]
    sequence, ports = {True: 0, False: 0}, {True: 50_001, False: 50_002}
    opening = [(True, b"", 0x02), (False, b"", 0x12), (True, b"", 0x10)]
    for side, data, flags in opening + [(side, data, 0x18) for side, data in segments]:
        numbers = ports[side], ports[not side], sequence[side], sequence[not side]
        tcp = struct.pack(">HHIIBBHI", *numbers, 0x50, flags, 65535, 0) + data
        sequence[side] += len(data) + bool(flags & 0x02)
        ip = struct.pack(">BBHIBBHII", 0x45, 0, 20 + len(tcp), 0, 64, 6, 0, 0x7F000001, 0x7F000001)
        records.append(struct.pack("<IIII", len(records), 0, *[20 + len(tcp)] * 2) + ip + tcp)
    return b"".join(records)


@pytest.mark.parametrize("crc", [False, True])
def test_tshark_decodes_a_conversation(tmp_path, crc):
    if not shutil.which("tshark"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("tshark is not installed")
    request = mpa.request(4, crc, b"hello")
    reader = mpa.FrameReader(mpa.REQUEST_KEY)
    reader.feed(request[:20])
    reply, _ = mpa.accept(reader.feed(request[20:]), 4, False, b"")
    segments = [(True, request), (False, reply)]

    a, b = pair(crc=crc)
    local, remote = a.memory(b"x" * 101), b.memory(200)
    b.queue.post_receive(1, remote.segments())
    for opcode, offset in [(op.SEND, 0), (op.WRITE, 3), (op.READ, 5), (op.WRITE, 200)]:
        a.queue.post(1, operation(opcode, local, remote, offset), False)
        for source, target in [(a, b), (b, a)]:
            if source.outbox:
                segments.append((source is a, bytes(source.outbox)))
                target.feed(source.outbox)
                source.outbox.clear()
    capture = tmp_path / "soft.pcap"
    capture.write_bytes(pcap(segments))

    def tshark(*arguments):
        # These two guess that any SEND is theirs.
        others = ["--disable-protocol", "rpcordma", "--disable-protocol", "smb_direct"]
        command = ["tshark", "-n", "-r", capture, *others, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    fields = ["iwarp_rdma.opcode", "iwarp_mpa.ulpdulength", "iwarp_ddp.stag", "iwarp_rdma.rdmardsz"]
    table = tshark("-Y", "iwarp_ddp_rdmap", "-T", "fields", *(f"-e{field}" for field in fields))
    rows = [[int(cell, 0) for cell in line.split()] for line in table.splitlines()]
    rkey = remote.key.rkey
    assert rows == [[3, 119], [0, 115, rkey], [1, 46, 101], [2, 115, 1], [0, 115, rkey], [7, 30]]
    details = tshark("-V")
    assert "Malformed" not in details
    assert "Base or bounds violation" in details
    assert details.count("Good CRC32") == 6 * crc
