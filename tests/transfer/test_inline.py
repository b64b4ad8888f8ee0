"""Short arrays, which go inside their offer."""

import anyio
import numpy
import pytest
from scripted_peer import (
    DECLINE,
    OFFER,
    RETURN,
    TAKEN,
    WITHDRAW,
    greeted,
    message,
    offer,
    open_agent,
    spec,
    taken,
    view,
)
from targets import soft_target
from transfer_helpers import KIB, MIB, noise, open_ends, started

from anyrdma import Options
from anyrdma.transfer import Pages, WithdrawnError

pytestmark = [pytest.mark.anyio, pytest.mark.carrier("shortcuts")]

NO_SHARING = Options(shared_memory=False)


def read_on_rails(ends):
    return sum(rail.bytes_read for rail in ends.receiver.statistics().rails)


async def test_up_to_16_kib_in_all_need_no_rail(agents):
    async with agents(options=NO_SHARING) as ends:
        for sizes in [0], [1], [16 * KIB], [8 * KIB, 0, 8 * KIB], [8 * KIB, 8 * KIB + 1]:
            sources = [noise(size, seed) for seed, size in enumerate(sizes)]
            assert list(map(bytes, await ends.move(sources))) == list(map(bytes, sources))
            assert read_on_rails(ends) == (sum(sizes) if sum(sizes) > 16 * KIB else 0)


async def test_they_can_be_selected_cast_and_spread():
    source = numpy.arange(48, dtype="f4").reshape(6, 8)
    async with open_ends(soft_target(), options=NO_SHARING) as ends:
        for select in (slice(1, 5, 2), slice(None, None, -3)), [4, 0, 4], 2, slice(0, 0):
            assert numpy.array_equal(await ends.move(source, select=select), source[select])
            wide = numpy.full((*source[select].shape, 2), -1, "f8")
            arrays = {"skipped": noise(5), "w": source}
            keywords = {"partial": True, "select": {"w": select}, "cast": True}
            await ends.move(arrays, {"w": wide[..., 1]}, **keywords)
            assert numpy.array_equal(wide[..., 1], source[select])
            assert (wide[..., 0] == -1).all()
        assert not read_on_rails(ends)


async def test_tied_ones_fill_destinations_that_are_tied_or_not():
    source, last = noise(100), noise(7, 1)
    arrays = [source, source, source[10:20], last]
    async with open_ends(soft_target(), options=NO_SHARING) as ends:
        tied = numpy.zeros(100, "u1")
        for destination in None, [tied, tied, tied[10:20], bytearray(7)]:
            assert list(map(bytes, await ends.move(arrays, destination))) == list(
                map(bytes, arrays)
            )
        assert not read_on_rails(ends)


async def test_what_lies_between_strides_or_pages_does_not_go_along():
    source = numpy.full((4, 8), 0xEE, "u1")
    source[::2] = 1
    async with open_agent() as agent, greeted(agent) as (script, peer):
        for arrays in source[::2], Pages(source, [2, 0], 8), source[2]:
            async with started(peer.send, b"", arrays):
                number, body = await script.expect(OFFER)
                await script.send(taken(number))
            assert b"\xee" * 8 not in body


async def test_they_leave_half_of_the_credit_to_offers_without_them():
    async def offer_of(data):
        async with started(peer.send, b"", data) as sending:
            number, body = await script.expect(OFFER)
            await script.send(taken(number))
        assert sending.error is None
        return body

    async with open_agent() as agent, greeted(agent) as (script, peer):
        for count in range(32):
            assert count != 31 or (await offer_of(b"short")).endswith(b"short")
            async with started(peer.send, bytes(MIB)):
                await script.expect(OFFER)
        assert b"short" not in await offer_of(b"short")
        await script.send(message(RETURN, 8 * MIB) + offer(1))
        await peer.receive()
        assert (await offer_of(b"short")).endswith(b"short")


async def test_a_read_needs_no_answer_unless_the_offer_was_withdrawn():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(4), data=b"kept") + offer(2, spec(4), data=b"gone"))
        kept, gone = await peer.receive(), await peer.receive()
        assert bytes(await kept.read()) == b"kept"
        assert await script.expect(TAKEN) == (1, (4).to_bytes(8))
        await script.send(message(WITHDRAW, 2))
        await script.expect(DECLINE)
        with pytest.raises(WithdrawnError):
            await gone.read_into(destination := bytearray(4))
        assert not any(destination)


@pytest.mark.parametrize(
    "data",
    [
        offer(1, spec(4), data=b"few"),
        offer(1, spec(4), data=b"too many"),
        offer(1, spec(1 << 40), data=b""),
        offer(1, spec(4), views=[view(2)], data=b"view"),
    ],
    ids=["few", "many", "vast", "view"],
)
async def test_bytes_that_do_not_match_the_arrays_end_that_peer(data):
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(data)
        with pytest.raises(anyio.BrokenResourceError, match="malformed offer"):
            await peer.receive()
