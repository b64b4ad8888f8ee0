"""A driver that refuses to destroy, stop or prepare something never passes for one that did."""

import errno
import gc
import os
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import anyio
import pytest
from strict_double import Adapter, installed
from strict_double.adapter import HOST
from strict_double.driver import Driver
from strict_double.gids import GIDS

from anyrdma import Access, Endpoint, RdmaError, ReceiveWorkRequest, WorkError, WorkStatus
from anyrdma import lowlevel as ll
from anyrdma._verbs.objects import abi, context, library, resource
from anyrdma.testing import connection_pair

pytestmark = pytest.mark.anyio


class Buffer(bytearray):
    """One that can be referred to weakly."""


@pytest.fixture
def adapter():
    before = resource._live.copy()
    with installed(Adapter()) as adapter:
        yield adapter
        # What was kept can be destroyed now that the driver is willing, and the rest follows it.
        for kept in [each for each in resource._live - before if not each._children]:
            kept._finish()
        assert resource._live <= before


@contextmanager
def refusing(*calls):
    refusals = {call: lambda *_: errno.EBUSY for call in calls}
    with mock.patch.multiple(library.load().verbs, **refusals):
        yield


async def test_a_queue_pair_that_cannot_be_destroyed_is_stopped(adapter, caplog):
    async with connection_pair("verbs", host=HOST) as (_, b):
        with refusing("ibv_destroy_qp"):
            await b.aclose()
    # The other end is kept too, if it heard of the disconnection while the driver was refusing.
    assert {kept.state for kept in adapter.cable.ends.values()} == {ll.QueuePairState.ERR}
    assert "kept until the process ends: ibv_destroy_qp" in caplog.text


def test_memory_that_a_request_names_outlives_a_queue_pair_that_stays(adapter):
    device = ll.Context.open()
    buffer = Buffer(8)
    alive = weakref.ref(buffer)
    with ll.CompletionChannel(device) as channel, ll.CompletionQueue(channel, 4) as queue:
        domain = ll.ProtectionDomain(device)
        qp = ll.QueuePair(domain, queue)
        qp.to_init(1)
        qp.post_receive(region := domain.register(buffer))
        with refusing("ibv_destroy_qp", "ibv_modify_qp"), domain, region:
            qp.close()
    del buffer, region, qp, domain
    gc.collect()
    assert alive() is not None


async def test_a_queue_pair_that_cannot_be_stopped_loses_its_keys(adapter, caplog):
    async with connection_pair("verbs", host=HOST) as (a, b):
        region = await b.register(bytearray(8))
        with refusing("ibv_destroy_qp", "ibv_modify_qp"), anyio.move_on_after(0.01):
            await b.execute(ReceiveWorkRequest(region.scatter()))
        assert region.remote.rkey not in adapter.regions.by_key
        with pytest.raises((RdmaError, anyio.BrokenResourceError)):
            await b.register(bytearray(8))
        await a.aclose()
    assert "was taken out of use" in caplog.text


async def test_a_key_that_cannot_be_revoked_is_of_no_use_to_the_peer(adapter, caplog):
    async with connection_pair("verbs", host=HOST) as (a, b):
        buffer = bytearray(b"mine")
        region = await b.register(buffer, Access.REMOTE_WRITE)
        remote = region.remote
        with refusing("ibv_dereg_mr"):
            await region.aclose()
        with pytest.raises(WorkError):
            await a.write(b"ours", remote)
        assert buffer == b"mine"
    assert "ibv_dereg_mr" in caplog.text


@pytest.mark.parametrize(("size", "status"), [(1000, "SUCCESS"), (300, "WR_FLUSH_ERR")])
def test_a_low_level_read_that_rxe_breaks_off_is_no_success(size, status):
    data = bytes(range(250)) * 4
    with (
        installed(Adapter(driver=Driver(vendor_id=0xFFFFFF, broken_read=300))),
        ll.ProtectionDomain(device := ll.Context.open()) as domain,
        ll.CompletionChannel(device) as channel,
        ll.CompletionQueue(channel, 1) as queue,
        domain.register(data, Access.REMOTE_READ) as far,
        domain.register(bytearray(size)) as near,
        ll.QueuePair(domain, queue, send_depth=1) as qp,
    ):
        index, (gid, _) = next(iter(GIDS.items()))
        qp.to_init(1, Access.REMOTE_READ)
        qp.to_rtr(Endpoint(qp_number=qp.number, psn=0, gid=gid), gid_index=index)
        qp.to_rts(psn=0)
        qp.post_read(near, far.remote, wr_id=7)
        (completion,) = queue.poll()
        assert (completion.wr_id, completion.status) == (7, WorkStatus[status])
        if status == "SUCCESS":
            assert (completion.byte_length, near.buffer) == (size, data)


@pytest.mark.parametrize(
    ("status", "kernel", "needed"),
    [
        (None, "5.4.0-150-generic", True),
        (None, "5.15.0", False),
        (abi.IBV_FORK_DISABLED, "6.1.0", True),
        (2, "4.18.0-513.el8", False),
    ],
)
@pytest.mark.parametrize("result", [0, errno.EINVAL])
def test_forks_are_prepared_for_where_the_kernel_needs_it(
    monkeypatch, caplog, status, kernel, needed, result
):
    verbs = SimpleNamespace(ibv_fork_init=mock.Mock(return_value=result))
    if status is not None:
        verbs.ibv_is_fork_initialized = lambda: status
    monkeypatch.setattr(context, "load", lambda: SimpleNamespace(verbs=verbs))
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=kernel))
    context._prepare_for_fork.__wrapped__()
    assert verbs.ibv_fork_init.called == needed
    assert ("RDMAV_FORK_SAFE=1" in caplog.text) == bool(needed and result)
