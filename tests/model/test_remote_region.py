"""``RemoteMemoryRegion`` as a value and on the wire."""

import pickle

import pytest

from anyrdma import RemoteMemoryRegion

REGION = RemoteMemoryRegion(address=0x0102030405060708, length=0x1122, rkey=0xA1B2C3D4)
# Other versions of anyrdma read this: a change needs a new format version.
GOLDEN = bytes.fromhex("4d52 01 00 a1b2c3d4 0102030405060708 0000000000001122")
# As version 0.1.0 wrote it. Programs store pickles, and send them to each other.
PICKLE = bytes.fromhex(
    "8004953a000000000000008c07616e7972646d61948c1252656d6f74654d656d6f7279526567696f"
    "6e9493948a0808070605040302014d22118a05d4c3b2a100879452942e"
)


def test_the_wire_format_is_fixed():
    assert REGION.to_bytes() == GOLDEN
    assert RemoteMemoryRegion.from_bytes(GOLDEN) == REGION
    assert len(GOLDEN) == RemoteMemoryRegion.SIZE


def test_a_stored_pickle_opens():
    assert pickle.loads(PICKLE) == REGION


def test_padding_is_ignored():
    assert RemoteMemoryRegion.from_bytes(memoryview(GOLDEN + bytes(32))) == REGION


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOLDEN[:-1], "24 bytes, not 23"),
        (bytes(24), "not a serialized"),
        (b"MR\x02" + GOLDEN[3:], "version 2"),
        (GOLDEN[:8] + b"\xff" * 16, "address space"),
    ],
    ids=["short", "foreign", "newer", "wrapping"],
)
def test_bad_bytes_are_refused(data, message):
    with pytest.raises(ValueError, match=message):
        RemoteMemoryRegion.from_bytes(data)


@pytest.mark.parametrize("fields", [(-1, 0, 0), (2**64, 0, 0), (0, -1, 0), (0, 0, 2**32)])
def test_fields_must_fit(fields):
    with pytest.raises(ValueError, match="unsigned bits"):
        RemoteMemoryRegion(*fields)


def test_a_sub_region_keeps_the_key():
    whole = RemoteMemoryRegion(1000, 10, 7)
    assert whole.sub_region(2, 3) == RemoteMemoryRegion(1002, 3, 7)
    assert whole.sub_region(4) == RemoteMemoryRegion(1004, 6, 7)
    assert whole.sub_region(10) == RemoteMemoryRegion(1010, 0, 7)


@pytest.mark.parametrize("span", [(-1, 1), (11, None), (0, 11), (5, 6), (5, -1)])
def test_a_sub_region_stays_inside(span):
    with pytest.raises(ValueError, match="outside the region of 10 bytes"):
        RemoteMemoryRegion(1000, 10, 7).sub_region(*span)


def test_it_is_an_immutable_value():
    assert {REGION, pickle.loads(pickle.dumps(REGION))} == {REGION}
    assert REGION.sub_region(1) != REGION
    with pytest.raises(AttributeError):
        REGION.length = 2**32
