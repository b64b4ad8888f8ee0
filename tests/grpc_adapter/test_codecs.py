"""Properties of the parts that do no I/O."""

from contextlib import suppress
from itertools import pairwise

import hpack
from grpc import StatusCode
from grpc_adapter.raw import CONTINUATION, END_HEADERS, GOAWAY, PREFACE, SETTINGS, frame
from h2.exceptions import ProtocolError
from hypothesis import given, settings
from hypothesis import strategies as st

from anyrdma.grpc import _headers, _hpack
from anyrdma.grpc._frames import FrameSplitter, GoAway
from anyrdma.grpc._messages import IncomingMessages, OutgoingMessages, Status, StatusError

quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)
cuts = st.lists(st.integers(0, 300))
ascii_text = st.text(st.characters(min_codepoint=32, max_codepoint=126)).map(str.strip)
metadata = st.lists(
    st.tuples(st.sampled_from(["a", "b.c_d-1"]), ascii_text)
    | st.tuples(st.just("a-bin"), st.binary())
).map(tuple)


def cut(data, places):
    return [data[start:end] for start, end in pairwise([0, *sorted(places), None])]


@quick
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 12), st.binary(min_size=8))), cuts)
def test_the_splitter_finds_the_frames_however_they_arrive(has_preface, frames, places):
    units = (
        [PREFACE] * has_preface
        + [frame(SETTINGS)]
        + [frame(k, 0, b, END_HEADERS) for k, b in frames]
    )
    splitter = FrameSplitter(expects_preface=has_preface)
    pieces = (piece for chunk in cut(b"".join(units), places) for piece in splitter.split(chunk))
    for unit in units:
        if unit[3] == GOAWAY:
            last, code = int.from_bytes(unit[9:13]), int.from_bytes(unit[13:17])
            assert next(pieces) == GoAway(last % 2**31, code)
            continue
        if unit is not PREFACE and unit[3] > CONTINUATION:
            continue
        found = b""
        while len(found) < len(unit):
            found += next(pieces)
        assert found == unit
    assert next(pieces, None) is None


@quick
@given(st.binary(), cuts)
def test_the_splitter_passes_on_no_goaway_and_raises_only_protocol_errors(noise, places):
    splitter, passed = FrameSplitter(expects_preface=False), b""
    with suppress(ProtocolError):
        for chunk in cut(frame(SETTINGS) + b"\0\0" + noise, places):
            passed += b"".join(p for p in splitter.split(chunk) if not isinstance(p, GoAway))
    while passed:
        assert passed[3] != GOAWAY
        passed = passed[9 + int.from_bytes(passed[:3]) :]


@quick
@given(st.lists(st.binary()), st.sampled_from([None, b"gzip", b"deflate"]), cuts)
def test_messages_survive_any_framing(messages, encoding, sizes):
    outgoing, incoming, received = OutgoingMessages(10_000), IncomingMessages(10_000), []
    incoming.encoding = encoding
    for message in messages:
        outgoing.put(message, encoding)
    for size in *sizes, 10**6:
        expected = min(size, outgoing.size)
        data = outgoing.take(size)
        assert len(data) == expected
        incoming.data += data
        while len(incoming.data) >= incoming.needed():
            received.append(incoming.take())
    assert (received, outgoing.size, incoming.data) == (messages, 0, b"")


@quick
@given(st.sampled_from(StatusCode), st.text(), metadata)
def test_a_status_survives_in_legal_fields(code, details, pairs):
    fields = _headers.encode_status(status := Status(code, details, pairs))
    assert _headers.decode_status(fields) == status
    for _, value in fields:
        assert value == value.strip()
        assert value.decode("ascii").isprintable()


@quick
@given(st.floats(1e-9, 1e11))
def test_a_timeout_is_rounded_up_but_not_far(seconds):
    decoded = _headers.decode_timeout(_headers.encode_timeout(seconds))
    assert seconds * (1 - 1e-12) <= decoded <= seconds * 1.0001 + 0.001


@quick
@given(
    st.dictionaries(st.sampled_from([b"grpc-status", b"grpc-message", b"\xff-bin"]), st.binary())
)
def test_any_trailers_give_a_status(fields):
    try:
        status = _headers.decode_status(list(fields.items()))
    except StatusError as error:
        status = error.status
    assert (status.code is StatusCode.OK) <= (fields.get(b"grpc-status") == b"0")


@settings(quick, max_examples=300)
@given(st.lists(st.sampled_from(["a", "ab", "b", "c", "cab", 0, 70, 4096]), max_size=40))
def test_remembered_header_blocks_follow_the_table(steps):
    ours = _hpack.Encoder(), _hpack.Decoder()
    theirs = hpack.Encoder(), hpack.Decoder()
    for step in steps:
        for encoder, decoder in (ours[0], theirs[1]), (theirs[0], ours[1]):
            if isinstance(step, str):
                fields = [(name.encode(), b"value") for name in step]
                assert list(decoder.decode(encoder.encode(fields), raw=True)) == fields
            elif step != encoder.header_table_size:
                encoder.header_table_size = step
