"""The traffic settings: how they are read, and that they reach both queue pairs."""

import socket
from unittest import mock

import numpy as np
import pytest
from stream_helpers import assert_joined, open_pair
from strict_double import Adapter, installed
from strict_double.adapter import CLIENT_HOST, HOST
from strict_double.verbs_library import VerbsLibrary

import anyrdma
from anyrdma import Options, RdmaError, UnsupportedError, open_fabric
from anyrdma._model.options import with_environment

pytestmark = pytest.mark.anyio

WAYS = ["by CM", "out of band"]


def applied(adapter):
    """Return each queue pair's traffic class, service level, timeout and retries, oldest first."""
    return [
        (a["ah_attr"]["grh"]["traffic_class"], a["ah_attr"]["sl"], a["timeout"], a["retry_cnt"])
        for a in (end.attributes for end in adapter.cable.ends.values())
    ]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *(("traffic_class", text, 106) for text in ("106", " 0x6a ", "0X6A", "0106", "0b1101010")),
        ("traffic_class", "0", 0),
        ("traffic_class", "", None),
        ("traffic_class", "  ", None),
        ("service_level", "3\n", 3),
        ("partition_key", "0xFFFF", 0xFFFF),
        *(("ack_timeout", text, 0.5) for text in ("0.5", ".5s", "500ms", " 500 MS", "5e5us")),
        ("retries", "0", 0),
    ],
)
def test_variables_are_read_as_people_type_them(monkeypatch, name, text, value):
    monkeypatch.setenv(f"ANYRDMA_{name.upper()}", text)
    assert with_environment(Options()) == Options(**{name: value})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("TRAFFIC_CLASS", text) for text in ("256", "-1", "af31", "1.5", "1 06")),
        ("SERVICE_LEVEL", "16"),
        *(("PARTITION_KEY", text) for text in ("0", "0x8000", "0x10000")),
        *(("ACK_TIMEOUT", text) for text in ("0", "-1", "nan", "inf", "1e9", "ms", "1 min")),
        ("RETRIES", "8"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_bad_variable_is_named_at_once(anyio_backend, monkeypatch, name, text):
    monkeypatch.setenv(f"ANYRDMA_{name}", text)
    async with open_fabric("soft") as fabric:
        with pytest.raises(ValueError, match=f"ANYRDMA_{name} is '{text}', but it must"):
            await fabric.listen("127.0.0.1", 0)
        with pytest.raises(ValueError, match=f"ANYRDMA_{name}"):
            fabric.connectable("127.0.0.1", 1, Options(keepalive=1))


def test_an_argument_wins_even_over_a_bad_variable(monkeypatch):
    monkeypatch.setenv("ANYRDMA_TRAFFIC_CLASS", "junk")
    monkeypatch.setenv("ANYRDMA_RETRIES", "2")
    assert with_environment(Options(traffic_class=0)) == Options(traffic_class=0, retries=2)


def test_arguments_are_checked_and_made_plain():
    options = Options(traffic_class=np.uint8(106), ack_timeout=np.float32(0.5))
    assert (type(options.traffic_class), type(options.ack_timeout)) == (int, float)
    for name, value in ("traffic_class", "106"), ("retries", True), ("ack_timeout", "1s"):
        with pytest.raises(TypeError, match=name):
            Options(**{name: value})


@pytest.mark.parametrize("way", WAYS)
async def test_each_end_has_its_own_settings(strict, joined, way):
    client = Options(traffic_class=106, service_level=3, ack_timeout=0.1, retries=0)
    server = Options(traffic_class=0, service_level=5, ack_timeout=1e-9, retries=7)
    async with joined("verbs", way, CLIENT_HOST, HOST, client, server):
        # 4.096 µs times two to the 15th is 134 ms, and a timeout of 0 would be for ever.
        assert applied(strict) == [(106, 3, 15, 0), (0, 5, 1, 7)]


@pytest.mark.parametrize("way", WAYS)
async def test_the_defaults_end_on_every_device(strict, joined, way):
    async with joined("verbs", way, CLIENT_HOST, HOST):
        assert applied(strict) == [(0, 0, 17, 6)] * 2


async def test_an_accepting_end_follows_the_request_where_it_has_no_setting(strict, joined):
    client = Options(traffic_class=106, service_level=3, retries=2)
    async with joined("verbs", "by CM", CLIENT_HOST, HOST, client, Options(retries=4)):
        assert applied(strict) == [(106, 3, 17, 2), (106, 3, 17, 4)]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_variables_reach_dask_which_has_options_of_its_own(
    anyio_backend, strict, monkeypatch
):
    comm = pytest.importorskip("distributed.comm")
    monkeypatch.delenv("ANYRDMA_PROVIDER", raising=False)
    monkeypatch.setenv("ANYRDMA_TRAFFIC_CLASS", "0x6a")
    monkeypatch.setenv("ANYRDMA_RETRIES", "3")

    async def serve(accepted):
        await accepted.write(await accepted.read())
        await accepted.close()

    async with comm.listen(f"rdma://{HOST}", serve) as listener:
        client = await comm.connect(listener.contact_address)
        assert applied(strict) == [(106, 0, 17, 3)] * 2
        await client.write("hello")
        assert await client.read() == "hello"
        await client.close()


async def test_a_stream_works_with_every_setting(target):
    options = Options(
        traffic_class=106, service_level=0, partition_key=0x7FFF, ack_timeout=1, retries=5
    )
    async with open_pair(target, options) as pair:
        await assert_joined(*pair)


@pytest.mark.parametrize("setting", [{"service_level": 3}, {"partition_key": 0x8001}])
async def test_tcp_refuses_levels_and_partitions(target, setting):
    if target.provider != "soft" and not target.is_iwarp:
        pytest.skip("needs a transport that runs over TCP")
    [name] = setting
    async with open_fabric(target.provider) as fabric:
        with pytest.raises(UnsupportedError, match=f"{name}.*runs over TCP"):
            await fabric.connect(target.host, 1, Options(**setting))
        if target.provider == "soft":
            with pytest.raises(UnsupportedError, match=name):
                await fabric.listen(target.host, 0, Options(**setting))


async def test_by_cm_another_partition_than_the_interfaces_is_refused(target):
    if target.provider == "soft" or target.is_iwarp:
        pytest.skip("needs InfiniBand's transport")
    async with open_fabric("verbs") as fabric:
        with pytest.raises(RdmaError, match=r"partition_key.*0x8001.*from the interface"):
            await fabric.connect(target.host, 1, Options(partition_key=0x8001))


def as_infiniband(flags):
    """Give the double's port a LID and a table of partitions."""
    query_port = VerbsLibrary.ibv_query_port
    keys = [0xFFFF, 0x0001, 0x8001, 0x0002, 0]

    def ibv_query_port(self, context, port, out):
        query_port(self, context, port, out)
        out.link_layer, out.lid, out.flags, out.pkey_tbl_len = 1, 9, flags, len(keys)
        return 0

    def ibv_query_pkey(self, context, port, index, out):
        out[0] = socket.htons(keys[index])
        return 0

    return mock.patch.multiple(
        VerbsLibrary, create=True, ibv_query_port=ibv_query_port, ibv_query_pkey=ibv_query_pkey
    )


@pytest.mark.parametrize(("key", "index"), [(0x7FFF, 0), (1, 2), (0x8001, 2), (0x8002, 3)])
async def test_out_of_band_the_partition_is_looked_up(key, index):
    with as_infiniband(flags=0), installed(Adapter()) as adapter:
        async with open_fabric("verbs") as fabric:
            await fabric.prepare_handshake(options=Options(partition_key=key))
            [queue_pair] = adapter.cable.ends.values()
            assert queue_pair.attributes["pkey_index"] == index
            with pytest.raises(RdmaError, match="0x0003, and strict0 port 1 has only 0xffff, 0x0"):
                await fabric.prepare_handshake(options=Options(partition_key=3))


async def test_a_port_that_requires_a_global_route_gets_one(joined):
    mailbox = Options(receive_buffers=1)
    with as_infiniband(flags=1), installed(Adapter()):
        async with joined("verbs", "out of band", None, None, mailbox, mailbox) as (a, b):
            await a.send(b"routed")
            assert (await b.receive()).data == b"routed"
        async with open_fabric("verbs") as fabric:
            prepared = await fabric.prepare_handshake()
            by_lid = anyrdma.Endpoint(qp_number=1, psn=0, lid=3, gid=bytes(16), mtu=1024)
            with pytest.raises(ValueError, match="have the peer pass gid_index"):
                await prepared.handshake(by_lid)
