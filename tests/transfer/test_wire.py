"""The bytes of docs/wire-transfer.md, which are kept for good."""

import math
import random
from array import array
from itertools import pairwise

import pytest

from anyrdma._util.layout import Paging, Spec, Structure
from anyrdma.transfer._protocol import wire
from anyrdma.transfer._protocol.wire import ProtocolError
from anyrdma.transfer._rails.nics import pair_up

NICS = [wire.NicTerms(1, True, 128), wire.NicTerms(2, False, 16), wire.NicTerms(3, True, 258)]
WEIGHT = Spec("wé", "bfloat16", (2, 3), 12, 2, "F")
LAYER = Spec(None, "uint8", (2, 16), 32, 1, "C")
SPANS = [(0, 2, 10), (1, 0, 32)]
PLACES = [(0x0A0B0C0D, 0x7F0000001000, False), (7, 64, True)]
LAYER_BYTES = "0000 0005 00000001 00 02 75696e7438 0000000000000002 0000000000000010"

OFFERS = {
    "00 00 0000 00000002 00000000 00000000 0000000000000000 6869": wire.OfferBody(
        b"hi", Structure.NONE, [], None, {}
    ),
    "01 00 0000 00000000 00000001 00000000 0000000000000000 0000 0004 00000001 00 00 626f6f6c": (
        wire.OfferBody(b"", Structure.SINGLE, [Spec(None, "bool", (), 1, 1, "C")], None, {})
    ),
    f"02 00 0000 00000000 00000002 00000002 0000000000000010 {LAYER_BYTES} {LAYER_BYTES}"
    "0000000000000130 0000000000000000": wire.OfferBody(
        b"", Structure.SEQUENCE, [LAYER] * 2, Paging(array("Q", [0x130, 0]), 16), {}
    ),
    "03 01 0000 00000001 00000001 00000000 0000000000000000 21"
    "0003 0008 00000002 01 02 77c3a9 62666c6f61743136 0000000000000002 0000000000000003"
    "05 0a0b0c0d 00007f0000001000": wire.OfferBody(
        b"!", Structure.MAPPING, [WEIGHT], None, {5: PLACES[:1]}
    ),
    f"02 00 0100 00000000 00000002 00000000 0000000000000000 {LAYER_BYTES} {LAYER_BYTES}"
    "00000000 00000001 0000000000000008": wire.OfferBody(
        b"", Structure.SEQUENCE, [LAYER] * 2, None, {}, {0: (1, 8)}
    ),
}


@pytest.mark.parametrize(
    ("kind", "code", "body"),
    [
        (wire.HELLO, "01", bytes(10)),
        (wire.OFFER, "02", bytes(24)),
        (wire.RETURN, "03", b""),
        (wire.WITHDRAW, "04", b""),
        (wire.WANT, "05", bytes(25)),
        (wire.GRANT, "06", bytes(17)),
        (wire.RELEASE, "07", bytes(8)),
        (wire.DONE, "08", b""),
        (wire.DECLINE, "09", b""),
        (wire.CONFIRM, "0a", b""),
        (wire.JOIN, "0b", b""),
        (wire.JOINING, "0c", b"\0"),
        (wire.PROOF, "0d", bytes(32)),
    ],
)
def test_golden_frames(kind, code, body):
    golden = bytes.fromhex(f"{code} 000000 {len(body):08x} 0102030405060708") + body
    assert wire.frame(kind, 0x0102030405060708, body) == golden
    for data in golden, golden[:1] + b"\xff\xff\xff" + golden[4:]:
        assert list(wire.Deframer().feed(data)) == [(kind, 0x0102030405060708, body)]


def test_golden_greeting():
    assert wire.encode_hello(b"c" * 32) == bytes.fromhex("41525452 02 00") + b"c" * 32
    golden = bytes.fromhex("03 01010080 02000010 03010102")
    assert wire.encode_nics(NICS) == golden
    assert wire.decode_nics(golden) == NICS


@pytest.mark.parametrize("listed", [b"", b"\0", b"\1\1\1\0", b"\x21" + bytes(4 * 33)])
def test_a_list_of_too_few_or_too_many_nics_is_refused(listed):
    with pytest.raises(ProtocolError, match="NICs"):
        wire.decode_nics(listed)


