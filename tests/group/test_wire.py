"""The exact bytes of docs/wire-transfer.md's section on groups."""

import pytest
from hypothesis import given, settings, strategies

from anyrdma.group import _wire as wire
from anyrdma.group._wire import Failure


def test_a_step_is_these_bytes():
    step = wire.Step(wire.DATA, b"context!", 5, 2, b"barrier()", b"\xff")
    data = bytes.fromhex("01") + b"context!" + bytes.fromhex("0000000000000005 00000002 0009")
    assert wire.encode_step(*step) == data + b"barrier()\xff"
    assert wire.decode_step(data + b"barrier()\xff") == step


def test_a_failure_is_these_bytes():
    failure = Failure("why", (1, 2), True)
    data = b'{"kind":"failure","message":"why","ranks":[1,2],"timeout":true,"disagreement":false}'
    assert wire.encode_failure(failure) == data
    assert wire.decode_failure(wire.decode_notice(data)) == failure


def test_a_goodbye_is_these_bytes():
    goodbye = wire.Goodbye({bytes(8): 2}, True, wire.Step(wire.PROBE, bytes(8), 1, 0, b"f", b""))
    data = b'{"kind":"left","rank":3,"counts":{"0000000000000000":2},"complete":true,"last":"%b"}'
    data %= b"02 0000000000000000 0000000000000001 00000000 0001 66".replace(b" ", b"")
    assert wire.encode_goodbye(3, goodbye) == data
    assert wire.decode_goodbye(wire.decode_notice(data)) == goodbye


@settings(derandomize=True, database=None, deadline=None)
@given(strategies.integers(0, 5), strategies.binary(max_size=40))
def test_any_step_decodes_to_itself_or_is_refused(kind, rest):
    try:
        step = wire.decode_step(header := bytes([kind]) + rest)
    except ValueError:
        return
    assert wire.encode_step(*step) == header


@pytest.mark.parametrize("header", [b"{", b"{}", b'{"kind":1}', b'{"a":' + b"[" * 100_000], ids=len)
def test_a_malformed_notice_is_refused(header):
    with pytest.raises(ValueError, match=r"notice|Expecting"):
        wire.decode_notice(header)
