"""The kernel's counters show what a stream did to the lab's devices."""

import json
import subprocess
from pathlib import Path

import anyio
import pytest
from stream_helpers import KIB, open_pair, receive_exactly

from anyrdma import Options

pytestmark = [pytest.mark.anyio, pytest.mark.lab]


def cable_bytes(target):
    paths = (f"/sys/class/net/{target.name}{end}-eth/statistics/rx_bytes" for end in (0, 1))
    return [int(Path(path).read_text()) for path in paths]


def rxe_counters(name):
    # Not from sysfs, which repeats its last answer for some milliseconds.
    commands = (["rdma", "-j", "statistic", "show", "link", f"rxe{end}/1"] for end in (0, 1))
    return [json.loads(subprocess.check_output(command))[0][name] for command in commands]


async def test_the_bytes_cross_the_cable_between_two_queue_pairs(target):
    size = 256 * KIB
    async with open_pair(target) as (client, server):
        listing = await anyio.run_process(["rdma", "-j", "resource", "show", "qp"])
        ready = [qp for qp in json.loads(listing.stdout) if qp["type"] == "RC"]
        assert {qp["ifname"] for qp in ready} >= {f"{target.name}0", f"{target.name}1"}

        for sender, receiver, end in (client, server, 1), (server, client, 0):
            cable, packets = cable_bytes(target)[end], rxe_counters("rcvd_pkts")[end]
            await sender.send(bytes(size))
            await receive_exactly(receiver, size)
            assert cable_bytes(target)[end] - cable >= size
            if target.name == "rxe":  # siw keeps no counters of its own.
                assert rxe_counters("rcvd_pkts")[end] - packets >= size // 4096


async def test_a_flood_of_small_sends_never_finds_the_receiver_unready(target):
    async def flood(stream):
        for _ in range(300):
            await stream.send(b"x" * 10)

    before = rxe_counters("send_rnr_err"), rxe_counters("rcvd_rnr_err")
    # iWARP has no RNR: there, a SEND without a receive would end the connection.
    async with open_pair(target, Options(stream_buffer_size=32 * KIB)) as pair:
        async with anyio.create_task_group() as tasks:
            for stream in pair:
                tasks.start_soon(flood, stream)
        for stream in pair:
            assert await receive_exactly(stream, 3000) == b"x" * 3000
    assert (rxe_counters("send_rnr_err"), rxe_counters("rcvd_rnr_err")) == before
