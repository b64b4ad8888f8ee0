"""``Endpoint`` as a value and on the wire."""

import pickle
from dataclasses import replace

import pytest

from anyrdma import Endpoint

GID = bytes.fromhex("20010db8000100000000000000000002")
ENDPOINT = Endpoint(qp_number=0x010203, psn=0xA1B2C3, lid=0x1122, gid=GID, mtu=4096)
# Other versions of anyrdma read this: a change needs a new format version.
GOLDEN = bytes.fromhex("4550 01 00 00010203 00a1b2c3 1122 1000") + GID
# As version 0.1.0 wrote it. Programs store pickles, and send them to each other.
PICKLE = bytes.fromhex(
    "80049543000000000000008c07616e7972646d61948c08456e64706f696e749493942981945d9428"
    "4a030201004ac3b2a1004d2211431020010db8000100000000000000000002944d001065622e"
)


def test_the_wire_format_is_fixed():
    assert ENDPOINT.to_bytes() == GOLDEN
    assert Endpoint.from_bytes(GOLDEN) == ENDPOINT
    assert len(GOLDEN) == Endpoint.SIZE == 32


def test_a_stored_pickle_opens():
    assert pickle.loads(PICKLE) == ENDPOINT


def test_padding_is_ignored():
    assert Endpoint.from_bytes(memoryview(GOLDEN + bytes(24))) == ENDPOINT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOLDEN[:-1], "32 bytes, not 31"),
        (b"MR" + GOLDEN[2:], "not a serialized"),
        (b"EP\x02" + GOLDEN[3:], "version 2"),
        (GOLDEN[:4] + b"\x01" + GOLDEN[5:], "qp_number"),
        (GOLDEN[:14] + b"\x05\xdc" + GID, "mtu"),
    ],
    ids=["short", "foreign", "newer", "qp_number", "mtu"],
)
def test_bad_bytes_are_refused(data, message):
    with pytest.raises(ValueError, match=message):
        Endpoint.from_bytes(data)


@pytest.mark.parametrize(
    ("name", "value"),
    [("qp_number", 2**24), ("psn", -1), ("psn", 2**24), ("lid", 2**16), ("gid", b"1"), ("mtu", 3)],
)
def test_a_field_that_does_not_fit_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        replace(ENDPOINT, **{name: value})


def test_it_is_an_immutable_value():
    gid = bytearray(GID)
    copy = replace(ENDPOINT, gid=gid)
    gid[0] = 0
    assert {copy, pickle.loads(pickle.dumps(ENDPOINT))} == {ENDPOINT}
    with pytest.raises(AttributeError):
        ENDPOINT.psn = 0
