"""A transfer's messages: a ProtocolError, or values within the limits that survive a round trip."""

from contextlib import suppress

from anyrdma._util.layout import Paging, Spec, Structure
from anyrdma.transfer._arrays.spans import LONGEST_PIECE, size_of, split
from anyrdma.transfer._protocol import wire as wire
from anyrdma.transfer._protocol.proofs import Proofs, Purpose
from anyrdma.transfer._protocol.wire import ProtocolError
from anyrdma.transfer._rails.nics import pair_up

SPECS = [
    Spec(None, "float16", (2, 4), 16, 2, "C"),
    Spec(None, "uint8", (1 << 30,), 1 << 30, 1, "C"),
]
SPANS = [(0, 0, 16), (1, 5, 1000)]
HELLO = wire.encode_hello(bytes(wire.CHALLENGE_SIZE))
NICS = [wire.NicTerms(1, True, 16), wire.NicTerms(2, False, 128)]
OFFERS = [
    wire.OfferBody(b"header", Structure.NONE, [], None, {}),
    wire.OfferBody(b"", Structure.SEQUENCE, SPECS[:1] * 2, Paging([8, 0], 8), {}),
    wire.OfferBody(
        b"", Structure.MAPPING, [SPECS[1]._replace(name="w")], None, {1: [(7, 9, False)]}
    ),
]

#: The first byte is the size of the chunks in which the rest arrives.
SEEDS = [
    b"\7" + wire.frame(kind, 1, body) + wire.frame(wire.DONE, 1)
    for kind, body in [
        (wire.HELLO, HELLO),
        (wire.PROOF, bytes(wire.PROOF_SIZE) + wire.encode_nics(NICS)),
        *((wire.OFFER, wire.encode_offer(offer)) for offer in OFFERS),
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
        assert pair_up(NICS, nics) == [pair[::-1] for pair in pair_up(nics, NICS)]


def check_offer(body: bytes) -> None:
    if offer := decoded(wire.decode_offer, body):
        assert wire.decode_offer(wire.encode_offer(offer)) == offer
        assert all(len(places) == len(offer.specs) for places in offer.homes.values())
        for spec in offer.specs if offer.paging else ():
            assert spec.nbytes == len(offer.paging.offsets) * offer.paging.page_bytes


def check_want(body: bytes) -> None:
    if want := decoded(wire.decode_want, body, SPECS):
        assert wire.encode_want(*want) == body
        assert 0 < size_of(want[2]) <= LONGEST_PIECE
        assert all(start + length <= SPECS[number].nbytes for number, start, length in want[2])


def check_grant(body: bytes) -> None:
    if grant := decoded(wire.decode_grant, body, SPANS):
        assert wire.decode_grant(wire.encode_grant(*grant), SPANS) == grant
        granted, _ = split(SPANS, grant[0])
        assert (size_of(granted), len(granted)) == (grant[0], len(grant[1]))


CHECKS = {
    wire.HELLO: check_hello,
    wire.PROOF: check_proof,
    wire.OFFER: check_offer,
    wire.WANT: check_want,
    wire.GRANT: check_grant,
}
