"""Serialized endpoints and remote regions: a ValueError, or a value that survives a round trip."""

from anyrdma import Endpoint, RemoteMemoryRegion

SEEDS = [Endpoint(qp_number=1, psn=2).to_bytes(), RemoteMemoryRegion(4096, 64, 7).to_bytes()]


def check(data: bytes) -> None:
    for kind in Endpoint, RemoteMemoryRegion:
        try:
            value = kind.from_bytes(data)
        except ValueError:
            continue
        encoded = value.to_bytes()
        # The fourth byte is padding.
        assert encoded == data[:3] + b"\0" + data[4 : kind.SIZE]
        assert kind.from_bytes(encoded) == value
