"""A transfer's messages: a ProtocolError, or values within the limits that survive a round trip."""

from contextlib import suppress

from anyrdma._util import trees as trees
from anyrdma._util.layout import Spec, Structure
from anyrdma._util.views import Cut, View, layout_of, offset_of
from anyrdma.transfer._protocol import offers as offers
from anyrdma.transfer._protocol import wire as wire
from anyrdma.transfer._protocol.offers import OfferBody, Role
from anyrdma.transfer._protocol.proofs import Proofs, Purpose
from anyrdma.transfer._protocol.spans import LONGEST_PIECE, size_of, split
from anyrdma.transfer._protocol.wire import ProtocolError
from anyrdma.transfer._rails.nics import pair_up

SPECS = [
    Spec(None, "float16", (2, 4), 16, 2, "C"),
    Spec(None, "uint8", (1 << 30,), 1 << 30, 1, "C"),
]
SPANS = [(0, 0, 16), (1, 5, 1000)]
HELLO = wire.encode_hello(bytes(wire.CHALLENGE_SIZE))
NICS = [wire.NicTerms(1, True, 16), wire.NicTerms(2, False, 128)]
#: The first array has two rows that are pages, and every other element of each.
VIEWS = {0: View(0, (0, 4), [32, 0])}
LENT = {page + 4 * column + byte for page in (32, 0) for column in range(4) for byte in (0, 1)}
CUTS = {0: Cut(((0, range(3)), (1, range(3, 0, -2))), [1, 1, 0]), 1: Cut(((0, range(5, 99, 7)),))}
NAMED = [SPECS[1]._replace(name="w")]
OFFERS = [
    OfferBody(b"header", Structure.NONE, [], role=Role.FETCH),
    OfferBody(b"", Structure.SEQUENCE, SPECS[:1] * 2, VIEWS, ties={1: (0, 2)}),
    OfferBody(b"", Structure.MAPPING, NAMED, homes={1: [(7, 9, False)]}),
    OfferBody(b"", Structure.TREE, NAMED, tree={"w": ..., (1,): [2j, None]}, role=2, call=1),
    OfferBody(b"", Structure.SEQUENCE, SPECS[:1] * 2, ties={1: (0, 0)}, data=bytes(range(32))),
    OfferBody(b"", Structure.SINGLE, SPECS[:1], VIEWS, can_be_pulled=True),
]

#: The first byte is the size of the chunks in which the rest arrives.
SEEDS = [
    b"\7" + wire.frame(kind, 1, body) + wire.frame(wire.CONFIRM, 1)
    for kind, body in [
        (wire.HELLO, HELLO),
        (wire.PROOF, bytes(wire.PROOF_SIZE) + wire.encode_nics(NICS)),
        *((wire.OFFER, offers.encode_offer(offer)) for offer in OFFERS),
        (wire.SELECT, offers.encode_select(CUTS)),
        (wire.PULL, offers.encode_pull([1, 0])),
        (wire.REFUSE, wire.encode_reason("no", has_raised=True)),
        (wire.WANT, wire.encode_want(1, 0, SPANS)),
        (wire.GRANT, wire.encode_grant(20, [(7, 4096, False), (8, 0, True)])),
    ]
]


def check(data: bytes) -> None:
    size, data = int.from_bytes(data[:1]) + 1, data[1:]
    messages = deframe([data])
    assert deframe([data[at : at + size] for at in range(0, len(data), size)]) == messages
    # The last one gets past the frame's length, which a mutation seldom keeps right.
    for kind, _, body in [*messages, (int.from_bytes(data[:1]), 0, data[wire.FRAME.size :])]:
        if kind in CHECKS:
            CHECKS[kind](body)


def deframe(chunks: list[bytes]) -> list[tuple[int, int, bytes]]:
    """Return the messages, and after them one of kind 0 if there was an error."""
    deframer, messages = wire.Deframer(), []
    try:
        for chunk in chunks:
            for message in deframer.feed(chunk):
                messages.append(message)
    except ProtocolError as error:
        messages.append((0, 0, str(error).encode()))
    return messages


def decoded(decode, *arguments):
    with suppress(ProtocolError):
        return decode(*arguments)
    return None


