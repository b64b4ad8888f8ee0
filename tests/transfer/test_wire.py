"""The bytes of docs/wire-transfer.md, which are kept for good."""

import math
import random
from array import array
from itertools import pairwise

import numpy
import pytest

from anyrdma._util import trees
from anyrdma._util.layout import Spec, Structure
from anyrdma._util.views import Cut, View, blocks_in, layout_of, reach_of
from anyrdma.transfer._protocol import offers, wire
from anyrdma.transfer._protocol.offers import OfferBody, Role
from anyrdma.transfer._protocol.wire import ProtocolError
from anyrdma.transfer._rails.nics import pair_up

NICS = [wire.NicTerms(1, True, 128), wire.NicTerms(2, False, 16), wire.NicTerms(3, True, 258)]
WEIGHT = Spec("wé", "bfloat16", (2, 3), 12, 2, "F")
LAYER = Spec(None, "uint8", (2, 16), 32, 1, "C")
SPANS = [(0, 2, 10), (1, 0, 32)]
PLACES = [(0x0A0B0C0D, 0x7F0000001000, False), (7, 64, True)]
LAYER_BYTES = "0000 0005 00000001 00 02 75696e7438 0000000000000002 0000000000000010"

PAGED = View(0, (0, 1), array("Q", [0x130, 0]))
TREE = b'["dict",1,[],["tuple","a",null],["list",true,0.5,["complex",1.0,2.0],[]]]'
NO_CALL = "0000000000000000"

OFFERS = {
    f"00 00 00 00 {NO_CALL} 00000002 00000000 00000000 00000000 00000000 6869": OfferBody(
        b"hi", Structure.NONE, []
    ),
    f"01 00 00 00 {NO_CALL} 00000000 00000000 00000001 00000000 00000000"
    "0000 0004 00000001 00 00 626f6f6c": OfferBody(
        b"", Structure.SINGLE, [Spec(None, "bool", (), 1, 1, "C")]
    ),
    f"02 00 00 00 {NO_CALL} 00000000 00000000 00000002 00000001 00000000"
    f"{LAYER_BYTES} {LAYER_BYTES} 00000002 00000003 0000000000000000 00000000 00000001"
    "02 0000000000000000 0000000000000001 0000000000000130 0000000000000000": OfferBody(
        b"", Structure.SEQUENCE, [LAYER] * 2, {0: PAGED, 1: PAGED}
    ),
    f"03 01 00 00 {NO_CALL} 00000001 00000000 00000001 00000001 00000000 21"
    "0003 0008 00000002 01 02 77c3a9 62666c6f61743136 0000000000000002 0000000000000003"
    "00000001 00000000 0000000000000000 00000000 02 0000000000000002 0000000000000004"
    "05 0a0b0c0d 00007f0000001000": OfferBody(
        b"!", Structure.MAPPING, [WEIGHT], {0: View(0, (2, 4))}, {5: PLACES[:1]}
    ),
    f"02 00 00 00 {NO_CALL} 00000000 00000000 00000002 00000000 00000001"
    f"{LAYER_BYTES} {LAYER_BYTES} 00000000 00000001 0000000000000008": OfferBody(
        b"", Structure.SEQUENCE, [LAYER] * 2, ties={0: (1, 8)}
    ),
    f"01 00 02 00 0000000000000107 00000000 00000000 00000001 00000001 00000000 {LAYER_BYTES}"
    "00000001 00000000 0000000000000020 00000000 02 ffffffffffffffe0 0000000000000002": OfferBody(
        b"", Structure.SINGLE, [LAYER], {0: View(32, (-32, 2))}, role=Role.REPLY, call=0x107
    ),
    f"04 00 01 00 {NO_CALL} 00000000 {len(TREE):08x} 00000002 00000000 00000000 {TREE.hex()}"
    f"{LAYER_BYTES} {LAYER_BYTES}": OfferBody(
        b"",
        Structure.TREE,
        [LAYER._replace(name="")] * 2,
        tree={1: ..., ("a", None): [True, 0.5, 1 + 2j, ...]},
        role=Role.CALL,
    ),
    f"00 00 03 00 {NO_CALL} 00000001 00000000 00000000 00000000 00000000 77": OfferBody(
        b"w", Structure.NONE, [], role=Role.FETCH
    ),
    f"00 00 04 00 {NO_CALL} 00000001 00000000 00000000 00000000 00000000 77": OfferBody(
        b"w", Structure.NONE, [], role=Role.FETCH_NOW
    ),
}