@pytest.mark.parametrize("golden", OFFERS, ids=["header", "single", "pages", "homes", "ties"])
def test_golden_offers(golden):
    data = bytes.fromhex(golden)
    assert wire.encode_offer(OFFERS[golden]) == data
    assert wire.decode_offer(data) == OFFERS[golden]
    for wrong in [data + b"\0", *(data[:size] for size in range(len(data)))]:
        with pytest.raises(ProtocolError, match="malformed offer"):
            wire.decode_offer(wrong)


def test_golden_want():
    golden = bytes.fromhex(
        "0000000000000102 03 00000000 0000000000000002 0000000a 00000001 0000000000000000 00000020"
    )
    assert wire.encode_want(0x102, 3, SPANS) == golden
    assert wire.decode_want(golden, [WEIGHT, LAYER]) == (0x102, 3, SPANS)


def test_golden_grant():
    golden = bytes.fromhex("00000014 0a0b0c0d 00007f0000001000 00 00000007 0000000000000040 01")
    assert wire.encode_grant(20, PLACES) == golden
    assert wire.decode_grant(golden, SPANS) == (20, PLACES)


def test_both_ends_pair_their_nics_as_documented():
    ours, theirs = (
        [wire.NicTerms(network, True, 1) for network in networks]
        for networks in ([3, 2, 2, 2, 1, 9], [2, 9, 2, 1])
    )
    assert pair_up(ours, theirs) == [(4, 3), (1, 0), (2, 2), (3, 0)]
    assert pair_up(theirs, ours) == [(3, 4), (0, 1), (2, 2), (0, 3)]


def random_offer(chance):
    structure = chance.choice(list(Structure))
    count = structure if structure <= Structure.SINGLE else chance.randrange(6)
    offsets = array("Q", [chance.getrandbits(56) for _ in range(chance.randrange(4))])
    paging = chance.choice([None, Paging(offsets, 8)])
    specs = []
    for number in range(count):
        name = "é" * number if structure is Structure.MAPPING else None
        itemsize = chance.choice([1, 8])
        shape = tuple(chance.choices([0, 1, 70_000], k=chance.randrange(4)))
        shape = (len(offsets), 8 // itemsize) if paging else shape
        nbytes = math.prod(shape) * itemsize
        specs.append(Spec(name, f"int{8 * itemsize}", shape, nbytes, itemsize, chance.choice("CF")))
    homes = {
        nic: [(chance.getrandbits(32), chance.getrandbits(63), False) for _ in specs]
        for nic in chance.sample(range(32), chance.randrange(3))
    }
    return wire.OfferBody(chance.randbytes(chance.randrange(40)), structure, specs, paging, homes)


def test_offers_survive_a_round_trip():
    chance = random.Random(1)
    for _ in range(1000):
        offer = random_offer(chance)
        assert wire.decode_offer(wire.encode_offer(offer)) == offer


def test_cutting_the_bytes_anywhere_changes_nothing():
    chance = random.Random(2)
    messages = [(wire.OFFER, n, wire.encode_offer(random_offer(chance))) for n in range(4)]
    messages += [(wire.DONE, 1, b""), (wire.RELEASE, 2, bytes(8)), (wire.JOIN, 0, b"")] * 2
    chance.shuffle(messages)
    data = b"".join(wire.frame(*message) for message in messages)
    places = range(len(data))
    several = [sorted(chance.sample(places, 12)) for _ in range(200)]
    for cuts in [places, *([place] for place in places), *several]:
        deframer = wire.Deframer()
        chunks = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
        assert [message for chunk in chunks for message in deframer.feed(chunk)] == messages


@pytest.mark.parametrize(
    ("specs", "paging", "reason"),
    [
        ([LAYER] * 1_000_001, None, "1000000 arrays"),
        ([LAYER._replace(name="n" * 65_536)], None, "65535 bytes"),
        ([LAYER._replace(name="n" * 65_535)] * 512, None, "send several"),
        ([LAYER._replace(shape=(1,) * 65)], None, "65 dimensions"),
        ([], Paging([], 1 << 56), r"2\*\*56"),
        ([], Paging([0, 1 << 56], 1), r"2\*\*56"),
    ],
)
def test_a_sender_refuses_what_its_peer_would(specs, paging, reason):
    with pytest.raises(ValueError, match=reason):
        wire.encode_offer(wire.OfferBody(b"", Structure.SEQUENCE, specs, paging, {}))