def check_hello(body: bytes) -> None:
    """Whatever a peer says, even our own HELLO, our proof passes only at its end, for its use."""
    with suppress(ProtocolError):
        wire.check_hello(body)
        assert len(body) >= len(HELLO)
        ours = Proofs(b"key", HELLO, body, dials=True)
        theirs = Proofs(b"key", body, HELLO, dials=False)
        proof = ours.make(Purpose.STREAM, b"")
        assert theirs.is_proven(Purpose.STREAM, b"", proof)
        assert not theirs.is_proven(Purpose.CONNECT, b"", proof)
        assert not ours.is_proven(Purpose.STREAM, b"", proof)


def check_proof(body: bytes) -> None:
    listed = body[wire.PROOF_SIZE :]
    assert not Proofs(b"key", HELLO, HELLO, dials=False).is_proven(Purpose.STREAM, listed, body)
    if nics := decoded(wire.decode_nics, listed):
        assert wire.decode_nics(wire.encode_nics(nics)) == nics
        assert pair_up(NICS, nics) == [(b, a, spare) for a, b, spare in pair_up(nics, NICS)]


def check_offer(body: bytes) -> None:
    if offer := decoded(offers.decode_offer, body):
        # A tree may hold a NaN, which does not equal itself.
        again = offers.decode_offer(offers.encode_offer(offer))
        assert again._replace(tree=None) == offer._replace(tree=None)
        assert repr(again.tree) == repr(offer.tree)
        assert decoded(offers.role_of, body) in (None, (offer.role, offer.call))
        assert all(len(places) == len(offer.specs) for places in offer.homes.values())
        if offer.data is not None:
            assert len(offer.data) == sum(spec.nbytes for spec in offer.specs)
            assert body.endswith(offer.data)
            assert not offer.views
        if offer.structure is Structure.TREE:
            assert len(trees.parts_of(offer.tree)[0]) == len(offer.specs)
        for number, view in offer.views.items():
            spec = offer.specs[number]
            assert view.pages is None or len(view.pages) == spec.shape[0]
            if spec.nbytes:
                layout = layout_of(spec.shape, spec.itemsize, view)
                assert all(0 <= offset_of(layout, at, 1) < 1 << 58 for at in (0, spec.nbytes - 1))


def check_select(body: bytes) -> None:
    if cuts := decoded(offers.decode_select, body, SPECS, VIEWS):
        assert offers.decode_select(offers.encode_select(cuts), SPECS, VIEWS) == cuts
        for number, cut in cuts.items():
            spec, lent = SPECS[number], range(1 << 30) if number else LENT
            layout = layout_of(spec.shape, spec.itemsize, VIEWS.get(number), cut)
            row = range(cut.count_elements() * spec.itemsize)
            assert all(offset_of(layout, at, 1) in lent for at in [*row[:32], *row[-32:]])


def check_reason(body: bytes) -> None:
    reason, has_raised = wire.decode_reason(body)
    assert len(wire.encode_reason(reason, has_raised=has_raised)) <= 1 + wire.LONGEST_REASON


def size_of_array(number: int) -> int:
    return SPECS[number].nbytes if number < len(SPECS) else 0


def check_want(body: bytes) -> None:
    if want := decoded(wire.decode_want, body, size_of_array):
        assert wire.encode_want(*want) == body
        assert 0 < size_of(want[2]) <= LONGEST_PIECE
        assert all(start + length <= SPECS[number].nbytes for number, start, length in want[2])


def check_pull(body: bytes) -> None:
    if spans := decoded(offers.decode_pull, body, size_of_array):
        assert offers.encode_pull([number for number, _, _ in spans]) == body
        whole = {(number, 0, spec.nbytes) for number, spec in enumerate(SPECS)}
        assert len(whole.intersection(spans)) == len(spans)


def check_grant(body: bytes) -> None:
    if grant := decoded(wire.decode_grant, body, SPANS):
        assert wire.decode_grant(wire.encode_grant(*grant), SPANS) == grant
        granted, _ = split(SPANS, grant[0])
        assert (size_of(granted), len(granted)) == (grant[0], len(grant[1]))


CHECKS = {
    wire.HELLO: check_hello,
    wire.PROOF: check_proof,
    wire.OFFER: check_offer,
    wire.SELECT: check_select,
    wire.REFUSE: check_reason,
    wire.WANT: check_want,
    wire.PULL: check_pull,
    wire.GRANT: check_grant,
}