@pytest.mark.parametrize(
    ("kind", "code", "body"),
    [
        (wire.HELLO, "01", bytes(10)),
        (wire.OFFER, "02", bytes(32)),
        (wire.RETURN, "03", b""),
        (wire.WITHDRAW, "04", b""),
        (wire.WANT, "05", bytes(25)),
        (wire.GRANT, "06", bytes(17)),
        (wire.RELEASE, "07", bytes(8)),
        (wire.DONE, "08", bytes(8)),
        (wire.DECLINE, "09", b""),
        (wire.CONFIRM, "0a", b""),
        (wire.JOIN, "0b", b""),
        (wire.JOINING, "0c", b"\0"),
        (wire.PROOF, "0d", bytes(32)),
        (wire.SELECT, "0e", bytes(13)),
        (wire.REFUSE, "0f", b""),
        (wire.PROGRESS, "10", bytes(8)),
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


@pytest.mark.parametrize(
    "golden",
    OFFERS,
    ids=["header", "single", "pages", "homes", "ties", "reply", "tree", "fetch", "now"],
)
def test_golden_offers(golden):
    data = bytes.fromhex(golden)
    assert offers.encode_offer(OFFERS[golden]) == data
    assert offers.decode_offer(data) == OFFERS[golden]
    assert offers.role_of(data) == (OFFERS[golden].role, OFFERS[golden].call)
    for wrong in [data + b"\0", *(data[:size] for size in range(len(data)))]:
        with pytest.raises(ProtocolError, match="malformed offer"):
            offers.decode_offer(wrong)


def test_golden_want():
    golden = bytes.fromhex(
        "0000000000000102 03 00000000 0000000000000002 0000000a 00000001 0000000000000000 00000020"
    )
    assert wire.encode_want(0x102, 3, SPANS) == golden
    assert wire.decode_want(golden, [12, 32].__getitem__) == (0x102, 3, SPANS)


def test_golden_grant():
    golden = bytes.fromhex("00000014 0a0b0c0d 00007f0000001000 00 00000007 0000000000000040 01")
    assert wire.encode_grant(20, PLACES) == golden
    assert wire.decode_grant(golden, SPANS) == (20, PLACES)


def test_golden_reasons():
    assert wire.encode_reason("") == b""
    assert wire.encode_reason("né") == b"\0n\xc3\xa9"
    assert wire.encode_reason("x" * 5000, has_raised=True) == b"\1" + b"x" * 4096
    assert wire.decode_reason(b"") == ("", False)
    assert wire.decode_reason(b"\1n\xc3") == ("n\ufffd", True)


def test_golden_selection():
    golden = bytes.fromhex(
        "00000002 00000003 02 00000000 00000002"
        "00 0000000000000000 0000000000000001 0000000000000003"
        "01 000000000000000f fffffffffffffffe 0000000000000004"
        "0000000000000001 0000000000000000 0000000000000001"
        "00000001 00000000 02 00000001"
        "01 0000000000000001 0000000000000001 0000000000000002"
        "00 0000000000000001 0000000000000001 0000000000000001"
    )
    rows = Cut(((0, range(3)), (1, range(15, 7, -2))), array("Q", [1, 0, 1]))
    cuts = {0: rows, 2: rows, 1: Cut(((1, range(1, 3)), (0, range(1, 2))))}
    assert offers.encode_select(cuts) == golden
    assert offers.decode_select(golden, [LAYER, WEIGHT, LAYER], {0: PAGED}) == cuts
    with pytest.raises(ProtocolError, match="malformed selection"):
        offers.decode_select(golden[:-1], [LAYER, WEIGHT, LAYER], {})


def test_a_selection_is_refused_or_names_the_bytes_that_indexing_would():
    chance, accepted = random.Random(4), 0
    for _ in range(3000):
        shape = tuple(chance.choices([1, 3, 4], k=chance.randint(1, 3)))
        strides = tuple(chance.sample([1, -5, 25, -125], len(shape)))
        before, size = reach_of(shape, strides, 1)
        lent = numpy.ndarray(shape, "u1", bytes(size), before, strides)
        places = before + numpy.tensordot(strides, numpy.indices(lent.shape), 1)
        order = chance.sample(range(len(shape)), len(shape))
        axes = []
        for axis in order:
            first, step = chance.randrange(shape[axis] + 1), chance.choice([1, -1, 2])
            axes.append((axis, range(first, first + step * chance.choice([1, 1, 2, 3]), step)))
        indices, positions = dict(axes), None
        if order[0] == 0 and chance.random() < 0.5:
            indices[0] = positions = chance.choices(range(shape[0] + 1), k=2)
            axes[0] = 0, range(2)
        view = View(before, strides)
        body = offers.encode_select({0: Cut(tuple(axes), positions)})
        arguments = body, [Spec(None, "uint8", shape, lent.size, 1, "C")], {0: view}
        if not all(0 <= at < shape[axis] for axis in order for at in indices[axis]):
            with pytest.raises(ProtocolError, match="not lent"):
                offers.decode_select(*arguments)
            continue
        expected = places[numpy.ix_(*map(indices.get, range(len(shape))))].transpose(order)
        layout = layout_of(shape, 1, view, offers.decode_select(*arguments)[0])
        found = []
        for offset, grid, run in blocks_in(layout, 0, expected.size):
            counts, steps = zip(*grid, (run, 1), strict=True)
            found += (offset + numpy.tensordot(steps, numpy.indices(counts), 1)).ravel().tolist()
        assert found == expected.ravel().tolist()
        accepted += 1
    assert 300 < accepted < 2700


@pytest.mark.parametrize(
    "text",
    [
        *("", "7", "[]", "{}", '["set"]', "[[]]", '["complex",1,2]', '["list",{}]', '["dict",1]'),
        *('["dict",1,2,1,3]', '["dict",["list"],1]', '["dict",["tuple",[]],1]', '["list",[]]'),
        *('["list",["complex",null]]', '["list",' * 33 + "0" + "]" * 33, "[" * 100_000),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_tree_is_refused(text):
    head = bytes.fromhex(f"04000000 {NO_CALL} 00000000 {len(text):08x}") + bytes(12)
    with pytest.raises(ProtocolError, match="malformed offer"):
        offers.decode_offer(head + text.encode())


@pytest.mark.parametrize(
    "views",
    [
        {1: View(0, (16, 1))},
        {0: View(0, (1,))},
        {0: View(15, (-16, 1))},
        {0: View(1 << 56, (16, 1))},
        {0: View(0, (1 << 56, 1))},
        {0: View(0, (0, 1), [0])},
        {0: View(0, (16, 1), [0, 0])},
        {0: View(0, (0, 1), [0, 1 << 56])},
    ],
)
def test_a_view_that_does_not_fit_is_refused(views):
    with pytest.raises(ProtocolError, match="malformed offer"):
        offers.decode_offer(offers.encode_offer(OfferBody(b"", Structure.SINGLE, [LAYER], views)))


def test_both_ends_pair_their_nics_as_documented():
    ours, theirs = (
        [wire.NicTerms(network, True, 1) for network in networks]
        for networks in ([3, 2, 2, 2, 1, 9], [2, 9, 2, 1])
    )
    assert pair_up(ours, theirs) == [(4, 3, False), (1, 0, False), (2, 2, False), (3, 0, False)]
    assert pair_up(theirs, ours) == [(3, 4, False), (0, 1, False), (2, 2, False), (0, 3, False)]


SOFT, ROCE, SPARE = (
    wire.NicTerms(*each) for each in [(1, True, 1), (2, False, 1), (1, True, 1, True)]
)


@pytest.mark.parametrize(
    ("ours", "theirs", "rails"),
    [
        ([ROCE, SPARE], [ROCE, ROCE, SPARE], [(0, 0, False), (0, 1, False), (1, 2, True)]),
        ([SOFT, SPARE], [SPARE], [(1, 0, False)]),
        ([ROCE, SPARE], [SOFT, SOFT], [(1, 0, False), (1, 1, False)]),
        ([ROCE, SPARE], [ROCE], [(0, 0, False)]),
        ([ROCE, SPARE], [ROCE] * 31 + [SOFT], [*((0, n, False) for n in range(31)), (1, 31, True)]),
    ],
)
def test_spares_pair_as_documented(ours, theirs, rails):
    assert wire.decode_nics(wire.encode_nics(ours)) == ours
    assert pair_up(ours, theirs) == rails
    assert pair_up(theirs, ours) == [(there, here, spare) for here, there, spare in rails]


def test_golden_zones():
    body = OfferBody(b"", Structure.SINGLE, [LAYER], zones=[(0, b"\0\4".ljust(32, b"\0"))])
    data = offers.encode_offer(body)
    assert data[3] == 4
    assert data.endswith(bytes.fromhex("00000001 00000000 0004") + bytes(30))
    assert offers.decode_offer(data) == body
    for cut in range(1, 41):
        with pytest.raises(ProtocolError, match="malformed offer"):
            offers.decode_offer(data[:-cut])


def random_tree(chance, depth=0):
    if depth and chance.random() < depth / 4:
        return chance.choice([..., ..., None, True, -(1 << 70), math.inf, 2j, "é\ud800", "list"])
    children = [random_tree(chance, depth + 1) for _ in range(chance.randrange(4))]
    keys = chance.sample(["dict", 0, 1.5, None, ("a", (2,)), ()], len(children))
    return chance.choice([children, tuple(children), dict(zip(keys, children, strict=True))])


def random_view(chance, spec):
    strides = [chance.randint(-99, 99) for _ in spec.shape]
    pages = None
    if spec.shape and spec.shape[0] < 9 and chance.random() < 0.5:
        strides[0], pages = 0, array("Q", [chance.getrandbits(56) for _ in range(spec.shape[0])])
    return View(abs(reach_of(spec.shape, strides, spec.itemsize)[0]), tuple(strides), pages)


def random_offer(chance):
    structure, tree = chance.choice(list(Structure)), None
    count = structure if structure <= Structure.SINGLE else chance.randrange(6)
    if structure is Structure.TREE:
        count = len(trees.parts_of(tree := random_tree(chance))[0])
    specs = []
    for number in range(count):
        name = "é" * number if structure >= Structure.MAPPING else None
        itemsize = chance.choice([1, 8])
        shape = tuple(chance.choices([0, 1, 3, 70_000], k=chance.randrange(4)))
        nbytes = math.prod(shape) * itemsize
        specs.append(Spec(name, f"int{8 * itemsize}", shape, nbytes, itemsize, chance.choice("CF")))
    views = {n: random_view(chance, specs[n]) for n in range(count) if chance.random() < 0.5}
    ties = {n: (0, chance.getrandbits(56)) for n in range(1, count) if chance.random() < 0.3}
    homes = {
        nic: [(chance.getrandbits(32), chance.getrandbits(63), False) for _ in specs]
        for nic in chance.sample(range(32), chance.randrange(3))
    }
    header, role = chance.randbytes(chance.randrange(40)), chance.choice(list(Role))
    return OfferBody(
        header, structure, specs, views, homes, ties, tree, role, chance.getrandbits(64)
    )


def test_offers_survive_a_round_trip():
    chance = random.Random(1)
    for _ in range(1000):
        offer = random_offer(chance)
        assert offers.decode_offer(offers.encode_offer(offer)) == offer


def test_cutting_the_bytes_anywhere_changes_nothing():
    chance = random.Random(2)
    messages = [(wire.OFFER, n, offers.encode_offer(random_offer(chance))) for n in range(4)]
    messages += [(wire.CONFIRM, 1, b""), (wire.RELEASE, 2, bytes(8)), (wire.JOIN, 0, b"")] * 2
    chance.shuffle(messages)
    data = b"".join(wire.frame(*message) for message in messages)
    places = range(len(data))
    several = [sorted(chance.sample(places, 12)) for _ in range(200)]
    for cuts in [places, *([place] for place in places), *several]:
        deframer = wire.Deframer()
        chunks = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
        assert [message for chunk in chunks for message in deframer.feed(chunk)] == messages


@pytest.mark.parametrize(
    ("specs", "reason"),
    [
        ([LAYER] * 1_000_001, "1000000 arrays"),
        ([LAYER._replace(name="n" * 65_536)], "65535 bytes"),
        ([LAYER._replace(name="n" * 65_535)] * 512, "send several"),
        ([LAYER._replace(shape=(1,) * 65)], "65 dimensions"),
        ([LAYER._replace(shape=(1 << 56,), nbytes=1 << 56)], r"2\*\*56"),
        ([LAYER._replace(shape=(0, 1 << 56), nbytes=0)], r"2\*\*56"),
    ],
)
def test_a_sender_refuses_what_its_peer_would(specs, reason):
    with pytest.raises(ValueError, match=reason):
        offers.encode_offer(OfferBody(b"", Structure.SEQUENCE, specs))
