"""What is pinned, and when."""

import resource

import anyio
import numpy
import pytest
from anyio.lowlevel import checkpoint
from transfer_helpers import KIB, MIB, noise

from anyrdma import Connection, Domain
from anyrdma.transfer import Pages
from anyrdma.transfer._protocol import wire
from anyrdma.transfer._protocol.header_stream import HeaderStream

pytestmark = pytest.mark.anyio


@pytest.fixture
def counts(monkeypatch):
    """Registrations, and round trips to ask where the bytes are."""
    counts, register, post = {"registrations": 0, "wants": 0}, Domain.register, HeaderStream.post

    def counting_register(*arguments):
        counts["registrations"] += 1
        return register(*arguments)

    def counting_post(headers, kind, *arguments):
        counts["wants"] += kind == wire.WANT
        post(headers, kind, *arguments)

    monkeypatch.setattr(Domain, "register", counting_register)
    monkeypatch.setattr(HeaderStream, "post", counting_post)
    return counts


@pytest.mark.host
@pytest.mark.carrier("rails")
async def test_what_lies_within_pinned_memory_is_not_registered(agents, counts):
    source, destination = noise(4 * MIB), numpy.zeros(4 * MIB, "u1")
    parts = [slice(5, 10), slice(MIB, 3 * MIB), slice(-MIB, None)]
    async with agents() as ends:
        await ends.sending_agent.register([source[:100], source, source[MIB:]])
        pinned = await ends.receiving_agent.register(destination)
        counts["registrations"] = 0
        await ends.move([source[each] for each in parts], [destination[each] for each in parts])
        assert counts == {"registrations": 0, "wants": 0}
        await pinned.aclose()
        await ends.move(source, destination)
        assert counts == {"registrations": 1, "wants": 0}


@pytest.mark.host
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.carrier("rails")
async def test_many_small_arrays_share_registrations_and_round_trips(agents, counts, pinned):
    source = {f"bias {number}": noise(200, number) for number in range(3000)}
    async with agents() as ends:
        await ends.move(source)  # This connects the rail, and registers a slab at each end.
        counts.update(registrations=0, wants=0)
        if pinned:
            await ends.sending_agent.register(source)
        copy = await ends.move(source)
    assert counts == {"registrations": 0, "wants": 3}
    assert all((copy[name] == value).all() for name, value in source.items())


async def test_an_unread_offer_pins_nothing_and_nothing_stays_pinned(agents, strict):
    async with agents() as ends:
        await ends.move(noise(MIB))
        before = strict.pinned
        async with ends.offered(noise(8 * MIB)) as (offer, _):
            assert strict.pinned == before
            await offer.read()
        assert strict.pinned == before


async def test_memory_is_unpinned_once_its_last_transfer_has_ended(agents, strict):
    source = noise(MIB)
    async with agents() as ends:
        await ends.move(source)
        before = strict.pinned
        pinned = await ends.sending_agent.register(source)
        async with ends.offered(source) as (offer, _):
            await pinned.aclose()
            assert strict.pinned > before
            assert (await offer.read() == source).all()
        assert strict.pinned == before


@pytest.mark.parametrize("limit", [8 * MIB, resource.RLIM_INFINITY])
async def test_rails_have_deep_queues_only_if_locked_memory_is_unlimited(
    agents, strict, monkeypatch, limit
):
    def getrlimit(which, real=resource.getrlimit):
        return (limit, limit) if which == resource.RLIMIT_MEMLOCK else real(which)

    monkeypatch.setattr(resource, "getrlimit", getrlimit)
    async with agents() as ends:
        await ends.move(noise(MIB))
    assert (max(strict.completion_queue_sizes) > 1024) == (limit == resource.RLIM_INFINITY)


@pytest.mark.parametrize("room", [0, 1500 * KIB, 5 * MIB])
async def test_with_little_locked_memory_transfers_go_in_pieces(agents, strict, room):
    cache = noise(3 * MIB)
    sources = [noise(6 * MIB + 1, 1), noise(70 * KIB, 2), Pages(cache, [2, 0], MIB)]
    expected = [*sources[:2], cache.reshape(3, -1)[[2, 0]]]

    async def read(peer):
        offer = await peer.receive()
        assert (await offer.read() == expected[offer.header[0]]).all()

    async with agents() as ends:
        turned = ends._replace(sender=ends.receiver, receiver=ends.sender)
        for each in ends, turned:
            await each.move(noise(70 * KIB))
        strict.pin_limit = strict.pinned + room
        async with anyio.create_task_group() as tasks:
            for each in ends, turned:
                for number, source in enumerate(sources):
                    tasks.start_soon(each.sender.send, bytes([number]), source)
                    tasks.start_soon(read, each.receiver)
    assert strict.seen["pinning refused"]


async def test_a_peer_that_keeps_its_grants_starves_no_other(agents, strict, target, monkeypatch):
    execute, stuck, slabful = Connection.execute, [], [noise(64 * KIB)] * 16

    async def freeze_the_first_few(connection, work):
        if len(stuck) < 2:
            stuck.append(work)
            await anyio.sleep_forever()
        return await execute(connection, work)

    async with agents() as ends, anyio.create_task_group() as tasks:
        receiver = await ends.receiving_agent.connect(target.host, ends.sending_agent.port)
        other = ends._replace(sender=await ends.sending_agent.accept(), receiver=receiver)
        for each in ends, other:
            await each.move(slabful)
        strict.pin_limit = strict.pinned + 256 * KIB
        monkeypatch.setattr(Connection, "execute", freeze_the_first_few)
        # The first fills the slab, and the second the reserve.
        for count, arrays in enumerate([slabful, slabful[0]], 1):
            tasks.start_soon(ends.move, arrays)
            while len(stuck) < count:
                await checkpoint()
        assert bytes(await other.move(b"served")) == b"served"
        tasks.cancel_scope.cancel()
